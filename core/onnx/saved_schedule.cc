#include "core/onnx/restore.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/ir/graph_editor.h"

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
    places_.push_back(schedule_.runs.size());
    follow_transfers();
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

  void follow_transfers() {
    std::unordered_map<std::string_view, ValueId> storages;
    for (const Value& value : graph_.values) storages.emplace(value.name, value.root);
    for (const auto& [name, store, release, fetch] : decisions_.transfers) {
      const auto storage = storages.find(name);
      if (storage == storages.end() || std::max({store, release, fetch}) >= places_.size()) {
        is_exact_ = false;
        continue;
      }
      schedule_.transfers.push_back(
          {storage->second, places_[store], places_[release], places_[fetch]});
    }
  }

  void run(const std::string& name) {
    places_.push_back(schedule_.runs.size());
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
  std::vector<std::size_t> places_;  // By saved run: where it begins now.
  bool is_exact_ = true;
};

}  // namespace

std::pair<Schedule, std::string> saved_schedule(const Graph& graph, const Decisions& decisions) {
  if (decisions.forward.empty() && decisions.backward.empty())
    return {captured_schedule(graph), ""};
  Follower follower(graph, decisions);
  Schedule schedule = follower.follow();
  if (is_valid(graph, schedule)) {
    return {std::move(schedule),
            follower.is_exact() ? "" : "the schedule was adapted to the graph"};
  }
  schedule.transfers.clear();
  if (is_valid(graph, schedule)) {
    return {std::move(schedule), "the schedule was adapted to the graph, and offloads nothing"};
  }
  return {captured_schedule(graph),
          "the schedule does not fit the graph, which runs in its own order"};
}

}  // namespace lowtide
