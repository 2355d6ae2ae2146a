#include "recompute/segments/segment_plans.h"

#include <algorithm>

#include "recompute/cost/roofline.h"

namespace lowtide {
namespace {

// A stretch's ops are not timed. Rebuilding is taken to move each saved byte this many times.
constexpr double kPassesToRebuild = 8;

Rule recompute_all() {
  return {.action = Action::kRecompute, .modules = {"*"}};
}

bool is_layerwise(const RecomputeOptions& options) {
  return options.level != 0 || options.plan.layerwise != 0;
}

const Plan* saved_for(const RecomputeOptions& options, const std::string& name) {
  const auto found = std::ranges::find(options.plan.segments, name, &SegmentPlan::name);
  return found == options.plan.segments.end() || options.level != 0 ? nullptr : &found->plan;
}

}  // namespace

bool treats_segments_alike(const RecomputeOptions& options) {
  return options.plan.rules.empty() && options.plan.segments.empty();
}

RecomputeOptions segment_options(const RecomputeOptions& options, const std::string& name,
                                 bool is_in_layer) {
  const Plan* saved = saved_for(options, name);
  Plan plan = saved != nullptr ? *saved : options.plan;
  plan.source = options.plan.source;
  plan.segments.clear();
  if (saved != nullptr || !is_layerwise(options)) return {plan};
  plan.layerwise = 0;
  plan.clusters.clear();
  plan.schedule.reset();
  if (is_in_layer) plan.rules.insert(plan.rules.begin(), recompute_all());
  return {plan};
}

bool checkpoints_group(const RecomputeOptions& options, std::size_t number, bool is_layer) {
  if (is_layerwise(options)) return is_layer;
  return std::ranges::count(options.plan.checkpoints, static_cast<std::int64_t>(number)) > 0;
}

bool recomputes_stretch(const RecomputeOptions& options, const std::string& name) {
  const Plan* saved = saved_for(options, name);
  return saved != nullptr ? saved->rules == stretch_plan(true).rules : is_layerwise(options);
}

bool recomputes_stretches(const RecomputeOptions& options) {
  return is_layerwise(options) ||
         std::ranges::any_of(options.plan.segments, [](const SegmentPlan& saved) {
           return !saved.plan.schedule && !saved.plan.rules.empty();
         });
}

SegmentOptions stretch_options(Bytes bytes, bool is_on_cpu, bool prefers_recomputing) {
  const Footprint keeping{.stash = bytes};
  const Work work{.bytes = kPassesToRebuild * static_cast<double>(bytes)};
  const Footprint recomputing{.backward_rise = bytes,
                              .seconds = Roofline::assumed(is_on_cpu).seconds(work)};
  SegmentOptions options{.all = {keeping, recomputing},
                         .leanest = 1,
                         .is_complete = true,
                         .is_stretch = true,
                         .unoptimized = keeping};
  if (prefers_recomputing) {
    options.all = {recomputing};
    options.leanest = 0;
  }
  return options;
}

std::string rebased_path(const std::string& path, const std::string& from, const std::string& to) {
  if (path == from) return to;
  if (!from.empty() && !path.starts_with(from + '.')) return path;
  const std::string inner = path.substr(from.empty() ? 0 : from.size() + 1);
  return to.empty() ? inner : concat(to, '.', inner);
}

void rebase(Graph& graph, const std::string& to) {
  const std::string from = graph.scopes.front().path;
  for (Scope& scope : graph.scopes) scope.path = rebased_path(scope.path, from, to);
  for (Input& input : graph.inputs) {
    if (input.kind != InputKind::kArgument) input.label = rebased_path(input.label, from, to);
  }
}

Plan stretch_plan(bool is_recomputed) {
  return is_recomputed ? Plan{.rules = {recompute_all()}} : Plan();
}

}  // namespace lowtide
