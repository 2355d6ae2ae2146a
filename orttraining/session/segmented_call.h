#pragma once

#include <c10/core/Device.h>

#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "orttraining/session/session.h"
#include "recompute/segments/trace_history.h"

namespace lowtide {

// One call of a model that Python runs, with graphs and recorded stretches as its segments. Only
// the thread of its forward pass may add segments.
class SegmentedCall {
 public:
  // What to do with a recorded stretch.
  struct StretchDecision {
    std::size_t segment = 0;
    bool is_recomputed = false;
  };

  // Starts to measure the device's memory.
  SegmentedCall(std::shared_ptr<TraceHistory> history, std::shared_ptr<BudgetState> budget,
                std::shared_ptr<const RecomputeOptions> asked, CallShape shape, c10::Device device);

  [[nodiscard]] SegmentedStep& step() const { return *step_; }
  // Whether a stretch of Python could be worth recording.
  [[nodiscard]] bool records_stretches() const;

  // `module` is the path of the module that the segment lies in, which may not be the one that its
  // graph was captured from.
  std::vector<at::Tensor> run(const std::shared_ptr<Session>& session, const std::string& place,
                              const std::string& module, const std::vector<c10::IValue>& inputs,
                              LazyOutputs* lazy, std::shared_ptr<EagerReplay> replay,
                              std::shared_ptr<Call>& rerunnable);
  // For a stretch that has run, and whose `ops` would rebuild `bytes` of saved tensors. The caller
  // carries out the decision, and then calls step().end_forward().
  StretchDecision add_stretch(const std::string& place, const std::string& module, Bytes bytes,
                              const std::vector<std::string>& ops);

  // See SegmentedStep for these two.
  bool begin_group(bool is_layer);
  std::optional<std::size_t> end_group(bool can_checkpoint);

  // Nothing is known of a call this large, so it may turn out to be beyond the budget.
  [[nodiscard]] bool may_be_refused() const;
  // After the forward pass: it has passed the budget at its leanest, or its new gradients will.
  [[nodiscard]] bool is_over_budget(Bytes gradient_bytes) const;
  // For a step that is over budget, once a trial backward has shown all that it takes.
  [[noreturn]] void refuse(Bytes gradient_bytes);
  // After backward. Gives a warning, or else nothing. If the step has passed the budget at its
  // leanest and `may_refuse`, it throws BudgetError.
  std::string finish(bool may_refuse);
  // Has later steps planned for less than this one. Gives a warning, or else nothing.
  std::string note_out_of_memory();

  [[nodiscard]] StepReport report() const;
  [[nodiscard]] std::vector<std::pair<Bytes, double>> curve(int points) const;
  [[nodiscard]] Plan plan() const;
  // Between these two, the caller runs. It keeps the handle for as long as a backward may come.
  [[nodiscard]] std::shared_ptr<OpenCalls::Call> pause();
  void resume();

 private:
  struct Segment {
    std::string name, module;
    std::shared_ptr<Session> session;  // Null for a stretch.
    CallRecord record;
    bool is_rerun = false;  // Its group is checkpointed, and it can run again.
    bool can_rerun = false;
    std::vector<std::string> repeated_ops;  // Of a stretch that is recomputed.
  };

  std::shared_ptr<TraceHistory> history_;
  std::shared_ptr<BudgetState> budget_;
  std::shared_ptr<const RecomputeOptions> asked_;
  std::weak_ptr<OpenCalls::Call> open_;
  CallShape shape_;
  bool is_on_cpu_;
  std::shared_ptr<SegmentedStep> step_;
  std::vector<Segment> segments_;
  std::size_t groups_ = 0;                 // That have ended.
  std::vector<std::int64_t> checkpoints_;  // Their numbers.
};

}  // namespace lowtide
