#include "core/actions/fuse.h"

#include <algorithm>
#include <memory>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/fusion/decompose.h"
#include "core/fusion/loop_program.h"
#include "core/fusion/node_groups.h"
#include "core/fusion/partition_keys.h"
#include "core/ir/dataflow.h"
#include "core/ir/graph_editor.h"
#include "core/ir/simplify.h"

namespace lowtide {
namespace {

using fusion::Partition;
using fusion::Unfusable;

Graph body_of(const Graph& graph, const Partition& partition) {
  Graph body{.symbols = graph.symbols};
  for (Symbol& symbol : body.symbols) symbol.data_dependent = false;
  std::unordered_map<ValueId, ValueId> inner;
  const auto add = [&](ValueId id, NodeId producer) {
    const auto own = static_cast<ValueId>(body.values.size());
    Value& value = body.values.emplace_back(graph.values[id]);
    inner[id] = own;
    value.root = producer == kNone ? own : inner.at(value.root);
    value.producer = producer;
    if (producer == kNone) value.bytes = product(value.shape) * element_bytes(value.dtype);
    return own;
  };
  for (const ValueId id : partition.operands) body.inputs.push_back({add(id, kNone)});
  for (const NodeId n : partition.nodes) {
    const auto own = static_cast<NodeId>(body.nodes.size());
    Node& node = body.nodes.emplace_back(graph.nodes[n]);
    node.phase = Phase::kForward;
    node.scope = kNone;
    for_each_leaf(node.arguments, [&](Argument& argument) {
      if (auto* value = std::get_if<ValueRef>(&argument.data)) value->id = inner.at(value->id);
    });
    for (ValueId& id : node.results) id = id == kNone ? kNone : add(id, own);
    for (Write& write : node.writes) write = {inner.at(write.target), add(write.result, own)};
  }
  for (const ValueId id : partition.results) body.outputs.push_back({inner.at(id)});
  mark_pointwise(body);
  return body;
}

// The operands, and then the symbols of the body, so that what binds one runs first.
std::vector<Argument> arguments_of(const Graph& graph, const Partition& partition) {
  Argument::List tensors;
  std::set<std::string> names;
  for (const ValueId id : partition.operands) {
    tensors.push_back({ValueRef{id}});
    for (const Expr& size : graph.values[id].shape) size.collect_symbols(names);
  }
  for (const NodeId n : partition.nodes) names.merge(used_symbols(graph, graph.nodes[n]));
  Argument::List symbols;
  for (const std::string& name : names) symbols.push_back({Expr::symbol(name)});
  return {{std::move(tensors)}, {std::move(symbols)}};
}

class Fusion {
 public:
  explicit Fusion(const Graph& graph) : graph_(graph), groups_(graph) {}

  // Throws Unfusable with the reason why these nodes cannot be one. `own` is left with those that
  // the fused node replaces.
  Node fuse(const std::vector<NodeId>& members, std::vector<NodeId>& own) {
    const Phase phase = graph_.nodes[members.back()].phase;
    for (const NodeId n : members) {
      const bool is_own = graph_.nodes[n].phase == phase;
      if (is_own) own.push_back(n);
      if (!groups_.may_fuse(n) ||
          (is_own ? groups_.is_grouped(n) : !groups_.flow().repeatable[n])) {
        throw Unfusable(concat(graph_.describe(n), " cannot be in a kernel"));
      }
      if (graph_.nodes[n].provider != graph_.nodes[members.back()].provider) {
        throw Unfusable("its nodes have different providers");
      }
    }
    if (!groups_.may_merge(own)) throw Unfusable("its nodes cannot run at one time");
    const Partition partition = groups_.partition(members);
    const fusion::LoopProgram& program = lowered(partition);
    groups_.merge(own);

    std::set<ValueId> read_by_own;
    for (const NodeId n : own) {
      std::ranges::copy(groups_.flow().reads[n], std::inserter(read_by_own, read_by_own.end()));
    }
    Body body{.graph = body_of(graph_, partition)};
    for (int i = 0; std::cmp_less(i, partition.operands.size()); ++i) {
      if (program.may_overwrite(i)) body.reusable.push_back(i);
      if (!read_by_own.contains(graph_.root(partition.operands[i]))) {
        body.recomputed_from.push_back(i);
      }
    }
    return {.op = std::string(ops::kFused),
            .arguments = arguments_of(graph_, partition),
            .results = partition.results,
            .body = std::make_shared<Body>(std::move(body))};
  }

 private:
  const fusion::LoopProgram& lowered(const Partition& partition) {
    std::string key = keys_(partition);
    if (const auto known = programs_.find(key); known != programs_.end()) return known->second;
    fusion::LoopProgram program = lower_to_loops(decompose(graph_, partition, groups_.sizes()));
    return programs_.emplace(std::move(key), std::move(program)).first->second;
  }

  const Graph& graph_;
  fusion::NodeGroups groups_;
  fusion::PartitionKeys keys_{graph_};
  std::unordered_map<std::string, fusion::LoopProgram> programs_;
};

}  // namespace

void apply_fusion(Graph& graph, std::span<const Record> records,
                  std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  Fusion fusion(graph);
  std::vector<std::pair<Node, std::vector<NodeId>>> fused;
  for (const Record& record : records) {
    std::vector<NodeId> members = index.find(record, skipped);
    if (members.empty()) continue;
    std::ranges::sort(members);
    members.erase(std::unique(members.begin(), members.end()), members.end());
    try {
      if ((graph.nodes[members.back()].phase == Phase::kForward) !=
          (record.action == kFuseForward)) {
        throw Unfusable("its nodes are in the other pass");
      }
      std::vector<NodeId> own;
      Node node = fusion.fuse(members, own);
      fused.emplace_back(std::move(node), std::move(own));
    } catch (const Unfusable& error) {
      skipped.push_back({record, error.what()});
    }
  }

  GraphEditor editor(graph);
  for (auto& [node, own] : fused) {
    for (const NodeId n : own) editor.erase(n);
    editor.add_node(std::move(node), own.back());
  }
  editor.finish();
}

}  // namespace lowtide
