#include "core/actions/pack/attention_mask.h"

#include <algorithm>
#include <set>

#include "core/actions/chunk/chunk_ops.h"
#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"

namespace lowtide::packing {
namespace {

const Node* maker_of(const Graph& graph, ValueId value) {
  return graph.is_input(value) ? nullptr : &graph.nodes[graph.values[value].producer];
}

bool is_unscaled_sum(const Graph& graph, const Node& node) {
  return node.op == "aten.add.Tensor" && node.arguments.size() == 3 && operands(node).size() == 2 &&
         constant_of(graph, node.arguments[2]) == 1.0;
}

std::optional<Mask> filling(const Graph& graph, ValueId condition, Mask::Kind kind,
                            const Argument& level, const std::vector<bool>& known) {
  const std::optional<double> fill = constant_of(graph, level);
  if (!known[condition] || graph.values[condition].dtype != "bool" || !fill ||
      !(*fill <= kHidingLevel)) {
    return {};
  }
  return Mask{condition, kind, *fill};
}

// CUDA's kernels take a bias whose rows are aligned: padded, cut back and expanded.
ValueId before_alignment(const Graph& graph, ValueId bias) {
  const Node* node = maker_of(graph, bias);
  if (node == nullptr || operands(*node).size() != 1) return bias;
  const ValueId source = operands(*node).front();
  const Value& type = graph.values[source];
  if (node->op == "aten.expand.default" && type.shape.size() == graph.values[bias].shape.size())
    return before_alignment(graph, source);
  const Node* pad = maker_of(graph, source);
  if (node->op != "aten.slice.Tensor" || node->arguments.size() != 5 || pad == nullptr ||
      pad->op != "aten.constant_pad_nd.default" || constant_of(graph, node->arguments[2]) != 0.0 ||
      constant_of(graph, node->arguments[4]) != 1.0) {
    return bias;
  }
  const auto* amounts = std::get_if<Argument::List>(&pad->arguments[1].data);
  const ValueId original = operands(*pad).front();
  const bool is_undone = amounts != nullptr && amounts->size() == 2 &&
                         constant_of(graph, amounts->front()) == 0.0 &&
                         graph.values[original].shape == graph.values[bias].shape;
  return is_undone ? before_alignment(graph, original) : bias;
}

bool is_fill(const Node& node) {
  return node.op.starts_with("aten.masked_fill") || node.op.starts_with("aten.where");
}

// It follows a bias back through views and elementwise ops, to weights or to products.
bool is_plain_bias(const Graph& graph, ValueId bias, const std::vector<bool>& known) {
  std::set<ValueId> seen{bias};
  for (std::vector<ValueId> open{bias}; !open.empty();) {
    const ValueId value = open.back();
    open.pop_back();
    if (product(graph.values[value].shape) == 1) continue;
    if (known[value]) return false;
    const Node* node = maker_of(graph, value);
    if (node == nullptr) continue;
    if (is_fill(*node)) return false;
    const bool is_copy = node->op == "aten.clone.default" || node->op == "aten._to_copy.default";
    if (!is_elementwise(*node) && !is_copy && graph.root(value) == value) continue;
    for (const ValueId read : operands(*node)) {
      if (seen.insert(read).second) open.push_back(read);
    }
  }
  return true;
}

}  // namespace

bool may_hide_keys(const Graph& graph, const Node& node, ValueId except,
                   const std::vector<bool>& known) {
  return is_fill(node) || std::ranges::any_of(operands(node), [&](ValueId term) {
           return term != except && !is_plain_bias(graph, term, known);
         });
}

std::optional<KernelArguments> masked_kernel(const Node& node) {
  const std::string_view op = without_overload(node.op);
  std::optional<KernelArguments> found;
  if (op == "aten._scaled_dot_product_flash_attention_for_cpu") found = {5, 3, 4};
  if (op == "aten._scaled_dot_product_efficient_attention" ||
      op == "aten._scaled_dot_product_cudnn_attention") {
    found = {3, 5, 6};
  }
  const bool is_whole = found && node.arguments.size() > std::max(found->mask, found->causal);
  return is_whole && operands(node).size() >= 3 ? found : std::nullopt;
}

std::optional<double> constant_of(const Graph& graph, const Argument& argument) {
  if (const auto* expr = std::get_if<Expr>(&argument.data)) {
    std::set<std::string> names;
    expr->collect_symbols(names);
    return names.empty() ? std::optional(as_double(expr->evaluate({}))) : std::nullopt;
  }
  const auto* tensor = std::get_if<ValueRef>(&argument.data);
  const Node* node = tensor == nullptr ? nullptr : maker_of(graph, tensor->id);
  if (node == nullptr || node->op != "aten.scalar_tensor.default" || node->arguments.empty())
    return {};
  return constant_of(graph, node->arguments.front());
}

std::vector<bool> known_ahead(const Graph& graph) {
  std::vector<bool> known(graph.values.size());
  for (const Input& input : graph.inputs) known[input.value] = input.kind != InputKind::kParameter;
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kGradient) known[graph.inputs[index_argument(node)].value] = false;
  }
  std::set<std::string> from_data;
  for (const Symbol& symbol : graph.symbols) {
    if (symbol.data_dependent) from_data.insert(symbol.name);
  }
  for (const Node& node : graph.nodes) {
    if (node.phase != Phase::kForward) break;
    const bool is_known =
        node.op.starts_with("aten.") && !node.random && !node.effect &&
        std::ranges::all_of(operands(node), [&](ValueId v) { return known[v]; }) &&
        (from_data.empty() ||
         std::ranges::none_of(used_symbols(graph, node),
                              [&](const std::string& name) { return from_data.contains(name); }));
    for (const ValueId value : defined_values(node))
      known[value] = is_known && graph.values[value].kind == ValueKind::kTensor;
  }
  return known;
}

