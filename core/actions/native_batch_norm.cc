#include "core/actions/native_batch_norm.h"

#include <algorithm>
#include <set>
#include <utility>

#include "core/actions/node_builder.h"
#include "core/ir/dataflow.h"

namespace lowtide {
namespace {

constexpr std::size_t kTraining = 5, kReserve = 3;

bool is_cudnn_backward(const Node& node) {
  return node.op == "aten.cudnn_batch_norm_backward.default" && node.arguments.size() == 9 &&
         node.results.size() == 3;
}

// cuDNN's takes the input, the gradient, five tensors that both take, epsilon and its buffer.
Node native_backward(Node node) {
  Argument epsilon = std::move(node.arguments[7]);
  Argument::List wanted;
  for (const ValueId result : node.results) wanted.push_back(arg::flag(result != kNone));
  node.op = "aten.native_batch_norm_backward.default";
  std::swap(node.arguments[0], node.arguments[1]);
  node.arguments[7] = arg::flag(true);
  node.arguments[8] = std::move(epsilon);
  node.arguments.push_back({std::move(wanted)});
  return node;
}

}  // namespace

bool is_cudnn_batch_norm(const Node& node) {
  if (node.op != "aten.cudnn_batch_norm.default" || node.arguments.size() != 8 ||
      node.results.size() != kReserve + 1) {
    return false;
  }
  const auto* is_training = std::get_if<bool>(&node.arguments[kTraining].data);
  return is_training != nullptr && *is_training;
}

void native_batch_norm(Graph& graph, std::span<const Record> records,
                       std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  const Dataflow flow(graph);
  std::set<NodeId> forward;
  std::set<NodeId> backward;
  for (const Record& record : records) {
    const std::vector<NodeId> nodes = index.find(record, skipped);
    if (nodes.size() != record.nodes.size()) continue;
    if (nodes.size() != 1 || !is_cudnn_batch_norm(graph.nodes[nodes[0]])) {
      skipped.push_back({record, "it does not name one of cuDNN's batch norms in training"});
      continue;
    }
    if (const ValueId reserve = graph.nodes[nodes[0]].results[kReserve]; reserve != kNone) {
      const std::vector<NodeId>& readers = flow.readers[reserve];
      const auto is_its_backward = [&](NodeId n) { return is_cudnn_backward(graph.nodes[n]); };
      if (flow.returned[reserve] || !std::ranges::all_of(readers, is_its_backward)) {
        skipped.push_back({record, "something else reads cuDNN's buffer"});
        continue;
      }
      backward.insert(readers.begin(), readers.end());
    }
    forward.insert(nodes[0]);
  }

  GraphEditor editor(graph);
  for (const NodeId n : forward) {
    Node node = graph.nodes[n];
    node.op = "aten.native_batch_norm.default";
    node.results.pop_back();
    editor.erase(n);
    editor.add_node(std::move(node), n);
  }
  for (const NodeId n : backward) {
    editor.erase(n);
    editor.add_node(native_backward(graph.nodes[n]), n);
  }
  editor.finish();
}

}  // namespace lowtide
