#include "orttraining/session.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "orttraining/autograd_glue.h"
#include "orttraining/call.h"
#include "orttraining/graphs/graph_cache.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/op_timer.h"
#include "recompute/budget/budget_planner.h"

namespace lowtide {
namespace {

using BudgetKind = MemoryBudget::Kind;

// The few small tensors of a step that are not in its graph: the gradient that starts backward, the
// content sample and its second reading, and on a CPU the kernels' scalar arguments.
Bytes overhead_of(const Executable& executable) {
  const Bytes samples = 32 * std::ssize(executable.graph.inputs);
  return samples + (executable.planned.is_cpu() ? 64 + (2 * std::ssize(executable.ops)) : 2048);
}

std::function<void()> poller(const Executable& executable) {
  return [host = executable.host.get()] {
    if (host != nullptr) host->poll();
  };
}

LinkSource link_source(const std::shared_ptr<Offloader>& offloader, c10::Device device) {
  if (!offloader) return {};
  return [=](Bytes spare, bool demanded) { return offloader->link(device, spare, demanded); };
}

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

}  // namespace

Session::Session(Graph graph, const PipelineOptions& options, std::shared_ptr<BudgetState> budget,
                 std::shared_ptr<Host> host, std::shared_ptr<Offloader> offloader)
    : captured_(simplified(std::move(graph))),
      optimized_(optimize(captured_, options)),
      executable_(std::make_shared<Executable>(optimized_.graph, std::move(host))),
      budget_(std::move(budget)),
      offloader_(std::move(offloader)),
      warnings_(optimized_.warnings),
      costs_(executable_->graph, overhead_of(*executable_)),
      plans_(executable_->graph, costs_, optimized_.preferred, optimized_.demands,
             poller(*executable_), link_source(offloader_, executable_->planned)),
      planned_sizes_(complete_bindings(executable_->graph)),
      actual_sizes_(planned_sizes_),
      usage_(default_usage(executable_->graph)) {}

std::vector<at::Tensor> Session::forward(const std::vector<c10::IValue>& inputs) {
  const Bindings given = bind_inputs(graph(), inputs);
  if (graphs_) graphs_->expect(executable_, given);
  Prepared prepared = prepare(given, inputs);
  std::unique_ptr<Call> call;
  while (!call) {
    const Choice failing = prepared.choice;
    try {
      const std::shared_ptr<const Program> program(failing.plan, &failing.plan->program);
      call = std::make_unique<Call>(executable_, program, inputs,
                                    CallState{.symbols = given,
                                              .measures = prepared.measure_opaque_ops,
                                              .offloader = offloader_.get(),
                                              .stepping = usage_.stepping,
                                              .graphs = graphs_for(failing, given)});
    } catch (const AllocationError&) {
      prepared.choice = prepare(given, inputs).choice;  // Now without offload.
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || !tighten(failing.peak) || has_outside_effects(graph())) throw;
      prepared = prepare(given, inputs);
      if (prepared.choice.peak >= failing.peak) throw;
    }
  }

  const std::scoped_lock lock(mutex_);
  actual_sizes_ = complete_bindings(graph(), call->symbols());
  for (const Symbol& symbol : graph().symbols) {
    if (!symbol.data_dependent || symbol.upper_bound) continue;
    const Number seen = actual_sizes_.at(symbol.name);
    Number& largest = largest_.try_emplace(symbol.name, seen).first->second;
    largest = std::max(largest, seen);
  }
  auto observe = [weak = weak_from_this(), choice = prepared.choice,
                  sizes = actual_sizes_](BackwardOutcome outcome) {
    if (const auto session = weak.lock())
      session->after_backward(std::move(outcome), choice, sizes);
  };
  return attach_to_autograd(std::move(call), inputs, std::move(observe));
}

void Session::set_stepping(Stepping stepping) {
  const std::scoped_lock lock(mutex_);
  usage_.stepping = std::move(stepping);
}

