#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

#include "orttraining/cuda_graphs/step_graphs.h"
#include "recompute/cost/cost_table.h"

namespace lowtide {

// Decides when a wrapper's steps are recorded. All of its sessions share one, and it keeps the
// recordings of one kind of call at a time, since all that it holds counts toward each step's
// budget.
class GraphCache {
 public:
  explicit GraphCache(std::shared_ptr<GraphDevice> device) : device_(std::move(device)) {}

  // Text that changes whenever kernels or their stream might. Without any, graphs are off.
  void set_conditions(std::optional<std::string> conditions);
  // Comes before a call is planned. Frees what was recorded for any other kind of call.
  void expect(const std::shared_ptr<const Executable>& executable, const Bindings& symbols);
  // The graphs for that call, or null. `room` is what its budget leaves above the program's peak.
  std::shared_ptr<StepGraphs> offer(const std::shared_ptr<const Executable>& executable,
                                    const std::shared_ptr<const Program>& program,
                                    const Bindings& symbols, Bytes room,
                                    const std::function<CostTable()>& costs);

  // Replays count since the start. After a failure nothing is recorded again.
  [[nodiscard]] StepGraphs::Status status() const;

 private:
  [[nodiscard]] bool is_worth_recording(const CostTable& costs) const;
  void start_over();

  std::shared_ptr<GraphDevice> device_;
  mutable std::mutex mutex_;
  // The kind of the latest call, and how many in a row were of it.
  std::optional<std::string> conditions_;
  std::shared_ptr<const Executable> executable_;
  std::shared_ptr<const Program> program_;
  Bindings symbols_;
  std::int64_t streak_ = 0;

  std::int64_t patience_ = 3;  // The call of a streak that is recorded.
  std::shared_ptr<StepGraphs> graphs_;
  std::int64_t earlier_replays_ = 0;
  std::string failure_;
};

}  // namespace lowtide
