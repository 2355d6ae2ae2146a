#include "orttraining/session/session.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/onnx/saved_graph.h"
#include "orttraining/cuda_graphs/graph_cache.h"
#include "orttraining/executor/autograd_glue.h"
#include "orttraining/executor/call.h"
#include "orttraining/memory/arena.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/session/lazy_output.h"
#include "orttraining/session/op_timer.h"
#include "recompute/budget/budget_planner.h"

namespace lowtide {
namespace {

using BudgetKind = MemoryBudget::Kind;

// A plan that finds no layout gives way to one that is smaller by this fraction.
constexpr Bytes kShrinkingDivisor = 10;

bool parameters_have_gradients(const Graph& graph, const std::vector<c10::IValue>& inputs) {
  for (const Node& node : graph.nodes) {
    if (node.op != ops::kGradient) continue;
    const int index = index_argument(node);
    const at::Tensor& input = inputs[index].toTensor();
    if (graph.inputs[index].kind != InputKind::kParameter) continue;
    if (!input.is_leaf() || !input.grad().defined()) return false;
  }
  return true;
}

// A forward pass that failed may have run such a node, which must not run twice.
bool has_outside_effects(const Graph& graph) {
  return std::ranges::any_of(graph.nodes, [](const Node& node) {
    return node.phase == Phase::kForward && node.effect && !node.op.starts_with("aten.");
  });
}

// Takes the outputs that stand for lazy ones out of those that a call has returned.
void separate_lazy_outputs(const Variant& variant, const std::vector<c10::IValue>& inputs,
                           const Bindings& symbols,
                           const std::map<int, std::shared_ptr<std::atomic<bool>>>& built,
                           Bytes spare, std::vector<at::Tensor>& returned,
                           Session::LazyOutputs* lazy) {
  const std::vector<Output>& outputs = variant.graph().outputs;
  std::vector<at::Tensor> by_output;
  std::vector<std::size_t> positions;
  std::size_t next = 0;
  for (const Output& output : outputs) {
    positions.push_back(next);
    by_output.push_back(output.updates == kNone ? returned[next++] : at::Tensor());
  }
  returned.resize(returned.size() - (outputs.size() - variant.captured_outputs));
  for (const LazyOutputSpec& spec : variant.lazy) {
    returned[positions[spec.output]].reset();
    if (lazy == nullptr) continue;
    (*lazy)[positions[spec.output]] = std::make_shared<LazyOutput>(
        variant.executable, spec, inputs, by_output, symbols, built.at(spec.output),
        variant.users.at(spec.output), spare / std::ssize(variant.lazy));
  }
}

void report_chunks(const Graph& plain, SessionReport& report) {
  std::set<std::string> regions;
  for (const Node& node : plain.nodes) {
    if (node.op != ops::kChunked) continue;
    const ChunkedNode loop = ChunkedNode::of(node);
    regions.insert(loop.symbol);
    const Graph& body = node.body->graph;
    for (NodeId n = 0; n < loop.repeats && std::cmp_less(n, body.nodes.size()); ++n) {
      if (body.is_view(n)) continue;
      ++report.recomputed_ops;
      report.recomputed.push_back({body.module_path(n), body.nodes[n].op, body.nodes[n].origin});
    }
  }
  report.chunked_regions = static_cast<int>(regions.size());
}

}  // namespace

Session::Session(Graph graph, const PipelineOptions& options, std::shared_ptr<BudgetState> budget,
                 std::shared_ptr<Host> host, std::shared_ptr<Offloader> offloader)
    : captured_(simplified(std::move(graph))),
      budget_(std::move(budget)),
      offloader_(std::move(offloader)),
      variants_(captured_, options, std::move(host), offloader_),
      warnings_(variants_.whole().optimized.warnings),
      planned_sizes_(complete_bindings(variants_.whole().graph())),
      actual_sizes_(planned_sizes_),
      usage_(default_usage(captured_)),
      built_(captured_.outputs.size()),
      variant_(&variants_.whole()) {}

std::vector<at::Tensor> Session::forward(const std::vector<c10::IValue>& inputs, LazyOutputs* lazy,
                                         std::shared_ptr<EagerReplay> replay) {
  const Bindings given = bind_inputs(captured_, inputs);
  if (graphs_) {
    const std::scoped_lock lock(mutex_);
    graphs_->expect(variant_->executable, given);
  }
  Prepared prepared = prepare(given, inputs, search_new_kernels(given, inputs));
  const auto plan_again = [&] {
    const Bytes failed = prepared.choice.peak;
    prepared.variant->opaque_measurements_due += static_cast<int>(prepared.measure_opaque_ops);
    prepared = prepare(given, inputs);
    return prepared.choice.peak < failed;
  };
  std::unique_ptr<Call> call;
  while (!call) {
    try {
      call = start(prepared, given, inputs);
    } catch (const AllocationError&) {
      plan_again();  // Now without offload.
    } catch (const CardTooSmall& error) {
      {
        const std::scoped_lock lock(mutex_);
        budget_->note_available(error.available());
      }
      if (!plan_again()) refuse_card(error.available(), inputs);
    } catch (const HolesTooScattered&) {
      if (arena_->evict_gradients(inputs)) continue;
      {
        const std::scoped_lock lock(mutex_);
        budget_->note_available(prepared.choice.peak - (prepared.choice.peak / kShrinkingDivisor));
        warnings_.emplace_back("the GPU's free memory is scattered, so later steps keep less");
      }
      // Best fit would make the pool grow, by segments that PyTorch's retry cannot free.
      if (!plan_again()) prepared.choice.arena.reset();
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || !tighten(prepared.choice.peak) ||
          has_outside_effects(captured_) || !plan_again()) {
        throw;
      }
    }
  }

