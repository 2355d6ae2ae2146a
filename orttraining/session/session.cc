#include "orttraining/session/session.h"

#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <chrono>
#include <utility>

#include "core/onnx/saved_graph.h"
#include "core/strings.h"
#include "orttraining/cuda_graphs/graph_cache.h"
#include "orttraining/executor/autograd_glue.h"
#include "orttraining/executor/call.h"
#include "orttraining/memory/arena.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/session/lazy_output.h"
#include "orttraining/session/op_timer.h"
#include "recompute/segments/segmented_step.h"

namespace lowtide {
namespace {

using BudgetKind = MemoryBudget::Kind;

// A plan that finds no layout gives way to one that is smaller by this fraction.
constexpr Bytes kShrinkingDivisor = 10;

auto adding_time_to(double& seconds) {
  return c10::make_scope_exit([&seconds, start = std::chrono::steady_clock::now()] {
    seconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  });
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

// Takes the outputs that stand for lazy ones out of those that a call has returned.
void separate_lazy_outputs(const Variant& variant,
                           const std::shared_ptr<const Executable>& executable,
                           const std::vector<c10::IValue>& inputs, const Bindings& symbols,
                           const std::map<int, std::shared_ptr<std::atomic<bool>>>& built,
                           Bytes spare, std::vector<at::Tensor>& returned, LazyOutputs* lazy) {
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
        executable, spec, inputs, by_output, symbols, built.at(spec.output),
        variant.users.at(spec.output), spare / std::ssize(variant.lazy));
  }
}

}  // namespace

Session::Session(Graph graph, const PipelineOptions& options, std::shared_ptr<BudgetState> budget,
                 std::shared_ptr<Host> host, std::shared_ptr<Offloader> offloader, bool is_segment)
    : budget_(std::move(budget)),
      planner_(std::move(graph), options),
      runtime_(*planner_.whole(), std::move(host), std::move(offloader), options.cache),
      warnings_(planner_.whole()->optimized.warnings),
      policy_(planner_, *budget_, warnings_),
      menu_(planner_),
      usage_(is_segment ? segment_usage(planner_.captured()) : default_usage(planner_.captured())),
      latest_{.request = planner_.plain_request(), .call = {.variant = planner_.whole()}} {}

std::vector<at::Tensor> Session::forward(const std::vector<c10::IValue>& inputs, LazyOutputs* lazy,
                                         std::shared_ptr<EagerReplay> replay) {
  const Bindings given = bind_inputs(planner_.captured(), inputs);
  if (graphs_) {
    const std::scoped_lock lock(mutex_);
    graphs_->expect(runtime_.executable(*latest_.call.variant), given);
  }
  search_new_kernels(given, inputs);
  CallRecord record = plan_call(given, inputs);
  const auto plan_again = [&] {
    const Bytes failed = record.call.peak;
    record = plan_call(given, inputs);
    return record.call.peak < failed;
  };
  std::shared_ptr<Call> call;
  while (!call) {
    try {
      call = start(record, given, inputs, /*is_segment=*/false);
    } catch (const AllocationError&) {
      plan_again();  // Now without offload.
    } catch (const CardTooSmall& error) {
      budget_->note_available(error.available());
      if (!plan_again()) refuse_card(error.available(), record.request, inputs);
    } catch (const HolesTooScattered&) {
      if (arena_->evict_gradients(inputs)) continue;
      budget_->note_available(record.call.peak - (record.call.peak / kShrinkingDivisor));
      warn("the GPU's free memory is scattered, so later steps keep less");
      // Best fit would make the pool grow, by segments that PyTorch's retry cannot free.
      if (!plan_again()) record.call.arena.reset();
    } catch (const std::exception& error) {
      if (!is_out_of_memory(error) || !tighten(record.call.peak) ||
          has_outside_effects(planner_.captured()) || !plan_again()) {
        throw;
      }
    }
  }
  // A saved schedule says how much memory is wanted, and so does a level.
  const Goal goal = record.limit.goal;
  const bool has_spare = goal.is_fit() && !record.call.variant->optimized.is_saved;
  const Bytes spare = has_spare ? std::max<Bytes>(goal.allowance() - record.call.peak, 0) : 0;
  return hand_over(std::move(call), record, inputs, spare, lazy, std::move(replay), {});
}

