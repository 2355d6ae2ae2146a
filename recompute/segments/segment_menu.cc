#include "recompute/segments/segment_menu.h"

#include <algorithm>
#include <utility>

#include "core/ir/dataflow.h"
#include "recompute/step/variant_planner.h"

namespace lowtide {
namespace {

constexpr std::size_t kMaxOffers = 128;
constexpr int kPointsPerCurve = 7;
// The schedules are searched for again once the sizes, or the room to measure in, grow by this.
constexpr Bytes kRegrowth = 2;
// A stash is held beside those of the other segments, and a peak passes. The leanest option is
// judged as if there were this many like it.
constexpr Bytes kStashWeight = 4;
// A loss over a wide output holds it, its log-softmax and a gradient.
constexpr Bytes kCopiesInLoss = 3;

Bytes own_peak(const Footprint& option) {
  return std::max(option.forward_rise, option.stash + option.backward_rise);
}

bool dominates(const Footprint& a, const Footprint& b) {
  return a.stash <= b.stash && a.shared <= b.shared && a.forward_rise <= b.forward_rise &&
         a.stash + a.backward_rise <= b.stash + b.backward_rise && a.seconds <= b.seconds &&
         (a.can_rerun || !b.can_rerun);
}

Footprint footprint_of(const MemoryForecast& memory, const Graph& graph, const Bindings& sizes,
                       const Usage& usage) {
  // The level at which backward begins has the stash and the caller's gradients.
  Bytes tangents = 0;
  const std::vector<Bytes> bytes = storage_bytes(graph, sizes);
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kTangent && usage.seeded[index_argument(node)])
      tangents += bytes[node.results.front()];
  }
  return {.stash = memory.stashed - memory.stashed_outputs,
          .shared = memory.stashed_outputs,
          .forward_rise = memory.forward_peak,
          .backward_rise = std::max<Bytes>(memory.backward_peak - memory.stashed - tangents, 0)};
}

Bytes arguments_read_in_backward(const Graph& graph, const Program& program,
                                 const Bindings& sizes) {
  const std::vector<Bytes> bytes = storage_bytes(graph, sizes);
  Bytes sum = 0;
  for (const Exposed& exposed : program.exposed) {
    if (std::cmp_less(exposed.slot, graph.inputs.size()) &&
        graph.inputs[exposed.slot].kind == InputKind::kArgument) {
      sum += bytes[graph.inputs[exposed.slot].value];
    }
  }
  return sum;
}

// A PythonOp could read Python state that has changed by then.
bool can_rerun(const PlannedCall& call) {
  const Graph& graph = call.graph();
  const Dataflow flow(graph);
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (node.phase != Phase::kForward || graph.is_view(n) || node.op == ops::kSnapshot ||
        node.op == ops::kExpect)
      continue;
    if (!flow.repeatable[n] || node.op == ops::kPython) return false;
  }
  return call.variant->lazy.empty() && call.plan->schedule.transfers.empty();
}

}  // namespace

Usage segment_usage(const Graph& graph) {
  const std::size_t count = graph.outputs.size();
  const auto is_scalar = [&](int k) {
    return product(graph.values[graph.outputs[k].value].shape) == 1;
  };
  Usage usage{.seeded = std::vector<bool>(count), .held = std::vector<bool>(count)};
  for (const Node& node : graph.nodes) {
    if (node.op != ops::kTangent) continue;
    const int k = index_argument(node);
    usage.seeded[k] = is_scalar(k) || std::ranges::none_of(outputs_feeding(graph, k), is_scalar);
  }
  return usage;
}

// Later segments press on this one's stash as a buffer would that lives only between its passes.
// The larger that is, the less the stash may be at any given peak.
void SegmentMenu::search(Request request, CostSource& source) {
  schedules_ = {planner_.plan_afresh(request, Goal::smallest(), source)};
  const Bytes smallest = schedules_.front().peak;
  request.room = std::max(request.room, smallest + request.workspace);
  const MemoryForecast unoptimized = planner_.unoptimized(request);
  Bytes outputs = 0;
  const Graph& graph = schedules_.front().graph();
  const std::vector<Bytes> bytes = storage_bytes(graph, complete_bindings(graph, request.sizes));
  for (const Output& output : graph.outputs) outputs += bytes[output.value];
  const Bytes least = std::max<Bytes>(smallest - outputs, 0);
  for (const Bytes between : {Bytes{0}, least, (least + unoptimized.peak) / 2, unoptimized.peak}) {
    request.usage.between = between;
    for (PlannedCall& call : planner_.curve(request, kPointsPerCurve, source)) {
      const auto is_same = [&](const PlannedCall& known) {
        return known.variant == call.variant && known.plan->schedule == call.plan->schedule;
      };
      if (std::ranges::none_of(schedules_, is_same)) schedules_.push_back(std::move(call));
    }
  }
}