  std::unique_lock lock(mutex_);
  const Variant& variant = *prepared.variant;
  actual_sizes_ = complete_bindings(variant.graph(), call->symbols());
  for (const Symbol& symbol : variant.graph().symbols) {
    if (!symbol.data_dependent || symbol.upper_bound) continue;
    const Number seen = actual_sizes_.at(symbol.name);
    Number& largest = largest_.try_emplace(symbol.name, seen).first->second;
    largest = std::max(largest, seen);
  }
  BuiltFlags built;
  for (const LazyOutputSpec& spec : variant.lazy)
    built[spec.output] = std::make_shared<std::atomic<bool>>();
  auto observe = [weak = weak_from_this(), prepared, sizes = actual_sizes_,
                  built](BackwardOutcome outcome) {
    if (const auto session = weak.lock())
      session->after_backward(std::move(outcome), prepared, sizes, built);
  };
  // A saved schedule says how much memory is wanted, and so do a level and the ladder's accounts.
  const bool has_limit = budget_->kind() != BudgetKind::kNone && !variant.optimized.is_saved;
  const Bytes spare = has_limit ? std::max<Bytes>(limit_.bytes - prepared.choice.peak, 0) / 2 : 0;
  lock.unlock();  // The replay takes the host's lock, whose holder may be waiting for this one.
  const auto updates = [](const Output& output) { return output.updates != kNone; };
  if (replay && std::ranges::any_of(captured_.outputs, updates)) replay->before_updates(spare);
  std::vector<at::Tensor> outputs =
      attach_to_autograd(std::move(call), inputs, std::move(observe), std::move(replay));
  if (!built.empty()) {
    separate_lazy_outputs(variant, inputs, actual_sizes_, built, spare, outputs, lazy);
  }
  return outputs;
}

bool Session::search_new_kernels(const Bindings& given, const std::vector<c10::IValue>& inputs) {
  const Variant& whole = variants_.whole();
  if (!searches_convolutions(*whole.executable)) return false;
  const Bindings sizes = complete_bindings(whole.graph(), given);
  {
    const std::scoped_lock lock(mutex_);
    if (whole.plans.knows(sizes, whole.usage_for(usage_))) return false;
  }
  return search_convolutions(*whole.executable, sizes, inputs);
}

