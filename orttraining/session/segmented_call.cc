#include "orttraining/session/segmented_call.h"

#include <algorithm>
#include <utility>

#include "core/strings.h"
#include "orttraining/profiler/allocation_meter.h"
#include "recompute/segments/segment_plans.h"

namespace lowtide {
namespace {

class DeviceMeter final : public StepMeter {
 public:
  explicit DeviceMeter(c10::Device device) : meter_(device) {}

  Reading take() override {
    const MemoryReading reading = meter_.take();
    return {.level = reading.net, .peak = reading.peak};
  }

 private:
  AllocationMeter meter_;
};

}  // namespace

SegmentedCall::SegmentedCall(std::shared_ptr<TraceHistory> history,
                             std::shared_ptr<BudgetState> budget,
                             std::shared_ptr<const RecomputeOptions> asked, CallShape shape,
                             c10::Device device)
    : history_(std::move(history)),
      budget_(std::move(budget)),
      asked_(std::move(asked)),
      shape_(std::move(shape)),
      is_on_cpu_(device.is_cpu()),
      step_(std::make_shared<SegmentedStep>(
          history_->setup_for(shape_), [&] { return std::make_unique<DeviceMeter>(device); })) {}

bool SegmentedCall::records_stretches() const {
  return !step_->keeps_everything() || recomputes_stretches(*asked_);
}

std::vector<at::Tensor> SegmentedCall::run(const std::shared_ptr<Session>& session,
                                           const std::string& place, const std::string& module,
                                           const std::vector<c10::IValue>& inputs,
                                           LazyOutputs* lazy, std::shared_ptr<EagerReplay> replay,
                                           std::shared_ptr<Call>& rerunnable) {
  const std::string name = step_->name_for(place);
  SegmentRun run;
  std::vector<at::Tensor> outputs =
      session->forward_segment(step_, place, inputs, lazy, std::move(replay), run);
  rerunnable = std::move(run.rerunnable);
  segments_.push_back({name, module, session, std::move(run.record), false, rerunnable != nullptr});
  return outputs;
}

bool SegmentedCall::begin_group(bool is_layer) {
  return step_->begin_group(checkpoints_group(*asked_, groups_, is_layer));
}

std::optional<std::size_t> SegmentedCall::end_group(bool can_checkpoint) {
  const std::optional<std::size_t> first = step_->end_group(can_checkpoint);
  for (std::size_t i = first.value_or(segments_.size()); i < segments_.size(); ++i) {
    segments_[i].is_rerun = segments_[i].can_rerun;
  }
  if (first) checkpoints_.push_back(static_cast<std::int64_t>(groups_));
  ++groups_;
  return first;
}

SegmentedCall::StretchDecision SegmentedCall::add_stretch(const std::string& place,
                                                          const std::string& module, Bytes bytes,
                                                          const std::vector<std::string>& ops) {
  Segment& added = segments_.emplace_back(Segment{step_->name_for(place), module});
  SegmentOptions options =
      stretch_options(bytes, is_on_cpu_, recomputes_stretch(*asked_, added.name));
  const auto [segment, option] =
      step_->begin_forward(place, [&](bool /*is_complete*/, Bytes /*room*/) { return options; });
  const bool is_recomputed = options.all[option].stash == 0;
  if (is_recomputed) added.repeated_ops = ops;
  return {segment, is_recomputed};
}

std::shared_ptr<OpenCalls::Call> SegmentedCall::pause() {
  const Bytes held = step_->pause();
  auto call = budget_->open_calls().open({.module = shape_.module, .held = held, .peak = held});
  open_ = call;
  return call;
}

void SegmentedCall::resume() {
  step_->resume();
  if (const auto call = open_.lock()) budget_->open_calls().close(call);
}

bool SegmentedCall::may_be_refused() const {
  return !step_->is_expected() && budget_->has_hard_limit();
}

bool SegmentedCall::is_over_budget(Bytes gradient_bytes) const {
  const Bytes known =
      std::max(step_->trace().measured_peak(), shape_.accumulating ? 0 : gradient_bytes);
  return !step_->is_expected() && known > step_->limit().hard;
}

void SegmentedCall::refuse(Bytes gradient_bytes) {
  StepTrace trace = step_->finish().value_or(step_->trace());
  trace.gap = std::max(trace.gap, shape_.accumulating ? 0 : gradient_bytes);
  throw refusal_of(trace, step_->limit().hard);
}

std::string SegmentedCall::finish(bool may_refuse) {
  std::optional<StepTrace> trace = step_->finish();
  if (!trace) return "";
  TraceHistory::Verdict verdict =
      history_->record(shape_, *std::move(trace), !step_->is_expected() && step_->ran_leanest());
  if (verdict.refusal && may_refuse) throw BudgetError(*verdict.refusal);
  return std::move(verdict.warning);
}

std::string SegmentedCall::note_out_of_memory() {
  if (!budget_->limit().goal.is_fit()) return "";
  const Bytes peak = step_->predicted_peak();
  budget_->note_out_of_memory(peak);
  return concat("memory ran out in a step of about ", size_text(peak), "; later ones keep less");
}

StepReport SegmentedCall::report() const {
  StepReport report{.predicted_peak = step_->predicted_peak(),
                    .unoptimized_peak = step_->trace().unoptimized_peak()};
  if (const Goal goal = budget_->limit().goal; !goal.is_unlimited()) {
    report.budget = goal.is_smallest() ? report.predicted_peak : goal.allowance();
  }
  for (const Segment& segment : segments_) {
    StepReport own{.recomputed_ops = static_cast<int>(segment.repeated_ops.size())};
    for (const std::string& op : segment.repeated_ops)
      own.recomputed.push_back({segment.module, op});
    if (segment.session) {
      const PlannedCall& call = segment.record.call;
      own = describe(call, segment.record.request.sizes);
      own.unchunked = segment.session->unchunked(segment.record);
      const Graph& plain = call.variant->optimized.plain;
      for (NodeId n = 0; segment.is_rerun && std::cmp_less(n, plain.nodes.size()); ++n) {
        if (plain.nodes[n].phase != Phase::kForward || plain.is_view(n)) continue;
        ++own.recomputed_ops;
        own.recomputed.push_back({plain.module_path(n), plain.nodes[n].op, plain.nodes[n].origin});
      }
      const std::string& captured_in = call.graph().scopes.front().path;
      for (RecomputedNode& node : own.recomputed)
        node.module = rebased_path(node.module, captured_in, segment.module);
    }
    report.append(own);
  }
  report.predicted_seconds = step_->seconds();
  return report;
}

std::vector<std::pair<Bytes, double>> SegmentedCall::curve(int points) const {
  StepTrace trace = step_->trace();
  // A first step has too little room to measure every option, so its leanest may be another one.
  const auto is_complete = [](const SegmentRecord& record) { return record.options.is_complete; };
  const Bytes floor = std::ranges::all_of(trace.segments, is_complete) ? trace.leanest_peak() : 0;
  for (SegmentRecord& record : trace.segments) {
    const auto own = std::ranges::find(segments_, record.name, &Segment::name);
    if (own == segments_.end() || !own->session) continue;
    record.options = own->session->offer(own->record.request, true, kUnlimitedBytes)->options;
  }
  return budget_curve(trace, points, floor);
}

Plan SegmentedCall::plan() const {
  Plan plan{.checkpoints = checkpoints_};
  for (const Segment& segment : segments_) {
    const PlannedCall& call = segment.record.call;
    plan.segments.push_back(
        {segment.name, segment.session ? call.variant->optimized.plan_for(call.plan->schedule)
                                       : stretch_plan(!segment.repeated_ops.empty())});
    if (!segment.session) continue;
    for (Rule& rule : plan.segments.back().plan.rules) {
      for (std::string& path : rule.modules)
        path = rebased_path(path, call.graph().scopes.front().path, segment.module);
    }
  }
  return plan;
}

}  // namespace lowtide
