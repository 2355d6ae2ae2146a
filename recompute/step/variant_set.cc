#include "recompute/step/variant_set.h"

#include <algorithm>
#include <utility>

#include "core/ir/dataflow.h"

namespace lowtide {
namespace {

constexpr std::size_t kMaxMeasuredSizes = 256;

}  // namespace

VariantSet::VariantSet(const Graph& captured, PipelineOptions options)
    : captured_(captured), options_(std::move(options)) {
  members_.push_back({.variant = std::make_shared<Variant>(captured_, options_)});
  size_symbols_ = size_symbols(whole().variant->graph());
}

const VariantSet::Member& VariantSet::member(const Variant& variant) const {
  return *std::ranges::find(members_, &variant, [](const Member& m) { return m.variant.get(); });
}

VariantSet::Member& VariantSet::member(const Variant& variant) {
  return *std::ranges::find(members_, &variant, [](const Member& m) { return m.variant.get(); });
}

VariantSet::Member& VariantSet::chunked(const std::vector<Record>& chunks, std::size_t order) {
  for (Member& known : members_) {
    if (known.variant->chunks == chunks) return known;
  }
  PipelineOptions options = options_;
  options.chunks = chunks;
  options.recompute.plan.schedule.reset();  // It is for the whole variant.
  return members_.emplace_back(Member{std::make_shared<Variant>(captured_, options), order});
}

const std::vector<WideRegion>& VariantSet::regions() const {
  if (regions_) return *regions_;
  const Optimized& optimized = whole().variant->optimized;
  const bool plan_has_chunks =
      std::ranges::count(optimized.plain.nodes, ops::kChunked, &Node::op) > 0;
  if (options_.exact || !options_.has_budget || options_.without.contains("chunk") ||
      plan_has_chunks) {
    return regions_.emplace();
  }
  std::set<std::string> kept;
  for (std::size_t v = 0; v < optimized.demands.size(); ++v) {
    if (optimized.demands[v] == Demand::kKeep) kept.insert(optimized.graph.values[v].name);
  }
  for (const Output& output : optimized.plain.outputs) {
    if (!options_.allows_lazy_outputs)
      kept.insert(optimized.plain.values[optimized.plain.root(output.value)].name);
  }
  return regions_.emplace(find_wide_regions(optimized.plain, kept));
}

SizeKey VariantSet::key_of(const Bindings& sizes) const {
  const Bindings all = complete_bindings(whole().variant->graph(), sizes);
  SizeKey key;
  key.reserve(size_symbols_.size());
  for (const std::string& name : size_symbols_) key.push_back(all.at(name));
  return key;
}

void VariantSet::measure(Member& member, const Bindings& sizes, CostSource& source) {
  const Variant& variant = *member.variant;
  const Bindings all = complete_bindings(variant.graph(), sizes);
  Measurements measurements = source.measure(variant, all);
  const bool is_first = !member.costs;
  if (is_first) member.costs.emplace(variant.graph(), source.overhead(variant));
  member.costs->add(all, std::move(measurements));
  if (member.measured.size() == kMaxMeasuredSizes) member.measured.clear();
  member.measured.insert(key_of(sizes));
  if (is_first && latest_step_) apply(*latest_step_, member);
}

void VariantSet::apply(const StepMeasurements& step, Member& member) {
  if (!member.costs) return;
  const Graph& graph = member.variant->graph();
  const std::vector<NodeId> same = same_nodes(graph, step.source->graph());
  Measurements measurements;
  for (NodeId n = 0; std::cmp_less(n, same.size()); ++n) {
    const auto found = step.measurements.find(member.variant.get() == step.source ? n : same[n]);
    if (found != step.measurements.end()) measurements.emplace(n, found->second);
  }
  member.costs->add(complete_bindings(graph, step.sizes), std::move(measurements));
}

void VariantSet::add_step_measurements(const Variant& source, const Bindings& sizes,
                                       const Measurements& measurements) {
  const StepMeasurements& step =
      latest_step_.emplace(StepMeasurements{&source, sizes, measurements});
  for (Member& known : members_) apply(step, known);
}

CostTable VariantSet::costs_at(const Member& member, const Bindings& sizes) {
  const Graph& graph = member.variant->graph();
  const Bindings all = complete_bindings(graph, sizes);
  return member.costs ? member.costs->at(all) : CostModel(graph).at(all);
}

}  // namespace lowtide
