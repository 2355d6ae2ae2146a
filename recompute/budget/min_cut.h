#pragma once

#include <cstdint>
#include <vector>

#include "recompute/budget/problem.h"

namespace lowtide::budget {

// A flow network whose capacities may change between cuts.
class FlowNetwork {
 public:
  using Capacity = std::int64_t;
  static constexpr Capacity kUnlimited = Capacity{1} << 60;

  // Each returns the index of what it added. `drain` is the capacity from the vertex to the sink.
  int add_vertex(Capacity drain);
  int add_edge(int from, int to, Capacity capacity);
  void set_capacity(int edge, Capacity capacity) { capacities_[edge] = capacity; }

  // By vertex: it is on the side of `sources` in the minimum cut nearest to them.
  std::vector<bool> cut(const std::vector<int>& sources, Effort& effort);

 private:
  struct Arc {
    int to;
    int next;  // From the same vertex.
  };
  struct Visit {
    int vertex;
    Capacity offered, taken;
  };

  bool find_depths(const std::vector<int>& sources);
  void push_from(int source);

  // Edge e is arc 2e, and its reverse is arc 2e + 1.
  std::vector<Arc> arcs_;
  std::vector<int> first_arc_;
  std::vector<Capacity> capacities_, drains_;
  // The state of one cut.
  std::vector<Capacity> arc_room_, drain_room_;
  std::vector<int> depth_, current_arc_, queue_;
  std::vector<Visit> path_;
};

}  // namespace lowtide::budget