Footprint SegmentMenu::footprint(const PlannedCall& call, const Request& request) const {
  const Variant& variant = *call.variant;
  const Graph& graph = call.graph();
  const Bindings sizes = complete_bindings(graph, request.sizes);
  const Usage usage = variant.usage_for(request.usage, false);
  const Program& program = call.plan->program;
  Footprint option =
      footprint_of(simulate(graph, program, sizes, usage, planner_.costs(variant, sizes).scratch),
                   graph, sizes, usage);
  option.shared += arguments_read_in_backward(graph, program, sizes);
  option.seconds = call.seconds;
  const std::vector<double> seconds = planner_.costs(variant, sizes).seconds;
  for (std::size_t s = 0; s < program.backward_begin; ++s)
    option.forward_seconds += seconds[program.steps[s].node];
  option.can_rerun = can_rerun(call);
  for (const LazyOutputSpec& spec : variant.lazy) {  // Python's loss loops over the same chunks.
    if (!request.usage.seeded[spec.output]) continue;
    const Value& value = graph.values[graph.outputs[spec.output].value];
    option.shared += kCopiesInLoss * ChunkedNode::of(graph.nodes[spec.values]).chunk_rows *
                     value.shape.back().evaluate_integer(sizes) * element_bytes("float32");
  }
  // The step may have been measured with an output lazy that this option returns whole.
  for (const LazyOutputSpec& spec :
       schedules_.empty() ? variant.lazy : schedules_.front().variant->lazy) {
    if (std::ranges::count(variant.lazy, spec.output, &LazyOutputSpec::output) > 0) continue;
    const Value& value = graph.values[graph.root(graph.outputs[spec.output].value)];
    const Bytes bytes = value.bytes.evaluate_integer(sizes);
    const Bytes in_loss =
        bytes / element_bytes(value.dtype) * element_bytes(summing_dtype(value.dtype));
    option.shared += request.usage.seeded[spec.output] ? kCopiesInLoss * in_loss : bytes;
  }
  return option;
}

std::shared_ptr<const SegmentMenu::Offer> SegmentMenu::offer(Request request, bool is_complete,
                                                             CostSource& source) {
  // An output that outlives the segment is in the measured levels of the step.
  request.usage.held.assign(request.usage.held.size(), false);
  PlanCache::Key key{planner_.key_of(request), request.usage, request.built};
  const auto found = std::ranges::find(offers_, key, &Known::key);
  if (found != offers_.end()) {
    offers_.splice(offers_.begin(), offers_, found);
    const Known& known = offers_.front();
    if (request.room / kRegrowth <= known.room &&
        (known.offer->options.is_complete || !is_complete))
      return known.offer;
    offers_.pop_front();
  }

  const Bytes peak = planner_.unoptimized(request).peak;
  const bool had_room =
      request.room / kRegrowth <= searched_.room || searched_.room >= searched_peak_;
  if (is_complete && (schedules_.empty() || peak > kRegrowth * searched_peak_ || !had_room ||
                      request.usage.seeded != searched_.usage.seeded ||
                      request.usage.stepping != searched_.usage.stepping)) {
    search(request, source);
    searched_ = request;
    searched_peak_ = peak;
  }
  const Bytes asked_room = request.room >= peak ? kUnlimitedBytes : request.room;
  if (!schedules_.empty()) {
    const Variant& smallest = *schedules_.front().variant;
    const Bytes needed = smallest.largest_step(complete_bindings(smallest.graph(), request.sizes));
    request.room = std::max({request.room, schedules_.front().peak, needed + request.workspace});
  }

  std::vector<PlannedCall> calls = {
      planner_.plan_afresh(request, Goal(), source, /*may_scale=*/true)};
  for (const PlannedCall& known : is_complete ? schedules_ : std::vector<PlannedCall>()) {
    const Variant& variant = *known.variant;
    if (variant.largest_step(complete_bindings(variant.graph(), request.sizes)) > request.room)
      continue;
    planner_.measure(variant, request, source);
    VariantPlanner at_these_sizes(known.variant, request, planner_.costs(variant, request.sizes),
                                  source, nullptr);
    if (auto call = at_these_sizes.reuse(known.plan, Goal())) calls.push_back(*std::move(call));
  }

  auto offer = std::make_shared<Offer>();
  SegmentOptions& options = offer->options;
  std::vector<Footprint> all;
  all.reserve(calls.size());
  for (const PlannedCall& call : calls) all.push_back(footprint(call, request));
  for (std::size_t i = 0; i < all.size(); ++i) {
    bool is_needless = false;
    for (std::size_t j = 0; i > 0 && j < all.size(); ++j) {
      is_needless =
          is_needless || (dominates(all[j], all[i]) && (j < i || !dominates(all[i], all[j])));
    }
    if (is_needless) continue;
    options.all.push_back(all[i]);
    offer->calls.push_back(calls[i]);
  }
  const auto weight = [](const Footprint& o) {
    return std::pair((kStashWeight * o.stash) + own_peak(o), o.seconds);
  };
  options.leanest = std::ranges::min_element(options.all, {}, weight) - options.all.begin();
  options.is_complete = is_complete;
  const Graph& captured = planner_.captured();
  options.unoptimized = footprint_of(planner_.unoptimized(request), captured,
                                     complete_bindings(captured, request.sizes), request.usage);
  offers_.push_front({std::move(key), asked_room, offer});
  if (offers_.size() > kMaxOffers) offers_.pop_back();
  return offer;
}

}  // namespace lowtide
