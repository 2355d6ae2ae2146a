#include "core/fusion/cuda_source.h"

#include <algorithm>
#include <deque>
#include <optional>
#include <set>
#include <utility>

#include "core/fusion/column_moments.h"
#include "core/fusion/cuda_kernel.h"
#include "core/fusion/row_passes.h"

namespace lowtide::fusion {
namespace {

using Kind = Instruction::Kind;

// In elements. Each region of the scratch buffer begins at a multiple, so that its packs are
// aligned.
constexpr std::int64_t kRegionAlignment = 8;
// So that the words of a launch stay within their limit.
constexpr std::size_t kMaxFollowingInstructions = 200;

// Adds up the partial sums that `loop` left, in a fixed order.
Loop summing_loop(const Loop& loop, const CudaGeometry& geometry) {
  const Size parts = geometry.grid[1];
  Loop sum{.extents = {parts}, .row_axes = 1};
  sum.extents.insert(sum.extents.end(), loop.extents.begin() + loop.row_axes, loop.extents.end());
  Sizes strides = dense_strides(sum.extents);
  strides.front() = geometry.packs * geometry.lanes;
  for (const int s : loop.stores_of(Store::Kind::kColumnSum)) {
    const auto k = static_cast<int>(sum.stores.size());
    sum.instructions.push_back(
        {.kind = Kind::kLoad,
         .access = {geometry.partial_buffer, geometry.partial_offset + k * parts * strides.front(),
                    strides},
         .by_row = true,
         .by_column = true});
    Access access = loop.stores[s].access;
    access.strides.erase(access.strides.begin(), access.strides.begin() + loop.row_axes);
    access.strides.insert(access.strides.begin(), 0);
    sum.stores.push_back({Store::Kind::kColumnSum, k, std::move(access)});
  }
  return sum;
}

class Planner {
 public:
  Planner(LoopProgram program, const std::vector<bool>& misaligned, const CudaLimits& limits)
      : program_(std::move(program)),
        accesses_(program_, misaligned),
        limits_(limits),
        scratch_(static_cast<int>(program_.buffers.size())),
        pending_(program_.loops.begin(), program_.loops.end()) {
    program_.buffers.push_back(program_.arithmetic);
  }

  CudaPlan run() && {
    while (!pending_.empty()) {
      Loop loop = std::move(pending_.front());
      pending_.pop_front();
      used_ = 0;
      if (const auto both = pending_.empty() ? std::nullopt : joined_moments(loop, pending_[0])) {
        pending_.pop_front();
        CudaGeometry geometry = geometry_of(accesses_, *both, limits_);
        geometry.merges_moments = true;
        add(*both, std::move(geometry));
        continue;
      }
      if (has_long_rows(accesses_, loop)) {
        shorten_sweeps(loop);
        while (take_totals_out(loop)) continue;
      }
      add(loop);
    }
    return std::move(plan_);
  }

 private:
  Size reserve(const Size& elements) {
    const Size offset = used_;
    used_ += ceil_div(elements, kRegionAlignment) * kRegionAlignment;
    plan_.partial_sums = larger(plan_.partial_sums, used_);
    return offset;
  }

  // Where one block for each row will not do, some of the rows' totals get launches of their own.
  // In the end the loop has none, and its blocks can share out the columns.
  bool take_totals_out(Loop& loop) {
    const int wanted = parts_of_rows(accesses_, loop, limits_);
    if (wanted == 1 && holds_column_sums(accesses_, loop, limits_)) return false;
    RowTotals whole{.buffer = scratch_};
    const int parts = loop.reduces_rows() ? wanted : 1;
    for (int i = 0; std::cmp_less(i, loop.instructions.size()); ++i) {
      const Instruction& each = loop.instructions[i];
      if (parts > 1 ? each.reduces() && each.sweep == 1
                    : each.reduces() || each.kind == Kind::kRowPick) {
        whole.instructions.push_back(i);
      }
    }
    if (whole.instructions.empty()) return false;
    whole.offset = reserve(whole.elements(loop));
    if (parts > 1) {
      RowTotals parted{.instructions = whole.instructions, .buffer = scratch_, .parts = parts};
      parted.offset = reserve(parted.elements(loop));
      add(storing(loop, parted), parts);
      add(combining(loop, parted, whole));
    } else {
      add(storing(loop, whole));
    }
    loop = loading(std::move(loop), whole);
    return true;
  }

  void add(const Loop& loop, int parts = 1) {
    add(loop, geometry_of(accesses_, loop, limits_, parts));
  }

  void add(const Loop& loop, CudaGeometry geometry) {
    const auto sums = std::ssize(loop.stores_of(Store::Kind::kColumnSum));
    if (sums > 0 && (geometry.grid[1] > 1 || !geometry.resident)) {
      geometry.partial_buffer = scratch_;
      geometry.partial_offset = reserve(sums * geometry.grid[1] * geometry.packs * geometry.lanes);
    }
    plan_.launches.push_back(write_cuda_kernel(accesses_, loop, geometry));
    if (geometry.partial_buffer < 0) return;
    const Loop sum = summing_loop(loop, geometry);
    const CudaGeometry tall{.grid = {ceil_div(loop.columns(), 16), 1},
                            .block = {16, 32},
                            .merges_moments = geometry.merges_moments};
    plan_.launches.push_back(write_cuda_kernel(accesses_, sum, tall, take_follower(sum)));
  }

  // A later loop that only goes on from each column's sums, such as a batch norm's statistics.
  std::optional<Loop> take_follower(const Loop& sum) {
    std::set<int> unfinished;  // Buffers that a loop in between stores.
    for (auto at = pending_.begin(); at != pending_.end(); ++at) {
      if (may_follow(*at, sum, unfinished)) {
        Loop follower = std::move(*at);
        pending_.erase(at);
        return follower;
      }
      for (const Store& store : at->stores) unfinished.insert(store.access.buffer);
    }
    return {};
  }

  [[nodiscard]] bool may_follow(const Loop& loop, const Loop& sum,
                                const std::set<int>& unfinished) const {
    if (sum.extents.size() != 2 || loop.extents.size() != 1 || loop.reduces_rows() ||
        loop.instructions.size() > kMaxFollowingInstructions) {
      return false;
    }
    // The first output may lie over an input that a loop in between reads.
    const auto is_plain = [&](const Store& store) {
      return store.kind == Store::Kind::kElement && store.access.buffer != program_.inputs;
    };
    const auto is_ready = [&](const Instruction& load) {
      if (load.kind != Kind::kLoad) return true;
      return !unfinished.contains(load.access.buffer) &&
             std::ranges::all_of(sum.stores, [&](const Store& store) {
               return store.access.buffer != load.access.buffer ||
                      (store.access.offset == load.access.offset &&
                       store.access.strides.back() == load.access.strides.back());
             });
    };
    return std::ranges::all_of(loop.stores, is_plain) &&
           std::ranges::all_of(loop.instructions, is_ready) && loop.extents[0] == sum.extents[1];
  }

  LoopProgram program_;
  CudaAccesses accesses_;
  CudaLimits limits_;
  int scratch_;  // The buffer.
  std::deque<Loop> pending_;
  Size used_;  // Of the scratch buffer, by the launches of the current loop.
  CudaPlan plan_;
};

}  // namespace

CudaPlan plan_for_cuda(LoopProgram program, const std::vector<bool>& misaligned,
                       const CudaLimits& limits) {
  return Planner(std::move(program), misaligned, limits).run();
}

}  // namespace lowtide::fusion
