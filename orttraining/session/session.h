#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "orttraining/session/measured_costs.h"
#include "recompute/segments/segment_menu.h"
#include "recompute/step/budget_policy.h"
#include "recompute/step/report.h"
#include "recompute/step/residency.h"
#include "recompute/step/usage_history.h"

namespace lowtide {

class Arena;
struct ArenaLease;
struct BackwardOutcome;
class Call;
class EagerReplay;
class GraphCache;
class LazyOutput;
struct SavedGraph;
class PendingCall;
class SegmentedStep;

using LazyOutputs = std::map<std::size_t, std::shared_ptr<LazyOutput>>;  // By position.

// One call of a graph. Once it has run, the request has the sizes that its data gave too.
struct CallRecord {
  Request request;
  Limit limit;              // Its own share of the budget.
  PlannedCall call;         // Without a plan if none fitted.
  bool is_resized = false;  // Its data gave other sizes than it was planned for.
};

struct SegmentRun {
  CallRecord record;
  std::shared_ptr<Call> rerunnable;  // Null unless it may be suspended.
};

// Runs the calls of one captured graph: it binds the inputs, has the call planned, runs it, and
// tries again if memory runs out. One forward may run at a time, and backward on any thread.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // The graph is a whole step, or else a segment of one. `offloader` may be null.
  Session(Graph graph, const PipelineOptions& options, std::shared_ptr<BudgetState> budget,
          std::shared_ptr<Host> host, std::shared_ptr<Offloader> offloader, bool is_segment);

  // The outputs carry autograd history; their backward runs in the runtime too. Throws BudgetError
  // before anything has run. If memory runs out, it plans tighter and tries again where it can.
  // An output that chunking has removed is undefined, and `lazy` gets what computes it.
  std::vector<at::Tensor> forward(const std::vector<c10::IValue>& inputs, LazyOutputs* lazy,
                                  std::shared_ptr<EagerReplay> replay);
  // The same as the next segment of `step`, which chooses among this graph's schedules.
  std::vector<at::Tensor> forward_segment(const std::shared_ptr<SegmentedStep>& step,
                                          const std::string& place,
                                          const std::vector<c10::IValue>& inputs, LazyOutputs* lazy,
                                          std::shared_ptr<EagerReplay> replay, SegmentRun& run);
  // For a call with these inputs. It fills in the problem's limit and saved weights.
  Residency choose_residency(const std::vector<c10::IValue>& inputs, ResidencyProblem problem);
  // For a call without gradients: eager PyTorch would keep the budget too.
  bool fits_in_eager(const std::vector<c10::IValue>& inputs);
  // The scores of the heads that cannot be chunked in this graph, at the sizes of capture.
  [[nodiscard]] Bytes unchunkable_bytes() const;
  // The graph should end at such a head, so that its scores are a lazy output. Without `inputs`, at
  // the sizes of capture.
  [[nodiscard]] bool is_pressed_by_head(const std::vector<c10::IValue>& inputs) const;
  [[nodiscard]] std::vector<std::string> unchunked(const CallRecord& record) const;
  // See SegmentMenu::offer(). Without `inputs`, ops are measured on invented ones.
  std::shared_ptr<const SegmentMenu::Offer> offer(Request request, bool is_complete, Bytes room,
                                                  const std::vector<c10::IValue>& inputs = {});

  // Which inputs of later calls an optimizer steps in backward.
  void set_stepping(Stepping stepping);
  // Lets calls replay recorded launches. It comes before the first one.
  void use_graphs(std::shared_ptr<GraphCache> graphs) { graphs_ = std::move(graphs); }

  // These are about the latest call.
  [[nodiscard]] StepReport report() const;
  // Peak bytes, seconds and the bytes of weights that are fetched, from the smallest budget up.
  [[nodiscard]] std::vector<std::tuple<Bytes, double, Bytes>> curve(int points);
  [[nodiscard]] Plan plan() const;
  // For a graph whose packed twin has run in its place: plans a call at the sizes of capture.
  void plan_unless_planned();
  // The captured graph and the decisions. It has no weights.
  [[nodiscard]] SavedGraph saved() const;
  [[nodiscard]] std::shared_ptr<const Variant> variant() const;
  // Of the captured nodes.
  [[nodiscard]] NodeStatistics node_statistics() const;

  // What calls have spent on measuring ops and choosing schedules.
  [[nodiscard]] double planning_seconds() const;
  [[nodiscard]] std::vector<std::string> kernel_fallbacks() const;
  // What planning had to say since this was last asked.
  std::vector<std::string> take_warnings();

 private:
  using BuiltFlags = std::map<int, std::shared_ptr<std::atomic<bool>>>;  // By lazy output.
  struct Role {
    std::shared_ptr<SegmentedStep> step;  // Null for a whole step.
    std::size_t index = 0;
    std::shared_ptr<PendingCall> pending;  // Null for a segment.
  };

  [[nodiscard]] Request request_for(const Bindings& given,
                                    const std::vector<c10::IValue>& inputs) const;
  CallRecord plan_call(const Bindings& given, const std::vector<c10::IValue>& inputs);
  void search_new_kernels(const Bindings& given, const std::vector<c10::IValue>& inputs);
  std::shared_ptr<Call> start(const CallRecord& record, const Bindings& given,
                              const std::vector<c10::IValue>& inputs, bool is_segment);
  // Gives the outputs to autograd. Lazy ones and copies for a replay may take `spare` bytes.
  std::vector<at::Tensor> hand_over(std::shared_ptr<Call> call, CallRecord& record,
                                    const std::vector<c10::IValue>& inputs, Bytes spare,
                                    LazyOutputs* lazy, std::shared_ptr<EagerReplay> replay,
                                    const Role& role);
  [[noreturn]] void refuse_card(Bytes available, const Request& request,
                                const std::vector<c10::IValue>& inputs);
  bool tighten(Bytes failed_peak);
  void after_backward(BackwardOutcome outcome, const CallRecord& record, const BuiltFlags& built,
                      std::optional<CallerMemory> caller);
  std::shared_ptr<const Program> leanest_program(const CallRecord& record);
  void check_sizes(const CallRecord& record, const Bindings& symbols);
  [[nodiscard]] const std::string& module() const {
    return planner_.captured().scopes.front().path;
  }
  void warn(std::string warning);
  // These two need the lock.
  ArenaLease lease_arena(const CallRecord& record);
  [[nodiscard]] Request as_used(const CallRecord& record) const;

  std::shared_ptr<BudgetState> budget_;
  std::shared_ptr<GraphCache> graphs_;  // May be null.

  // Backward reports from the engine's threads. Its holder may take the host's lock.
  mutable std::mutex mutex_;
  StepPlanner planner_;
  VariantRuntime runtime_;
  std::vector<std::string> warnings_;
  BudgetPolicy policy_;
  SegmentMenu menu_;
  UsageHistory usage_;
  // The plan was saved for another graph, which may be this one as far as its head.
  bool has_declined_schedule_;
  std::vector<std::string> saved_streamed_;  // See Plan::streamed.
  CallRecord latest_;
  Goal latest_goal_;              // Of the whole budget.
  std::shared_ptr<Arena> arena_;  // Null until a call can use it.
  Bytes largest_peak_ = 0;        // Of the calls that could use the arena.
  double planning_seconds_ = 0;
};

}  // namespace lowtide