std::unique_ptr<Call> Session::start(const Prepared& prepared, const Bindings& given,
                                     const std::vector<c10::IValue>& inputs) {
  CallState state{.symbols = given,
                  .measures = prepared.measure_opaque_ops,
                  .offloader = offloader_,
                  .arena = lease_arena(prepared),
                  .stepping = usage_.stepping,
                  .is_one_of_many = is_layer_};
  // A recording allocates from a pool of its own.
  if (!state.arena.pool) state.graphs = graphs_for(prepared, given);
  const std::shared_ptr<const LoweredPlan>& plan = prepared.choice.plan;
  return std::make_unique<Call>(prepared.variant->executable,
                                std::shared_ptr<const Program>(plan, &plan->program), inputs,
                                std::move(state));
}

ArenaLease Session::lease_arena(const Prepared& prepared) {
  const Choice& choice = prepared.choice;
  if (!choice.arena) return {};
  const std::scoped_lock lock(mutex_);
  if (!arena_) arena_ = Arena::of(prepared.variant->executable->planned);
  largest_peak_ = std::max(largest_peak_, choice.peak);
  const bool is_min = budget_->kind() == BudgetKind::kMin;
  const Limit limit = is_min ? Limit{largest_peak_, largest_peak_} : limit_;
  return arena_->lease(choice.arena, limit.bytes, limit.hard);
}

// It is PyTorch's error, since trainers that look for a batch size expect that.
void Session::refuse_card(Bytes available, const std::vector<c10::IValue>& inputs) {
  const std::scoped_lock lock(mutex_);
  std::string cause;
  try {
    variants_.require_fit({known_sizes_, usage_, built_, &inputs}, {.bytes = 1, .hard = 1});
  } catch (const BudgetError& error) {
    cause = error.what();
    cause.erase(0, cause.find(": ") + 2);  // That part is about the budget of one byte.
  }
  C10_THROW_ERROR(OutOfMemoryError, concat("CUDA out of memory. The GPU has ", available,
                                           " bytes for it, and ", cause));
}

void Session::set_stepping(Stepping stepping) {
  const std::scoped_lock lock(mutex_);
  usage_.stepping = std::move(stepping);
}

