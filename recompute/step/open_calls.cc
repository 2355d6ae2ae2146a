#include "recompute/step/open_calls.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

constexpr std::size_t kRememberedPasses = 64;
// This fraction of a share is left for what the caller makes between the calls, such as their
// losses.
constexpr Bytes kShareMargin = 200;

}  // namespace

int OpenCalls::expected(const std::string& module) const {
  const std::scoped_lock lock(mutex_);
  const auto found = counts_.find(module);
  return found == counts_.end() ? 1 : std::ranges::max(found->second);
}

bool OpenCalls::expects_several(const std::string& module) const {
  return expected(module) > 1;
}

std::vector<std::shared_ptr<OpenCalls::Call>> OpenCalls::alive() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::shared_ptr<Call>> calls;
  for (const std::weak_ptr<Call>& weak : open_) {
    if (std::shared_ptr<Call> call = weak.lock()) calls.push_back(std::move(call));
  }
  return calls;
}

Bytes OpenCalls::held() const {
  Bytes sum = 0;
  for (const std::shared_ptr<Call>& call : alive()) sum += call->held;
  return sum;
}

// The calls' peaks add up to a bound on the step's, whatever the order of their backward passes.
Goal OpenCalls::share_of(Goal goal, const std::string& module) const {
  if (!goal.is_fit()) return goal;
  const Bytes share = std::min(goal.allowance() / expected(module), goal.allowance() - held());
  return share == goal.allowance() ? goal : Goal::fit(share - (share / kShareMargin));
}

void OpenCalls::make_room(Goal goal, Bytes peak) {
  const std::vector<std::shared_ptr<Call>> calls = alive();
  for (const std::shared_ptr<Call>& call : calls) peak += call->peak;
  for (const std::shared_ptr<Call>& call : calls) {
    if (goal.is_met_by(peak)) return;
    if (!call->evict) continue;
    call->held = std::exchange(call->evict, {})();
    peak -= std::exchange(call->peak, call->held) - call->held;
  }
}

std::shared_ptr<OpenCalls::Call> OpenCalls::open(Call call) {
  const std::vector<std::shared_ptr<Call>> others = alive();
  const std::scoped_lock lock(mutex_);
  for (const std::shared_ptr<Call>& other : others)
    other->later += other->module == call.module ? 1 : 0;
  std::erase_if(open_, [](const std::weak_ptr<Call>& weak) { return weak.expired(); });
  auto opened = std::make_shared<Call>(std::move(call));
  open_.push_back(opened);
  return opened;
}

bool OpenCalls::close(const std::shared_ptr<Call>& call) {
  const std::scoped_lock lock(mutex_);
  const auto is_it = [&](const std::weak_ptr<Call>& weak) {
    return !weak.owner_before(call) && !call.owner_before(weak);
  };
  if (std::erase_if(open_, is_it) > 0) {
    std::deque<int>& counts = counts_[call->module];
    counts.push_back(1 + call->later);
    if (counts.size() > kRememberedPasses) counts.pop_front();
  }
  return call->later == 0;
}

}  // namespace lowtide
