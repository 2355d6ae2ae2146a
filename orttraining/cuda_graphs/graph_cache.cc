#include "orttraining/cuda_graphs/graph_cache.h"

#include <algorithm>
#include <utility>

namespace lowtide {
namespace {

// Recordings that served fewer calls did not pay for themselves, so the next ones wait longer.
constexpr std::int64_t kCallsToPayOff = 32;

}  // namespace

void GraphCache::set_conditions(std::optional<std::string> conditions) {
  const std::scoped_lock lock(mutex_);
  if (conditions != conditions_) start_over();
  conditions_ = std::move(conditions);
}

void GraphCache::expect(const std::shared_ptr<const Executable>& executable,
                        const Bindings& symbols) {
  const std::scoped_lock lock(mutex_);
  if (executable == executable_ && symbols == symbols_) return;
  start_over();
  executable_ = executable;
  symbols_ = symbols;
}

std::shared_ptr<StepGraphs> GraphCache::offer(const std::shared_ptr<const Executable>& executable,
                                              const std::shared_ptr<const Program>& program,
                                              const Bindings& symbols, Bytes room,
                                              const std::function<CostTable()>& costs) {
  const std::scoped_lock lock(mutex_);
  if (executable != executable_ || symbols != symbols_) return nullptr;  // Another thread's turn.
  if (graphs_) graphs_->set_room(room);
  if (program != program_ || (graphs_ && graphs_->status().closed)) start_over();
  program_ = program;
  if (++streak_ == patience_ && conditions_ && failure_.empty() && room > 0) {
    CostTable table = costs();
    if (is_worth_recording(table)) {
      graphs_ = std::make_shared<StepGraphs>(device_, executable_, program_, symbols_,
                                             std::move(table.scratch), room);
    }
  }
  return graphs_;
}

bool GraphCache::is_worth_recording(const CostTable& costs) const {
  const Executable& executable = *executable_;
  if (!executable.planned.str().starts_with(device_->traits().type) ||
      executable.devices.size() > 2 || !program_->transfers.empty()) {
    return false;
  }
  double seconds = 0;
  int kernels = 0;
  for (const Step& step : program_->steps) {
    if (step.repeat) return false;  // Memory is wanted more than time.
    if (executable.ops[step.node].view || executable.ops[step.node].hands_over) continue;
    seconds += costs.seconds[step.node];
    ++kernels;
  }
  return seconds < kernels * device_->traits().launch_seconds;
}

void GraphCache::start_over() {
  if (graphs_) {
    const StepGraphs::Status status = graphs_->status();
    earlier_replays_ += status.replays;
    failure_ = status.failure;
    if (streak_ - patience_ < kCallsToPayOff) patience_ *= 2;
    std::exchange(graphs_, nullptr)->close();
  }
  streak_ = 0;
}

StepGraphs::Status GraphCache::status() const {
  const std::scoped_lock lock(mutex_);
  StepGraphs::Status status = graphs_ ? graphs_->status() : StepGraphs::Status{.failure = failure_};
  status.replays += earlier_replays_;
  return status;
}

}  // namespace lowtide
