#include "core/ir/dataflow.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

void add_once(std::vector<int>& ids, int id) {
  if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
}

void collect_symbols(const Value& value, std::set<std::string>& names) {
  for (const Expr& size : value.shape) size.collect_symbols(names);
  for (const Expr& stride : value.strides) stride.collect_symbols(names);
  value.bytes.collect_symbols(names);
}

}  // namespace

std::set<std::string> used_symbols(const Graph& graph, const Node& node) {
  std::set<std::string> names;
  for_each_leaf(node.arguments, [&](const Argument& argument) {
    if (const auto* expr = std::get_if<Expr>(&argument.data)) expr->collect_symbols(names);
  });
  for (const ValueId id : defined_values(node)) collect_symbols(graph.values[id], names);
  node.scratch.collect_symbols(names);
  return names;
}

std::set<std::string> size_symbols(const Graph& graph) {
  std::set<std::string> names;
  for (const Value& value : graph.values) collect_symbols(value, names);
  return names;
}

std::vector<std::vector<std::string>> bound_symbols(const Graph& graph) {
  std::unordered_set<std::string> unbound;
  for (const Symbol& symbol : graph.symbols) {
    if (symbol.data_dependent) unbound.insert(symbol.name);
  }
  std::vector<std::vector<std::string>> bound(graph.nodes.size());
  for (std::size_t n = 0; n < graph.nodes.size() && !unbound.empty(); ++n) {
    if (graph.is_view(static_cast<NodeId>(n))) continue;
    const auto bind = [&](const std::string* name) {
      if (name != nullptr && unbound.erase(*name) > 0) bound[n].push_back(*name);
    };
    for (const ValueId id : defined_values(graph.nodes[n])) {
      const Value& value = graph.values[id];
      if (value.kind == ValueKind::kScalar) bind(&value.name);
      for (const Expr& size : value.shape) bind(size.as_symbol());
    }
  }
  return bound;
}

Dataflow::Dataflow(const Graph& graph)
    : reads(graph.nodes.size()),
      writes(graph.nodes.size()),
      after(graph.nodes.size()),
      repeatable(graph.nodes.size()),
      readers(graph.values.size()),
      gradient(graph.values.size()),
      returned(graph.values.size()) {
  const std::vector<std::vector<std::string>> bound = bound_symbols(graph);
  std::unordered_map<std::string, NodeId> binder;
  std::vector<std::vector<NodeId>> view_binders(graph.values.size());

  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    std::vector<NodeId> binders;
    if (!binder.empty()) {
      for (const std::string& name : used_symbols(graph, node)) {
        if (const auto at = binder.find(name); at != binder.end()) add_once(binders, at->second);
      }
    }
    for (const std::string& name : bound[n]) binder.emplace(name, n);

    std::vector<ValueId> storages;
    bool from_tangent = node.op == ops::kTangent;
    for (const ValueId value : operands(node)) {
      add_once(storages, graph.root(value));
      for (const NodeId earlier : view_binders[value]) add_once(binders, earlier);
      from_tangent = from_tangent || gradient[value];
    }
    const std::vector<ValueId> defined = defined_values(node);
    for (const ValueId value : defined) gradient[value] = from_tangent;
    if (graph.is_view(n)) {
      for (const ValueId value : defined) view_binders[value] = binders;
      continue;
    }

    for (const ValueId storage : storages) readers[storage].push_back(n);
    reads[n] = std::move(storages);
    writes[n] = defined;
    after[n] = std::move(binders);
    repeatable[n] = node.phase == Phase::kForward && !node.effect && bound[n].empty() &&
                    node.op != ops::kSnapshot && node.op != ops::kExpect &&
                    !is_discrete_choice(node.op) && !is_collective(node.op);
  }
  for (const Output& output : graph.outputs) returned[graph.root(output.value)] = true;
}

std::vector<std::vector<int>> trace_tangents(const Graph& graph) {
  std::vector<std::vector<int>> fed_by(graph.nodes.size());
  std::vector<std::vector<int>> sources(graph.values.size());  // Sorted.
  std::vector<int> earlier;
  for (std::size_t n = 0; n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    std::vector<int> reaching;
    for (const ValueId value : operands(node)) {
      std::vector<int> merged;
      std::ranges::set_union(reaching, sources[value], std::back_inserter(merged));
      reaching = std::move(merged);
    }
    const bool tangent = node.op == ops::kTangent;
    if (hands_over(node)) {
      // A constant gradient shows no source, yet some output must lead to it.
      fed_by[n] = reaching.empty() && !operands(node).empty() ? earlier : reaching;
      reaching.clear();
    }
    if (tangent) {
      reaching = {index_argument(node)};
      earlier.push_back(reaching.front());
    }
    for (const ValueId value : defined_values(node)) sources[value] = reaching;
  }
  return fed_by;
}

std::vector<int> outputs_feeding(const Graph& graph, int output) {
  const std::vector<std::vector<int>> fed_by = trace_tangents(graph);
  std::set<int> found;
  for (std::size_t n = 0; n < graph.nodes.size(); ++n) {
    const Node& node = graph.nodes[n];
    if (!hands_over(node) || node.op == ops::kGradient || index_argument(node) != output) continue;
    found.insert(fed_by[n].begin(), fed_by[n].end());
  }
  return {found.begin(), found.end()};
}

}  // namespace lowtide