std::vector<at::Tensor> Session::forward_segment(const std::shared_ptr<SegmentedStep>& step,
                                                 const std::string& place,
                                                 const std::vector<c10::IValue>& inputs,
                                                 LazyOutputs* lazy,
                                                 std::shared_ptr<EagerReplay> replay,
                                                 SegmentRun& run) {
  const Bindings given = bind_inputs(planner_.captured(), inputs);
  search_new_kernels(given, inputs);
  CallRecord& record = run.record;
  while (true) {
    record = {.request = request_for(given, inputs)};
    std::shared_ptr<const SegmentMenu::Offer> latest;
    const auto [segment, option] = step->begin_forward(place, [&](bool is_complete, Bytes room) {
      latest = offer(record.request, is_complete, room, inputs);
      return latest->options;
    });
    record.call = latest->calls[option];
    std::shared_ptr<Call> call;
    try {
      call = start(record, given, inputs, /*is_segment=*/true);
    } catch (const AllocationError&) {  // The next offer has no offload.
      step->cancel_forward();
      const std::scoped_lock lock(mutex_);
      menu_.outdate();
      continue;
    } catch (...) {
      step->cancel_forward();
      throw;
    }
    run.rerunnable = latest->options.all[option].can_rerun ? call : nullptr;
    const auto ending = c10::make_scope_exit([&] { step->end_forward(); });
    return hand_over(std::move(call), record, inputs, step->spare(), lazy, std::move(replay),
                     {step, segment});
  }
}

std::shared_ptr<const SegmentMenu::Offer> Session::offer(Request request, bool is_complete,
                                                         Bytes room,
                                                         const std::vector<c10::IValue>& inputs) {
  const std::scoped_lock lock(mutex_);
  const auto timer = adding_time_to(planning_seconds_);
  request.room = room;
  MeasuredCosts costs(runtime_, inputs, /*may_use_arena=*/false);
  return menu_.offer(std::move(request), is_complete, costs);
}

Request Session::request_for(const Bindings& given, const std::vector<c10::IValue>& inputs) const {
  const std::scoped_lock lock(mutex_);
  Request request = usage_.request(given, parameters_have_gradients(planner_.captured(), inputs));
  request.workspace = budget_->passing_workspace();
  return request;
}

CallRecord Session::plan_call(const Bindings& given, const std::vector<c10::IValue>& inputs) {
  const Request request = request_for(given, inputs);
  const std::scoped_lock lock(mutex_);
  const auto timer = adding_time_to(planning_seconds_);
  MeasuredCosts costs(runtime_, inputs, budget_->kind() != BudgetKind::kNone);
  // After a BudgetError the report and the curve are about the call that was refused.
  latest_ = {request, policy_.limit_for(request, costs), {.variant = planner_.whole()}};
  latest_.call = policy_.plan(request, latest_.limit, usage_.has_seen_backward(), costs);
  return latest_;
}

void Session::search_new_kernels(const Bindings& given, const std::vector<c10::IValue>& inputs) {
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Executable> whole = runtime_.executable(*planner_.whole());
  if (!searches_convolutions(*whole) || planner_.has_planned(usage_.request(given, false))) return;
  lock.unlock();
  if (!search_convolutions(*whole, complete_bindings(whole->graph, given), inputs)) return;
  lock.lock();
  planner_.forget_measurements();
  menu_.outdate();
}

std::shared_ptr<Call> Session::start(const CallRecord& record, const Bindings& given,
                                     const std::vector<c10::IValue>& inputs, bool is_segment) {
  const PlannedCall& planned = record.call;
  const std::shared_ptr<const Program> program(planned.plan, &planned.plan->program);
  std::unique_lock lock(mutex_);
  const std::shared_ptr<const Executable> executable = runtime_.executable(*planned.variant);
  CallState state{.symbols = given,
                  .measures = runtime_.opaque_measurements_due(*planned.variant) > 0,
                  .offloader = runtime_.offloader(),
                  .arena = lease_arena(record),
                  .stepping = record.request.usage.stepping,
                  .is_one_of_many = is_segment};
  // A recording allocates from a pool of its own.
  if (graphs_ && !state.arena.pool) {
    graphs_->expect(executable, given);
    const Bindings sizes = complete_bindings(planned.graph(), record.request.sizes);
    const Bytes room = record.limit.goal.allowance() - planned.peak -
                       copied_output_bytes(planned.graph(), *program, sizes);
    state.graphs = graphs_->offer(executable, program, given, room,
                                  [&] { return planner_.costs(*planned.variant, sizes); });
  }
  const bool measures = state.measures;
  lock.unlock();
  auto call = std::make_shared<Call>(executable, program, inputs, std::move(state));
  lock.lock();
  runtime_.opaque_measurements_due(*planned.variant) -= static_cast<int>(measures);
  return call;
}

