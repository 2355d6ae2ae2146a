#pragma once

#include <set>
#include <string>
#include <vector>

#include "core/ir/graph.h"

namespace lowtide {

// The graph at the level of storages, which is where memory decisions are made. Every ValueId here
// is a root, and view nodes have no entries: reading a view is reading its root.
struct Dataflow {
  explicit Dataflow(const Graph& graph);

  // By node; each storage once.
  std::vector<std::vector<ValueId>> reads, writes;
  // By node: the nodes that bind the data-dependent symbols it uses. They must have run before it.
  std::vector<std::vector<NodeId>> after;
  // By node: it may run more than once. False for backward nodes, effects, discrete choices, and
  // nodes that bind a symbol. Random nodes are repeatable: they replay their generator's state.
  std::vector<bool> repeatable;
  // By value, in the graph's order.
  std::vector<std::vector<NodeId>> readers;
  // By value: it depends on a tangent.
  std::vector<bool> gradient;
  // By value: it holds one of the graph's outputs.
  std::vector<bool> returned;
};

// The symbols in a node's arguments and in the types of its results.
std::set<std::string> used_symbols(const Graph& graph, const Node& node);

// The symbols that the type of some value depends on.
std::set<std::string> size_symbols(const Graph& graph);

// The data-dependent symbols that each node binds.
std::vector<std::vector<std::string>> bound_symbols(const Graph& graph);

// By node that hands over a gradient: the outputs whose tangents reach it through no other output.
std::vector<std::vector<int>> trace_tangents(const Graph& graph);
// The outputs whose tangents reach this one through no other output.
std::vector<int> outputs_feeding(const Graph& graph, int output);

}  // namespace lowtide
