#include "core/actions/attention/causal_flag.h"

#include <algorithm>
#include <array>

#include "core/actions/attention/attention_formula.h"
#include "core/ir/simplify.h"
#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

// Positions among a kernel's arguments. The key follows the query.
struct Signature {
  std::string_view op;
  std::size_t query, mask, dropout, causal;
};

constexpr std::array kSignatures{
    Signature{"aten._scaled_dot_product_flash_attention_for_cpu", 0, 5, 3, 4},
    Signature{"aten._scaled_dot_product_flash_attention_for_cpu_backward", 1, 8, 6, 7},
    Signature{"aten._scaled_dot_product_efficient_attention", 0, 3, 5, 6},
    Signature{"aten._scaled_dot_product_efficient_attention_backward", 1, 4, 9, 11},
    Signature{"aten._scaled_dot_product_cudnn_attention", 0, 3, 5, 6},
    Signature{"aten._scaled_dot_product_cudnn_attention_backward", 1, 8, 13, 14},
};

const Signature* signature_of(const Node& node) {
  const auto* found = std::ranges::find(kSignatures, without_overload(node.op), &Signature::op);
  const bool fits =
      found != kSignatures.end() && node.arguments.size() > std::max(found->mask, found->causal);
  return fits ? found : nullptr;
}

}  // namespace

ValueId replaceable_mask(const Graph& graph, NodeId n) {
  const Node& node = graph.nodes[n];
  const Signature* signature = signature_of(node);
  if (signature == nullptr) return kNone;
  const auto tensor = [&](std::size_t at) {
    return std::get_if<ValueRef>(&node.arguments[at].data);
  };
  const ValueRef* query = tensor(signature->query);
  const ValueRef* key = tensor(signature->query + 1);
  const ValueRef* mask = tensor(signature->mask);
  const auto* dropout = std::get_if<Expr>(&node.arguments[signature->dropout].data);
  if (query == nullptr || key == nullptr || mask == nullptr || dropout == nullptr) return kNone;
  const std::vector<Expr>& queries = graph.values[query->id].shape;
  const std::vector<Expr>& keys = graph.values[key->id].shape;
  const bool is_square = queries.size() == 4 && keys.size() == 4 && queries[2] == keys[2];
  return is_square && (*dropout == 0 || *dropout == Expr::real(0)) ? mask->id : kNone;
}

void causal_flag(Graph& graph, std::span<const Record> records,
                 std::vector<SkippedRecord>& skipped) {
  const NodeIndex index(graph);
  for (const Record& record : records) {
    const std::vector<NodeId> nodes = index.find(record, skipped);
    if (std::ranges::any_of(nodes, [&](NodeId n) { return replaceable_mask(graph, n) == kNone; })) {
      skipped.push_back({record, "its nodes are not attention kernels with a square mask"});
      continue;
    }
    for (const NodeId n : nodes) {
      Node& node = graph.nodes[n];
      const Signature& signature = *signature_of(node);
      node.arguments[signature.mask] = {};
      node.arguments[signature.causal] = {true};
      node.formula = AttentionFormula{AttentionFormula::Hiding::kAddInKernel}.text();
    }
  }
  remove_dead_nodes(graph);
}

}  // namespace lowtide