ArenaLease Session::lease_arena(const CallRecord& record) {
  if (!record.call.arena) return {};
  if (!arena_) arena_ = Arena::of(runtime_.device());
  largest_peak_ = std::max(largest_peak_, record.call.peak);
  const auto [goal, hard] = record.limit;
  return goal.is_smallest() ? arena_->lease(record.call.arena, largest_peak_, largest_peak_)
                            : arena_->lease(record.call.arena, goal.allowance(), hard);
}

std::vector<at::Tensor> Session::hand_over(std::shared_ptr<Call> call, CallRecord& record,
                                           const std::vector<c10::IValue>& inputs, Bytes spare,
                                           LazyOutputs* lazy, std::shared_ptr<EagerReplay> replay,
                                           const Segment& segment) {
  const Variant& variant = *record.call.variant;
  const Bindings planned_sizes = complete_bindings(variant.graph(), record.request.sizes);
  record.request.sizes = complete_bindings(variant.graph(), call->symbols());
  std::shared_ptr<const Executable> executable;
  {
    const std::scoped_lock lock(mutex_);
    usage_.note_sizes(variant.graph(), record.request.sizes);
    latest_ = record;
    executable = runtime_.executable(variant);
  }
  BuiltFlags built;
  for (const LazyOutputSpec& spec : variant.lazy) {
    built[spec.output] = std::make_shared<std::atomic<bool>>();
  }
  BackwardObserver observer{
      .begin =
          [segment] {
            if (segment.step) segment.step->begin_backward(segment.index);
          },
      .end =
          [weak = weak_from_this(), record, segment, built,
           is_resized = planned_sizes != record.request.sizes](BackwardOutcome outcome) {
            if (segment.step) segment.step->end_backward(segment.index);
            const auto session = weak.lock();
            // The failure of a segment is the whole step's, which its wrapper notices.
            if (session && !(segment.step && outcome.out_of_memory)) {
              if (segment.step) outcome.spilled = 0;
              session->after_backward(std::move(outcome), record, built, is_resized);
            }
          }};
  // Half is left to the caller, whose own tensors the plan does not have.
  spare /= 2;
  const auto updates = [](const Output& output) { return output.updates != kNone; };
  if (replay && std::ranges::any_of(planner_.captured().outputs, updates))
    replay->before_updates(spare);
  std::vector<at::Tensor> outputs =
      attach_to_autograd(std::move(call), inputs, std::move(observer), std::move(replay));
  if (!built.empty()) {
    separate_lazy_outputs(variant, executable, inputs, record.request.sizes, built, spare, outputs,
                          lazy);
  }
  return outputs;
}

// It is PyTorch's error, since trainers that look for a batch size expect that.
void Session::refuse_card(Bytes available, const Request& request,
                          const std::vector<c10::IValue>& inputs) {
  const std::scoped_lock lock(mutex_);
  MeasuredCosts costs(runtime_, inputs, /*may_use_arena=*/true);
  const PlannedCall smallest = planner_.plan(request, Goal::smallest(), costs);
  const std::string refusal = planner_.refusal(available, smallest, request).what();
  // Its first part speaks of a budget.
  C10_THROW_ERROR(OutOfMemoryError, concat("CUDA out of memory. The GPU has ", size_text(available),
                                           " for it, and", refusal.substr(refusal.find(':') + 1)));
}

bool Session::tighten(Bytes failed_peak) {
  if (!budget_->limit().goal.is_fit()) return false;
  budget_->note_out_of_memory(failed_peak);
  warn(concat("memory ran out in a step that was planned for ", size_text(failed_peak),
              "; planning for ", size_text(budget_->limit().goal.allowance()), " from now on"));
  return true;
}