Session::Prepared Session::prepare(const Bindings& given, const std::vector<c10::IValue>& inputs) {
  const std::scoped_lock lock(mutex_);
  const auto timer = c10::make_scope_exit([&, start = std::chrono::steady_clock::now()] {
    planning_seconds_ +=
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
  Bindings known = given;
  known.insert(largest_.begin(), largest_.end());
  actual_sizes_ = planned_sizes_ = complete_bindings(graph(), std::move(known));
  usage_.accumulating = parameters_have_gradients(graph(), inputs);
  choice_ = {};

  // Far below the limit, a rough workspace at other sizes does no harm.
  const bool is_new = !plans_.knows(planned_sizes_, usage_) && !costs_.covers(planned_sizes_);
  const auto is_roomy = [&] {
    const Bytes peak = plans_.unoptimized_peak(planned_sizes_, usage_);
    return peak < budget_->limit(0).bytes / 2;
  };
  const bool measures = is_new && (!costs_.has_samples() || !is_roomy());
  if (measures) measure(inputs);
  try {
    choice_ = choose();
  } catch (const BudgetError&) {
    if (measures) throw;
    measure(inputs);  // Workspaces that were scaled from other sizes err on the high side.
    choice_ = choose();
  }
  return {choice_, measures};
}

std::shared_ptr<StepGraphs> Session::graphs_for(const Choice& choice, const Bindings& given) {
  if (!graphs_) return nullptr;
  const std::scoped_lock lock(mutex_);
  return graphs_->offer(executable_, {choice.plan, &choice.plan->program}, given,
                        limit_.bytes - choice.peak, [&] { return costs_.at(planned_sizes_); });
}

void Session::measure(const std::vector<c10::IValue>& inputs) {
  costs_.add(planned_sizes_,
             measure_ops(*executable_, planned_sizes_, inputs, poller(*executable_)));
  plans_.forget_costs();
}

Choice Session::choose() {
  limit_ = budget_->limit(plans_.unoptimized_peak(planned_sizes_, usage_));
  if (!has_seen_backward_ && limit_.bytes > 0) {
    Usage cautious = usage_;
    cautious.held.assign(cautious.held.size(), true);
    Choice choice = plans_.choose(planned_sizes_, cautious, {.bytes = limit_.bytes});
    if (choice.peak <= limit_.bytes) return choice;
  }
  Choice choice = plans_.choose(planned_sizes_, usage_, {.bytes = limit_.bytes});
  if (choice.peak > limit_.hard) {
    // The minimum is that of a step with new gradients and no output held but the loss, so that it
    // serves every step. What a caller holds beyond that is reported, and does not end the run.
    plans_.choose(planned_sizes_, default_usage(graph(), usage_.stepping), limit_);
    warnings_.push_back(concat("the outputs that are held or differentiated take a step to ",
                               choice.peak, " bytes, which is more than its budget"));
  }
  if (budget_->kind() == BudgetKind::kAuto && choice.peak > limit_.bytes) {
    warnings_.emplace_back("even the smallest schedule may not fit the memory that is free");
  }
  return choice;
}

bool Session::tighten(Bytes failed_peak) {
  const std::scoped_lock lock(mutex_);
  if (budget_->kind() == BudgetKind::kNone || budget_->kind() == BudgetKind::kMin) return false;
  budget_->note_out_of_memory(failed_peak);
  warnings_.push_back(concat("memory ran out in a step that was planned for ", failed_peak,
                             " bytes; planning for ", budget_->limit(0).bytes, " from now on"));
  return true;
}

void Session::after_backward(BackwardOutcome outcome, const Choice& choice, const Bindings& sizes) {
  if (outcome.out_of_memory) {
    tighten(choice.peak);
    return;
  }
  const std::scoped_lock lock(mutex_);
  const bool is_surprise = outcome.seeded != usage_.seeded || outcome.held != usage_.held ||
                           !outcome.measurements.empty() || sizes != planned_sizes_;
  has_seen_backward_ = true;
  usage_.seeded = std::move(outcome.seeded);
  usage_.held = std::move(outcome.held);
  if (!outcome.measurements.empty()) {
    costs_.add(sizes, std::move(outcome.measurements));
    plans_.forget_costs();
  }
  if (!is_surprise || limit_.hard == Limit::kUnlimited) return;
  const Bytes peak =
      simulate(graph(), choice.plan->program, sizes, usage_, costs_.at(sizes).scratch).peak;
  if (peak > limit_.hard) {
    warnings_.push_back(concat("a step took about ", peak - limit_.hard,
                               " bytes more than its budget: it held or differentiated other "
                               "outputs than expected, or an opaque op or a size that depends on "
                               "data was larger. Later calls plan for that."));
  }
}

Bytes Session::stash_bytes(const std::vector<c10::IValue>& inputs) const {
  const Bindings sizes = complete_bindings(graph(), bind_inputs(graph(), inputs));
  return simulate(graph(), plans_.preferred().program, sizes, default_usage(graph())).stashed;
}

SessionReport Session::report() const {
  const std::scoped_lock lock(mutex_);
  const CostTable costs = costs_.at(actual_sizes_);
  const auto peak_of = [&](const Program& program) {
    return simulate(graph(), program, actual_sizes_, usage_, costs.scratch).peak;
  };
  SessionReport report{.unoptimized_peak = peak_of(lower(graph(), captured_schedule(graph())))};
  if (budget_->kind() != BudgetKind::kNone) {
    report.budget = budget_->kind() == BudgetKind::kMin ? choice_.peak : limit_.bytes;
  }
  if (!choice_.plan) return report;

  report.predicted_peak = peak_of(choice_.plan->program);
  report.predicted_seconds = choice_.transfer_seconds;
  for (const NodeId n : choice_.plan->schedule.runs) {
    report.predicted_seconds += costs.seconds[n];
    report.fused_kernels += static_cast<int>(graph().nodes[n].op == ops::kFused);
  }
  const Graph& plain = optimized_.plain;
  const Schedule schedule = optimized_.unfused(choice_.plan->schedule);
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
  return report;
}

std::vector<std::pair<Bytes, double>> Session::curve(int points) const {
  const std::scoped_lock lock(mutex_);
  // Each point must also serve as the budget of a first step.
  Usage usage = default_usage(graph(), usage_.stepping);
  for (std::size_t k = 0; k < usage.held.size(); ++k) {
    usage.held[k] = usage.held[k] || usage_.held[k];
    usage.seeded[k] = usage.seeded[k] || usage_.seeded[k];
  }
  BudgetPlanner planner(graph(), planned_sizes_, usage, plans_.costs_at(planned_sizes_),
                        plans_.demands(), poller(*executable_));
  std::vector<std::pair<Bytes, double>> curve;
  for (const BudgetPlan& plan : planner.curve(points)) curve.emplace_back(plan.peak, plan.seconds);
  return curve;
}

Plan Session::plan() const {
  const std::scoped_lock lock(mutex_);
  if (!choice_.plan) throw Error("there is no plan: none fitted the latest call");
  return optimized_.plan_for(choice_.plan->schedule);
}

const Graph& Session::graph() const {
  return executable_->graph;
}

NodeStatistics Session::node_statistics() const {
  const std::scoped_lock lock(mutex_);
  return collect_statistics(captured_, actual_sizes_, graph(), costs_.at(actual_sizes_).scratch);
}

double Session::planning_seconds() const {
  const std::scoped_lock lock(mutex_);
  return planning_seconds_;
}

std::vector<std::string> Session::kernel_fallbacks() const {
  return executable_->fallbacks();
}

std::vector<std::string> Session::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace lowtide
