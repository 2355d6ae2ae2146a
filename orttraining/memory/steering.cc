#include "orttraining/memory/steering.h"

#include <ATen/core/Tensor.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <utility>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"

namespace lowtide {
namespace {

const ArenaSite* site_in(const std::unordered_map<int, ArenaSite>& sites, int key) {
  const auto found = sites.find(key);
  return found == sites.end() ? nullptr : &found->second;
}

}  // namespace

void Steering::before_step(int step) {
  if (lease_.pool) enter(lease_.layout ? site_in(lease_.layout->steps, step) : nullptr);
}

void Steering::before_fetch(int transfer) {
  if (lease_.pool) enter(lease_.layout ? site_in(lease_.layout->fetches, transfer) : nullptr);
}

void Steering::enter(const ArenaSite* site) {
  if (!lease_.layout) {
    if (claim()) lease_.pool->route(true);
  } else if (site == nullptr) {
    // A small result, such as a loss that is kept, would pin a segment that only this pool can use.
    if (has_claim_) lease_.pool->route(false);
  } else if (site->is_outside || !claim() || !open(site->windows)) {
    pause();
  }
}

// While a pool is routed, PyTorch does not free its cache to make a failed allocation succeed.
void Steering::secure_room(bool is_workspace_known) {
  if (!has_claim_) return;
  const c10::Device device = lease_.pool->stream().device();
  if (!is_workspace_known && !std::exchange(has_emptied_cache_, true)) {
    c10::getDeviceAllocator(device.type())->emptyCache();
  }
  const c10::DeviceGuard on_device(device);
  const profiler::Placeholder small(*c10::GetAllocator(c10::kCUDA), kLargestSmallBlock / 2);
}

bool Steering::claim() {
  if (has_claim_) return true;
  const c10::Stream own = lease_.pool->stream();
  has_claim_ = c10::impl::VirtualGuardImpl(own.device_type()).getStream(own.device()) == own &&
               lease_.pool->try_claim();
  return has_claim_;
}

bool Steering::open(std::span<const Window> windows) {
  const c10::DeviceGuard on_device(lease_.pool->stream().device());
  const ByteRange segment = lease_.pool->segment();
  lease_.pool->route(true);
  fill_holes();
  std::vector<profiler::Placeholder> carved;  // Freeing these opens the windows.
  for (const Window& window : windows) {
    const Bytes address = segment.begin + window.range.begin;
    if (!carve({address, address + window.range.size()})) return false;
    carved.push_back(std::move(placeholders_.extract(address).mapped()));
  }
  // Further segments serve what the layout did not foresee, as they did when they were added.
  placeholders_.erase(placeholders_.begin(), placeholders_.lower_bound(segment.begin));
  placeholders_.erase(placeholders_.lower_bound(segment.end), placeholders_.end());
  return true;
}

// Each request is the size of some hole, so it takes one whole.
void Steering::fill_holes() {
  for (const ByteRange hole : lease_.pool->holes()) {
    profiler::Placeholder filled(*c10::GetAllocator(c10::kCUDA), hole.size());
    placeholders_.emplace(filled.address(), std::move(filled));
  }
}

// Frees the run of placeholders around the window, which makes the pool's only hole, and fills that
// again from its start: up to the window, the window, and the rest.
bool Steering::carve(ByteRange window) {
  auto last = placeholders_.upper_bound(window.begin);
  if (last == placeholders_.begin()) return false;
  auto first = std::prev(last);
  const ByteRange segment = lease_.pool->segment();
  ByteRange run{first->first, first->second.end()};
  while (run.begin > segment.begin && first != placeholders_.begin() &&
         std::prev(first)->second.end() == run.begin) {
    run.begin = (--first)->first;
  }
  for (; run.end < segment.end && last != placeholders_.end() && last->first == run.end; ++last) {
    run.end = last->second.end();
  }
  const std::array sizes{window.begin - run.begin, window.size(), run.end - window.end};
  const auto is_block = [](Bytes bytes) { return bytes == 0 || bytes > kLargestSmallBlock; };
  if (!std::ranges::all_of(sizes, is_block)) return false;
  placeholders_.erase(first, last);
  for (Bytes address = run.begin; const Bytes bytes : sizes) {
    if (bytes == 0) continue;
    profiler::Placeholder piece(*c10::GetAllocator(c10::kCUDA), bytes);
    if (piece.address() != address) return false;  // Another thread has freed a block meanwhile.
    placeholders_.emplace(std::exchange(address, piece.end()), std::move(piece));
  }
  return true;
}

void Steering::after_step(int step, std::span<const SlotId> fills, std::span<c10::IValue> slots) {
  const ArenaSite* site = lease_.layout ? site_in(lease_.layout->steps, step) : nullptr;
  if (site == nullptr || !has_claim_) return;
  const ByteRange segment = lease_.pool->segment();
  // One that is moved may clear the window of an earlier one.
  for (bool has_moved = true; std::exchange(has_moved, false);) {
    for (const SlotId slot : fills) {
      const auto window = std::ranges::find(site->windows, slot, &Window::slot);
      if (slot == kNone || window == site->windows.end() || !slots[slot].isTensor()) continue;
      const at::Tensor& result = slots[slot].toTensor();
      if (!only_held_by(slots.subspan(slot, 1), result)) continue;
      const Bytes offset = reinterpret_cast<std::intptr_t>(result.storage().data()) - segment.begin;
      const auto bytes = static_cast<Bytes>(result.storage().nbytes());
      if (offset == window->range.begin || offset < 0 || offset >= segment.size() ||
          bytes > window->range.size() || !open({&*window, 1})) {
        continue;
      }
      const KernelScope scope;
      at::Tensor moved = copy_with_storage(result);
      const auto address = reinterpret_cast<std::uintptr_t>(moved.storage().data());
      has_moved = has_moved || std::cmp_equal(address, segment.begin + window->range.begin);
      slots[slot] = std::move(moved);
    }
  }
}

void Steering::pause() {
  placeholders_.clear();
  if (std::exchange(has_claim_, false)) lease_.pool->unclaim();
}

void Steering::abandon() {
  pause();
  lease_ = {};
}

}  // namespace lowtide