void Session::after_backward(BackwardOutcome outcome, const CallRecord& record,
                             const BuiltFlags& built, bool is_resized) {
  if (outcome.out_of_memory || outcome.spilled > 0) tighten(record.call.peak);
  if (outcome.out_of_memory) return;
  if (outcome.spilled > 0)
    warn("backward ran out of memory, and went on slowly by way of host memory");

  const std::scoped_lock lock(mutex_);
  const Variant& variant = *record.call.variant;
  ObservedUsage observed{std::move(outcome.seeded), std::move(outcome.held)};
  for (const auto& [output, flag] : built) observed.built[output] = *flag;
  const bool is_other_usage = usage_.note_backward(variant, std::move(observed));
  if (!outcome.measurements.empty()) {
    planner_.add_step_measurements(variant, record.request.sizes, outcome.measurements);
    menu_.outdate();
  }
  const bool is_unexpected = is_other_usage || is_resized || !outcome.measurements.empty();
  if (!is_unexpected || record.limit.hard == kUnlimitedBytes) return;
  if (const Bytes peak = peak_as_used(planner_, record.call, as_used(record));
      peak > record.limit.hard) {
    warnings_.push_back(concat("a step took about ", size_text(peak - record.limit.hard),
                               " more than its budget: it held, built or differentiated other "
                               "outputs than expected, or an opaque op or a size that depends on "
                               "data was larger. Later calls plan for that."));
  }
}

Request Session::as_used(const CallRecord& record) const {
  Request request = usage_.request(record.request.sizes, record.request.usage.accumulating);
  request.workspace = record.request.workspace;
  return request;
}

StepReport Session::report() const {
  const std::scoped_lock lock(mutex_);
  const auto& [request, limit, call] = latest_;
  StepReport report = call.plan ? describe(call, request.sizes) : StepReport();
  const Request used = as_used(latest_);
  report.unoptimized_peak = planner_.unoptimized(used).peak;
  if (budget_->kind() != BudgetKind::kNone)
    report.budget = limit.goal.is_smallest() ? call.peak : limit.goal.allowance();
  if (call.plan) {
    report.predicted_peak = peak_as_used(planner_, call, used);
    report.predicted_seconds = seconds_as_used(planner_, call, used);
  }
  return report;
}

std::vector<std::pair<Bytes, double>> Session::curve(int points) {
  const std::scoped_lock lock(mutex_);
  // Each point must also serve as the budget of a first step.
  const Request used = as_used(latest_);
  Request request = planner_.plain_request(used.sizes);
  request.workspace = used.workspace;
  request.usage.stepping = used.usage.stepping;
  for (std::size_t k = 0; k < request.usage.held.size(); ++k) {
    request.usage.held[k] = request.usage.held[k] || used.usage.held[k];
    request.usage.seeded[k] = request.usage.seeded[k] || used.usage.seeded[k];
  }
  const std::vector<c10::IValue> no_inputs;
  MeasuredCosts costs(runtime_, no_inputs, budget_->kind() != BudgetKind::kNone);
  std::vector<std::pair<Bytes, double>> found;
  for (const PlannedCall& call : planner_.curve(request, points, costs))
    found.emplace_back(call.peak, call.seconds);
  return found;
}

Plan Session::plan() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  if (!call.plan) throw Error("there is no plan: none fitted the latest call");
  return call.variant->optimized.plan_for(call.plan->schedule);
}

SavedGraph Session::saved() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  const Bindings sizes = complete_bindings(call.graph(), latest_.request.sizes);
  Decisions decisions{
      .records = call.variant->optimized.records, .sizes = sizes, .usage = as_used(latest_).usage};
  const CostTable costs = planner_.costs(*call.variant, sizes);
  set_costs(decisions, call.graph(), costs.seconds, costs.scratch);
  if (call.plan) set_schedule(decisions, call.graph(), call.plan->schedule);
  return {planner_.captured(), std::move(decisions)};
}

std::shared_ptr<const Variant> Session::variant() const {
  const std::scoped_lock lock(mutex_);
  return latest_.call.variant;
}

NodeStatistics Session::node_statistics() const {
  const std::scoped_lock lock(mutex_);
  const PlannedCall& call = latest_.call;
  const Bindings sizes = complete_bindings(call.graph(), latest_.request.sizes);
  return collect_statistics(planner_.captured(), sizes, call.graph(),
                            planner_.costs(*call.variant, sizes).scratch);
}

void Session::set_stepping(Stepping stepping) {
  const std::scoped_lock lock(mutex_);
  usage_.set_stepping(std::move(stepping));
}

double Session::planning_seconds() const {
  const std::scoped_lock lock(mutex_);
  return planning_seconds_;
}

std::vector<std::string> Session::kernel_fallbacks() const {
  const std::scoped_lock lock(mutex_);
  return runtime_.fallbacks();
}

void Session::warn(std::string warning) {
  const std::scoped_lock lock(mutex_);
  warnings_.push_back(std::move(warning));
}

std::vector<std::string> Session::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace lowtide