Session::Prepared Session::prepare(const Bindings& given, const std::vector<c10::IValue>& inputs,
                                   bool has_new_kernels) {
  const std::scoped_lock lock(mutex_);
  const auto timer = c10::make_scope_exit([&, start = std::chrono::steady_clock::now()] {
    planning_seconds_ +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  known_sizes_ = given;
  known_sizes_.insert(largest_.begin(), largest_.end());
  variant_ = &variants_.whole();
  actual_sizes_ = planned_sizes_ = complete_bindings(graph(), known_sizes_);
  usage_.accumulating = parameters_have_gradients(captured_, inputs);
  choice_ = {};

  Request request{known_sizes_, usage_, built_, &inputs};
  request.has_new_kernels = has_new_kernels;
  request.workspace = budget_->passing_workspace();
  const Usage usage = variant_->usage_for(usage_);
  request.is_new = !variant_->plans.knows(planned_sizes_, usage);
  request.is_roomy =
      variant_->plans.unoptimized_peak(planned_sizes_, usage) < budget_->limit(0).bytes / 2;
  update_limit();
  variants_.measure_whole(request, limit_.bytes);
  if (request.is_new) update_limit();
  Pick pick;
  try {
    pick = choose(request);
  } catch (const BudgetError&) {
    // Workspaces that were scaled from other sizes err on the high side.
    if (!variants_.doubt_costs()) throw;
    pick = choose(request);
  }
  variant_ = pick.variant;
  choice_ = std::move(pick.choice);
  actual_sizes_ = planned_sizes_ = complete_bindings(graph(), known_sizes_);
  const bool measures = variant_->opaque_measurements_due > 0;
  variant_->opaque_measurements_due -= static_cast<int>(measures);
  return {variant_, choice_, measures};
}

std::shared_ptr<StepGraphs> Session::graphs_for(const Prepared& prepared, const Bindings& given) {
  if (!graphs_) return nullptr;
  const std::scoped_lock lock(mutex_);
  const Variant& variant = *prepared.variant;
  const Choice& choice = prepared.choice;
  graphs_->expect(variant.executable, given);
  const Bytes copies = copied_output_bytes(variant.graph(), choice.plan->program, planned_sizes_);
  return graphs_->offer(variant.executable, {choice.plan, &choice.plan->program}, given,
                        limit_.bytes - choice.peak - copies, [&] {
                          return variant.costs.at(complete_bindings(variant.graph(), known_sizes_));
                        });
}

void Session::update_limit() {
  limit_ =
      budget_->limit(budget_->kind() == BudgetKind::kShare ? unoptimized_peak(known_sizes_) : 0);
}

// Of the captured graph in eager's order, with the workspaces of those nodes that no pass changed.
Bytes Session::unoptimized_peak(const Bindings& sizes) const {
  Variant& whole = variants_.whole();
  const Bindings all = complete_bindings(whole.graph(), sizes);
  const Bytes optimized = whole.plans.unoptimized_peak(all, whole.usage_for(usage_));
  const Bytes unmeasured = whole.costs.has_samples() ? 0 : budget_->passing_workspace();
  if (whole.optimized.records.empty()) return optimized + unmeasured;
  if (baseline_ && baseline_->optimized == optimized && baseline_->usage == usage_)
    return baseline_->peak;
  if (!captured_program_) captured_program_ = lower(captured_, captured_schedule(captured_));
  const std::vector<Bytes> known = whole.costs.at(all).scratch;
  const Bytes overhead = known.empty() ? 0 : std::ranges::min(known);
  std::vector<Bytes> scratch;
  scratch.reserve(captured_.nodes.size());
  for (const NodeId same : whole.same_as_captured)
    scratch.push_back(same == kNone ? overhead : known[same]);
  const Bytes peak =
      simulate(captured_, *captured_program_, complete_bindings(captured_, sizes), usage_, scratch)
          .peak +
      unmeasured;
  baseline_ = {optimized, usage_, peak};
  return peak;
}

Pick Session::choose(Request request) {
  if (!has_seen_backward_ && limit_.bytes > 0) {
    Request cautious = request;
    cautious.usage.held.assign(cautious.usage.held.size(), true);
    Pick pick = variants_.choose(cautious, limit_.bytes);
    if (pick.choice.peak <= limit_.bytes) return pick;
  }
  const Pick pick = variants_.choose(request, limit_.bytes);
  const Choice& choice = pick.choice;
  if (choice.peak > limit_.hard) {
    if (!has_seen_backward_ && may_fit_unmeasured(pick)) {
      warnings_.emplace_back(
          "the first step may exceed its budget: that depends on the backward of an "
          "autograd.Function, which only a step can measure");
      return pick;
    }
    // The minimum is that of a step with new gradients and no output held but the loss, so that it
    // serves every step. What a caller holds beyond that is reported, and does not end the run.
    request.usage = default_usage(captured_, usage_.stepping);
    request.built.assign(request.built.size(), false);
    variants_.require_fit(request, limit_);
    warn_of_excess(concat("the outputs that are held or differentiated take a step to ",
                          choice.peak, " bytes, which is more than its budget"));
  }
  if (budget_->kind() == BudgetKind::kAuto && choice.peak > limit_.bytes) {
    warn_of_excess(
        concat("even the smallest schedule may not fit the memory that is free: it takes ",
               choice.peak, " bytes, and ", limit_.bytes, " are safe to use"));
  }
  return pick;
}

// Once for each limit, since with varying sizes every call has another peak.
void Session::warn_of_excess(std::string warning) {
  if (std::exchange(exceeded_limit_, limit_.bytes) != limit_.bytes) {
    warnings_.push_back(std::move(warning));
  }
}

// Capture takes a Function's backward to need twice the workspace of its forward. Where that alone
// breaks the budget, the smallest schedule gets its chance.
bool Session::may_fit_unmeasured(const Pick& pick) const {
  const Variant& variant = *pick.variant;
  const Graph& graph = variant.graph();
  if (std::ranges::count(graph.nodes, ops::kPythonBackward, &Node::op) == 0) return false;
  const Bindings sizes = complete_bindings(graph, known_sizes_);
  std::vector<Bytes> scratch = variant.costs.at(sizes).scratch;
  const auto peak = [&] {
    const Usage usage = variant.usage_for(default_usage(captured_, usage_.stepping));
    return simulate(graph, pick.choice.plan->program, sizes, usage, scratch).peak;
  };
  if (peak() <= limit_.hard) return false;
  for (std::size_t n = 0; n < graph.nodes.size(); ++n) {
    if (graph.nodes[n].op == ops::kPythonBackward) scratch[n] /= 2;
  }
  return peak() <= limit_.hard;
}

bool Session::tighten(Bytes failed_peak) {
  const std::scoped_lock lock(mutex_);
  if (budget_->kind() == BudgetKind::kNone || budget_->kind() == BudgetKind::kMin) return false;
  budget_->note_out_of_memory(failed_peak);
  warnings_.push_back(concat("memory ran out in a step that was planned for ", failed_peak,
                             " bytes; planning for ", budget_->limit(0).bytes, " from now on"));
  return true;
}

void Session::after_backward(BackwardOutcome outcome, const Prepared& prepared,
                             const Bindings& sizes, const BuiltFlags& built) {
  if (outcome.out_of_memory) {
    tighten(prepared.choice.peak);
    return;
  }
  if (outcome.spilled > 0) tighten(prepared.choice.peak);
  const std::scoped_lock lock(mutex_);
  if (outcome.spilled > 0) {
    warnings_.emplace_back("backward ran out of memory, and went on slowly by way of host memory");
  }
  const Variant& variant = *prepared.variant;
  const Usage expected = usage_;
  usage_.seeded = variant.for_caller(std::move(outcome.seeded), true);
  usage_.held = variant.for_caller(std::move(outcome.held), false);
  bool is_surprise = usage_ != expected || !outcome.measurements.empty() || sizes != planned_sizes_;
  for (const auto& [output, flag] : built) {
    is_surprise = is_surprise || (*flag && !built_[output]);
    built_[output] = *flag;
  }
  has_seen_backward_ = true;
  if (!outcome.measurements.empty()) variants_.learn(variant, sizes, outcome.measurements);
  if (!is_surprise || limit_.hard == Limit::kUnlimited) return;
  const Bytes peak = predicted_peak(variant, prepared.choice, sizes);
  if (peak > limit_.hard) {
    warnings_.push_back(
        concat("a step took about ", peak - limit_.hard,
               " bytes more than its budget: it held, built or differentiated other "
               "outputs than expected, or an opaque op or a size that depends on "
               "data was larger. Later calls plan for that."));
  }
}

Bytes Session::predicted_peak(const Variant& variant, const Choice& choice,
                              const Bindings& sizes) const {
  const Bytes allocated =
      simulate(variant.graph(), choice.plan->program, sizes, variant.usage_for(usage_, false),
               variant.costs.at(sizes).scratch)
          .peak;
  // While a layout is followed, PyTorch counts all of the arena as allocated.
  const Bytes laid_out = choice.arena && choice.arena->layout ? choice.arena->peak : 0;
  return std::max(allocated, laid_out) + variant.built_bytes(sizes, usage_, built_);
}

Bytes Session::stash_bytes(const std::vector<c10::IValue>& inputs) const {
  const Variant& whole = variants_.whole();
  const Graph& graph = whole.graph();
  const Bindings sizes = complete_bindings(graph, bind_inputs(graph, inputs));
  return simulate(graph, whole.plans.preferred().program, sizes, default_usage(graph)).stashed;
}

SessionReport Session::report() const {
  const std::scoped_lock lock(mutex_);
  const CostTable costs = variant_->costs.at(actual_sizes_);
  SessionReport report{.unoptimized_peak = unoptimized_peak(actual_sizes_)};
  if (budget_->kind() != BudgetKind::kNone) {
    report.budget = budget_->kind() == BudgetKind::kMin ? choice_.peak : limit_.bytes;
  }
  if (!choice_.plan) return report;

  report.predicted_peak = predicted_peak(*variant_, choice_, actual_sizes_);
  report.predicted_seconds = choice_.transfer_seconds;
  for (const NodeId n : choice_.plan->schedule.runs) {
    report.predicted_seconds += costs.seconds[n];
    const Node& node = graph().nodes[n];
    report.fused_kernels += static_cast<int>(node.op == ops::kFused);
    if (node.op == ops::kChunked && ChunkedNode::of(node).mode == ChunkedNode::Mode::kRun) {
      report.fused_kernels +=
          static_cast<int>(std::ranges::count(node.body->graph.nodes, ops::kFused, &Node::op));
    }
  }
  const Graph& plain = variant_->optimized.plain;
  const Schedule schedule = variant_->optimized.unfused(choice_.plan->schedule);
  report.table = plan_table(plain, schedule, actual_sizes_);
  std::vector<int> runs(plain.nodes.size());
  for (const NodeId node : schedule.runs) ++runs[node];
  for (NodeId n = 0; std::cmp_less(n, runs.size()); ++n) {
    if (runs[n] < 2) continue;
    const Node& node = plain.nodes[n];
    report.recomputed_ops += runs[n] - 1;
    if (node.op == ops::kPython) report.recomputed_python_ops += runs[n] - 1;
    report.recomputed.push_back({plain.module_path(n), node.op, node.origin});
  }
  report_chunks(plain, report);
  return report;
}

std::vector<std::pair<Bytes, double>> Session::curve(int points) {
  const std::scoped_lock lock(mutex_);
  // Each point must also serve as the budget of a first step.
  Usage usage = default_usage(captured_, usage_.stepping);
  for (std::size_t k = 0; k < usage.held.size(); ++k) {
    usage.held[k] = usage.held[k] || usage_.held[k];
    usage.seeded[k] = usage.seeded[k] || usage_.seeded[k];
  }
  const std::vector<c10::IValue> no_inputs;
  return variants_.curve({known_sizes_, usage, std::vector<bool>(built_.size()), &no_inputs},
                         points);
}

Plan Session::plan() const {
  const std::scoped_lock lock(mutex_);
  if (!choice_.plan) throw Error("there is no plan: none fitted the latest call");
  return variant_->optimized.plan_for(choice_.plan->schedule);
}

SavedGraph Session::saved() const {
  const std::scoped_lock lock(mutex_);
  Decisions decisions{.records = optimized().records, .sizes = actual_sizes_, .usage = usage_};
  const CostTable costs = variant_->costs.at(actual_sizes_);
  set_costs(decisions, graph(), costs.seconds, costs.scratch);
  if (choice_.plan) set_schedule(decisions, graph(), choice_.plan->schedule);
  return {captured_, std::move(decisions)};
}

const Graph& Session::graph() const {
  return variant_->graph();
}

NodeStatistics Session::node_statistics() const {
  const std::scoped_lock lock(mutex_);
  return collect_statistics(captured_, actual_sizes_, graph(),
                            variant_->costs.at(actual_sizes_).scratch);
}

double Session::planning_seconds() const {
  const std::scoped_lock lock(mutex_);
  return planning_seconds_;
}

std::vector<std::string> Session::kernel_fallbacks() const {
  return variant_->executable->fallbacks();
}

std::vector<std::string> Session::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace lowtide