std::optional<Mask> added_mask(const Graph& graph, ValueId bias, const std::vector<bool>& known) {
  bias = before_alignment(graph, bias);
  const std::size_t rank = graph.values[bias].shape.size();
  const Node* node = maker_of(graph, bias);
  if (node != nullptr && node->op == "aten.where.self" && operands(*node).size() == 3 &&
      constant_of(graph, node->arguments[1]) == 0.0) {
    const ValueId visible = operands(*node).front();
    const auto mask =
        filling(graph, visible, Mask::Kind::kTrueIsVisible, node->arguments[2], known);
    if (mask && graph.values[visible].shape.size() == rank) return mask;
  }
  if (known[bias]) return Mask{bias};
  if (node == nullptr) return {};
  if (node->op == "aten.clone.default") return added_mask(graph, operands(*node).front(), known);
  if (node->op == "aten.where.self" && operands(*node).size() == 3) {
    const ValueId visible = operands(*node).front();
    if (graph.values[visible].shape.size() != rank ||
        !is_plain_bias(graph, operands(*node)[1], known))
      return {};
    return filling(graph, visible, Mask::Kind::kTrueIsVisible, node->arguments[2], known);
  }
  if (!is_unscaled_sum(graph, *node)) return {};
  for (const ValueId term : operands(*node)) {
    if (known[term] && graph.values[term].shape.size() == rank &&
        !may_hide_keys(graph, *node, term, known))
      return added_mask(graph, term, known);
  }
  return {};
}

std::optional<Mask> applied_mask(const Graph& graph, const Node& node, ValueId scores,
                                 const std::vector<bool>& known) {
  const std::vector<ValueId> read = operands(node);
  if (is_unscaled_sum(graph, node))
    return added_mask(graph, read[read[0] == scores ? 1 : 0], known);
  if (node.op == "aten.masked_fill.Scalar" && read.size() == 2 && read[0] == scores)
    return filling(graph, read[1], Mask::Kind::kTrueIsHidden, node.arguments.back(), known);
  if (node.op == "aten.where.self" && read.size() == 3 && read[1] == scores)
    return filling(graph, read[0], Mask::Kind::kTrueIsVisible, node.arguments.back(), known);
  return {};
}

}  // namespace lowtide::packing
