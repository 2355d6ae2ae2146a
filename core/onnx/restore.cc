#include "core/onnx/restore.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/dataflow.h"
#include "core/error.h"
#include "core/graph_editor.h"
#include "core/replay.h"

namespace lowtide {
namespace {

// Each repeat in a file could otherwise stand for most of the graph.
constexpr std::size_t kMaxRunsPerSavedRun = 64;

bool is_valid(const Graph& graph, const Schedule& schedule) {
  try {
    verify(graph, schedule);
    return true;
  } catch (const GraphError&) {
    return false;
  }
}

// Follows a saved schedule. A saved run stands for the nodes that now make its values.
class Follower {
 public:
  Follower(const Graph& graph, const Decisions& decisions)
      : graph_(graph),
        decisions_(decisions),
        flow_(graph),
        before_(predecessors(graph)),
        ran_(graph.nodes.size()),
        is_named_(graph.nodes.size()) {
    const std::vector<std::string> names = run_names(graph);
    for (NodeId n = 0; std::cmp_less(n, names.size()); ++n) by_name_.emplace(names[n], n);
    for (const Value& value : graph.values) {
      const NodeId maker = graph.values[value.root].producer;
      if (maker != kNone) by_value_.emplace(value.name, maker);
    }
    for (const auto* runs : {&decisions.forward, &decisions.backward}) {
      for (const std::string& name : *runs) {
        for (const NodeId n : nodes_of(name)) is_named_[n] = true;
        is_exact_ = is_exact_ && by_name_.contains(name);
      }
    }
  }

  Schedule follow() {
    for (const std::string& name : decisions_.forward) run(name);
    run_the_rest(Phase::kForward);
    schedule_.backward_begin = schedule_.runs.size();
    for (const std::string& name : decisions_.backward) run(name);
    run_the_rest(Phase::kBackward);
    return std::move(schedule_);
  }

  [[nodiscard]] bool is_exact() const { return is_exact_; }

 private:
  [[nodiscard]] std::vector<NodeId> nodes_of(const std::string& name) const {
    if (const auto same = by_name_.find(name); same != by_name_.end()) return {same->second};
    std::vector<NodeId> makers;
    for (std::size_t space = name.find(' '); space != std::string::npos;) {
      const std::size_t start = space + 1;
      space = name.find(' ', start);
      const auto maker = by_value_.find(name.substr(start, space - start));
      if (maker != by_value_.end()) makers.push_back(maker->second);
    }
    return makers;
  }

  void run(const std::string& name) {
    if (seen_.insert(name).second) {
      run_first(nodes_of(name));
    } else {
      run_again(nodes_of(name));
    }
  }

  // With whatever they need that has not run.
  void run_first(std::vector<NodeId> open) {
    std::set<NodeId> group;
    while (!open.empty()) {
      const NodeId n = open.back();
      open.pop_back();
      if (ran_[n]) continue;
      ran_[n] = true;
      if (!graph_.is_view(n)) group.insert(n);
      open.insert(open.end(), before_[n].begin(), before_[n].end());
    }
    append(group);
  }

  // With the nodes that no saved run names: they were inside this one.
  void run_again(std::vector<NodeId> open) {
    const std::size_t saved = decisions_.forward.size() + decisions_.backward.size();
    if (schedule_.runs.size() > kMaxRunsPerSavedRun * (saved + graph_.nodes.size())) return;
    std::set<NodeId> group;
    while (!open.empty()) {
      const NodeId n = open.back();
      open.pop_back();
      if (graph_.is_view(n) || !flow_.repeatable[n] || !group.insert(n).second) continue;
      for (const ValueId storage : flow_.reads[n]) {
        const NodeId maker = graph_.values[storage].producer;
        if (maker != kNone && !is_named_[maker]) open.push_back(maker);
      }
    }
    append(group);
  }

  void run_the_rest(Phase phase) {
    for (NodeId n = 0; std::cmp_less(n, ran_.size()); ++n) {
      if (ran_[n] || graph_.nodes[n].phase != phase || graph_.is_view(n)) continue;
      is_exact_ = false;
      run_first({n});
    }
  }

  void append(const std::set<NodeId>& group) {
    is_exact_ = is_exact_ && group.size() == 1;
    schedule_.runs.insert(schedule_.runs.end(), group.begin(), group.end());
  }

  const Graph& graph_;
  const Decisions& decisions_;
  Dataflow flow_;
  std::vector<std::vector<NodeId>> before_;
  std::unordered_map<std::string, NodeId> by_name_, by_value_;
  std::unordered_set<std::string_view> seen_;
  std::vector<bool> ran_, is_named_;  // By node.
  Schedule schedule_;
  bool is_exact_ = true;
};

void restore_schedule(Restored& restored, const Decisions& decisions) {
  const Graph& graph = restored.graph;
  if (!decisions.forward.empty() || !decisions.backward.empty()) {
    Follower follower(graph, decisions);
    restored.schedule = follower.follow();
    if (is_valid(graph, restored.schedule)) {
      if (!follower.is_exact()) restored.schedule_notice = "the schedule was adapted to the graph";
      return;
    }
    restored.schedule_notice = "the schedule does not fit the graph, which runs in its own order";
  }
  restored.schedule = captured_schedule(graph);
}

// A node that was not measured gets the least workspace of any, which is the step's overhead.
std::vector<Bytes> restore_scratch(const Restored& restored, const Decisions& decisions) {
  std::optional<Bytes> overhead;
  for (const auto& [name, cost] : decisions.costs) {
    overhead = std::min(overhead.value_or(cost.scratch), cost.scratch);
  }
  std::vector<Bytes> scratch;
  scratch.reserve(restored.graph.nodes.size());
  for (const Node& node : restored.graph.nodes) {
    scratch.push_back((node.scratch + overhead.value_or(0)).evaluate_integer(restored.sizes));
  }
  for (const auto& [node, cost] : known_costs(decisions, restored.graph))
    scratch[node] = cost.scratch;
  return scratch;
}

}  // namespace

Restored restore(Graph graph, const Decisions& decisions) {
  Restored restored{.graph = std::move(graph)};
  restored.skipped = replay(restored.graph, decisions.records);
  restore_schedule(restored, decisions);
  restored.sizes = complete_bindings(restored.graph, decisions.sizes);
  const std::size_t outputs = restored.graph.outputs.size();
  const std::optional<Usage>& usage = decisions.usage;
  const bool fits = usage && usage->seeded.size() == outputs && usage->held.size() == outputs;
  restored.usage = fits ? *usage : default_usage(restored.graph);
  restored.scratch = restore_scratch(restored, decisions);
  return restored;
}

std::string describe(const SkippedRecord& skipped) {
  const auto& [action, nodes, parameters] = skipped.record;
  std::string text = action;
  if (!nodes.empty()) text += " of %" + nodes.front();
  if (nodes.size() > 1) text += concat(" and ", nodes.size() - 1, " more");
  return text + ": " + skipped.reason;
}

}  // namespace lowtide
