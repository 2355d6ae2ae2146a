#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "orttraining/executor/host.h"
#include "orttraining/session/variants.h"
#include "recompute/step/pipeline.h"

namespace lowtide {

class Arena;
struct ArenaLease;
class Call;
class EagerReplay;
class LazyOutput;
class Offloader;
struct BackwardOutcome;
class GraphCache;
class StepGraphs;
struct SavedGraph;

struct RecomputedNode {
  std::string module, op, origin;
};

// About the plan of the latest call.
struct SessionReport {
  std::optional<Bytes> budget;
  Bytes predicted_peak = 0;
  Bytes unoptimized_peak = 0;
  double predicted_seconds = 0;
  int recomputed_ops = 0;  // Runs, so a node that is rebuilt twice counts twice.
  int recomputed_python_ops = 0;
  int chunked_regions = 0;
  int fused_kernels = 0;
  std::vector<RecomputedNode> recomputed;  // In forward order.
  std::vector<PlanRow> table;
};

// Takes one captured graph through the pipeline, and plans and runs its calls.
class Session : public std::enable_shared_from_this<Session> {
 public:
  using LazyOutputs = std::map<std::size_t, std::shared_ptr<LazyOutput>>;  // By position.

  Session(Graph graph, const PipelineOptions& options, std::shared_ptr<BudgetState> budget,
          std::shared_ptr<Host> host, std::shared_ptr<Offloader> offloader = {});

  // The outputs carry autograd history; their backward runs in the runtime too. Throws BudgetError
  // before anything has run. If memory runs out, it plans tighter and tries again where it can.
  // An output that chunking has removed is undefined, and `lazy` gets what computes it.
  std::vector<at::Tensor> forward(const std::vector<c10::IValue>& inputs,
                                  LazyOutputs* lazy = nullptr,
                                  std::shared_ptr<EagerReplay> replay = nullptr);

  // For later calls.
  void set_stepping(Stepping stepping);

  // Its calls are a few of many in each step, and share a budget that it does not know.
  // It comes before the first one.
  void serve_as_layer() { is_layer_ = true; }

  // Lets calls replay recorded launches. It comes before the first one.
  void use_graphs(std::shared_ptr<GraphCache> graphs) { graphs_ = std::move(graphs); }

  // What such a call would hold between forward and backward under the plan alone.
  [[nodiscard]] Bytes stash_bytes(const std::vector<c10::IValue>& inputs) const;
  [[nodiscard]] SessionReport report() const;
  // Peak bytes and seconds at the latest call's sizes, from the smallest feasible budget up.
  [[nodiscard]] std::vector<std::pair<Bytes, double>> curve(int points);
  [[nodiscard]] Plan plan() const;
  // The captured graph, and the decisions for the latest call. It has no weights.
  [[nodiscard]] SavedGraph saved() const;
  // Of the variant that the latest call ran.
  [[nodiscard]] const Graph& graph() const;
  [[nodiscard]] const Optimized& optimized() const { return variant_->optimized; }
  // Of the captured nodes, at the latest call's sizes.
  [[nodiscard]] NodeStatistics node_statistics() const;
  // Spent on measuring ops and choosing schedules.
  [[nodiscard]] double planning_seconds() const;
  [[nodiscard]] std::vector<std::string> kernel_fallbacks() const;
  // What planning had to say since this was last asked.
  std::vector<std::string> take_warnings();

 private:
  struct Prepared {
    Variant* variant = nullptr;
    Choice choice;
    bool measure_opaque_ops = false;
  };
  // The latest unoptimized peak. That of the whole variant stands for the sizes and the costs.
  struct Baseline {
    Bytes optimized = 0;
    Usage usage;
    Bytes peak = 0;
  };
  using BuiltFlags = std::map<int, std::shared_ptr<std::atomic<bool>>>;  // By lazy output.

  Prepared prepare(const Bindings& given, const std::vector<c10::IValue>& inputs,
                   bool has_new_kernels = false);
  bool search_new_kernels(const Bindings& given, const std::vector<c10::IValue>& inputs);
  std::unique_ptr<Call> start(const Prepared& prepared, const Bindings& given,
                              const std::vector<c10::IValue>& inputs);
  ArenaLease lease_arena(const Prepared& prepared);
  [[noreturn]] void refuse_card(Bytes available, const std::vector<c10::IValue>& inputs);
  std::shared_ptr<StepGraphs> graphs_for(const Prepared& prepared, const Bindings& given);
  Pick choose(Request request);
  void warn_of_excess(std::string warning);
  [[nodiscard]] bool may_fit_unmeasured(const Pick& pick) const;
  void update_limit();
  [[nodiscard]] Bytes unoptimized_peak(const Bindings& sizes) const;
  [[nodiscard]] Bytes predicted_peak(const Variant& variant, const Choice& choice,
                                     const Bindings& sizes) const;
  bool tighten(Bytes failed_peak);
  void after_backward(BackwardOutcome outcome, const Prepared& prepared, const Bindings& sizes,
                      const BuiltFlags& built);

  Graph captured_;  // Simplified.
  std::shared_ptr<BudgetState> budget_;
  std::shared_ptr<GraphCache> graphs_;
  std::shared_ptr<Offloader> offloader_;  // May be null.
  bool is_layer_ = false;
  std::shared_ptr<Arena> arena_;  // Null until a call can use it.

  mutable std::mutex mutex_;  // Backward reports from the engine's threads.
  Variants variants_;
  std::vector<std::string> warnings_;
  mutable std::optional<Program> captured_program_;
  mutable std::optional<Baseline> baseline_;
  Bindings largest_;        // Of each data-dependent symbol that has no bound, so far.
  Bytes largest_peak_ = 0;  // Of the calls that could use the arena.
  std::optional<Bytes> exceeded_limit_;
  bool has_seen_backward_ = false;
  double planning_seconds_ = 0;
  // Of the latest call: the sizes known before it, those it was planned for, and those that its
  // data gave. The last two are complete for `variant_`.
  Bindings known_sizes_, planned_sizes_, actual_sizes_;
  // By captured output, as the latest backward found them.
  Usage usage_;
  std::vector<bool> built_;
  Limit limit_;
  Variant* variant_;
  Choice choice_;
};

}  // namespace lowtide
