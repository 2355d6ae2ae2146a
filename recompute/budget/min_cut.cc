#include "recompute/budget/min_cut.h"

#include <algorithm>

namespace lowtide::budget {

int FlowNetwork::add_vertex(Capacity drain) {
  drains_.push_back(drain);
  first_arc_.push_back(kAbsent);
  return static_cast<int>(drains_.size()) - 1;
}

int FlowNetwork::add_edge(int from, int to, Capacity capacity) {
  for (const auto& [tail, head] : {std::pair(from, to), std::pair(to, from)}) {
    arcs_.push_back({head, first_arc_[tail]});
    first_arc_[tail] = static_cast<int>(arcs_.size()) - 1;
  }
  capacities_.push_back(capacity);
  return static_cast<int>(capacities_.size()) - 1;
}

// Dinic's method, except that each phase drains at every depth and not only the least. Graphs of
// layers have paths of every length, which would otherwise take a phase each.
std::vector<bool> FlowNetwork::cut(const std::vector<int>& sources, Effort& effort) {
  arc_room_.assign(arcs_.size(), 0);
  for (std::size_t e = 0; e < capacities_.size(); ++e) arc_room_[2 * e] = capacities_[e];
  drain_room_ = drains_;
  while (find_depths(sources)) {
    current_arc_ = first_arc_;
    for (const int source : sources) push_from(source);
    effort.pass(std::ssize(queue_) / 2);
  }
  std::vector<bool> reached(drains_.size());
  for (const int vertex : queue_) reached[vertex] = true;
  return reached;
}

// Returns whether any flow can still reach the sink.
bool FlowNetwork::find_depths(const std::vector<int>& sources) {
  depth_.assign(drains_.size(), kAbsent);
  queue_ = sources;
  for (const int source : sources) depth_[source] = 0;
  bool open = false;
  for (std::size_t i = 0; i < queue_.size(); ++i) {
    const int vertex = queue_[i];
    open = open || drain_room_[vertex] > 0;
    for (int a = first_arc_[vertex]; a != kAbsent; a = arcs_[a].next) {
      if (arc_room_[a] == 0 || depth_[arcs_[a].to] != kAbsent) continue;
      depth_[arcs_[a].to] = depth_[vertex] + 1;
      queue_.push_back(arcs_[a].to);
    }
  }
  return open;
}

void FlowNetwork::push_from(int source) {
  const auto enter = [&](int vertex, Capacity offered) {
    const Capacity drained = std::min(offered, drain_room_[vertex]);
    drain_room_[vertex] -= drained;
    path_.push_back({vertex, offered, drained});
  };
  enter(source, kUnlimited);
  while (true) {
    const Visit visit = path_.back();
    int& a = current_arc_[visit.vertex];
    if (visit.taken < visit.offered && a != kAbsent) {
      if (arc_room_[a] > 0 && depth_[arcs_[a].to] == depth_[visit.vertex] + 1) {
        enter(arcs_[a].to, std::min(visit.offered - visit.taken, arc_room_[a]));
      } else {
        a = arcs_[a].next;
      }
      continue;
    }
    path_.pop_back();
    if (path_.empty()) return;
    int& used = current_arc_[path_.back().vertex];
    arc_room_[used] -= visit.taken;
    arc_room_[used ^ 1] += visit.taken;
    path_.back().taken += visit.taken;
    if (visit.taken < visit.offered) used = arcs_[used].next;
  }
}

}  // namespace lowtide::budget
