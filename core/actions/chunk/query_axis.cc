#include "core/actions/chunk/query_axis.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"

namespace lowtide {
namespace {

using Shape = std::vector<Expr>;
using Uses = std::vector<AxisUse>;

constexpr RowAxis kQueryAxis = 2;  // Of a fused kernel's tensors.

int rank(const Shape& shape) {
  return static_cast<int>(shape.size());
}

RowAxis broadcast_axis(const Shape& operand, const Shape& result, RowAxis axis) {
  const int own = axis - rank(result) + rank(operand);
  return own < 0 || operand[own] == 1 ? kShared : own;
}

// kShared if the dimension is merged or split.
RowAxis regrouped_axis(const Shape& from, RowAxis axis, const Shape& to) {
  const Expr before = product(std::span(from).first(axis));
  for (int d = 0; d < rank(to); ++d) {
    if (to[d] == from[axis] && product(std::span(to).first(d)) == before) return d;
  }
  return kShared;
}

bool has_tensor_at(const Node& node, int position) {
  return position != kNone && std::holds_alternative<ValueRef>(node.arguments[position].data);
}

class Rules {
 public:
  Rules(const Graph& graph, const Node& node)
      : graph_(graph), node_(node), read_(operands(node)), made_(defined_values(node)) {}

  [[nodiscard]] Uses all() const {
    if (node_.effect || hands_over(node_) || made_.empty()) return {};
    if (const FusedAttention* kernel = masked_attention(node_)) return attention(*kernel);
    if (node_.random) return {};
    if (node_.op == "aten.bmm.default" || node_.op == "aten.baddbmm.default") return products();
    if (const int position = dims_argument(node_); position != kNone) {
      return beside(named_dims(node_.arguments[position], widest().size()));
    }
    if (node_.op == "aten.constant_pad_nd.default") return padding();
    if (read_.size() == 1 && node_.op == "aten.sum.default") return beside(every_dim());
    if (read_.size() == 1 && is_reshape(node_)) return regrouping();
    if (read_.size() == 1 && is_permutation()) return permutation();
    return is_elementwise(node_) || size_argument(node_) != kNone ? elementwise() : Uses();
  }

 private:
  [[nodiscard]] const Shape& shape(ValueId value) const { return graph_.values[value].shape; }

  [[nodiscard]] const Shape& widest() const {
    const bool is_operand = !read_.empty() && shape(read_[0]).size() >= shape(made_[0]).size();
    return shape(is_operand ? read_[0] : made_[0]);
  }

  [[nodiscard]] std::vector<int> every_dim() const {
    std::vector<int> dims(widest().size());
    std::iota(dims.begin(), dims.end(), 0);
    return dims;
  }

  // A write gives the whole storage, of which its target must be a regrouping.
  [[nodiscard]] RowAxis stored_axis(RowAxis axis) const {
    if (node_.writes.empty()) return axis;
    const Shape& target = shape(node_.writes[0].target);
    return product(target) == product(shape(made_[0]))
               ? regrouped_axis(target, axis, shape(made_[0]))
               : kShared;
  }

  [[nodiscard]] Uses elementwise() const {
    Uses uses;
    const Shape& result = shape(node_.writes.empty() ? made_[0] : node_.writes[0].target);
    for (int d = 0; d < rank(result) && made_.size() == 1; ++d) {
      if (result[d] == 1 || stored_axis(d) == kShared) continue;
      AxisUse& use = uses.emplace_back(AxisUse{.results = {stored_axis(d)}});
      for (const ValueId value : read_) {
        const RowAxis axis = broadcast_axis(shape(value), result, d);
        use.operands.push_back(axis >= 0 && shape(value)[axis] == result[d] ? axis : kShared);
      }
    }
    return uses;
  }

  // The op works along `dims`, which some of its tensors may lack.
  [[nodiscard]] Uses beside(const std::vector<int>& dims) const {
    Uses uses;
    const Shape& whole = widest();
    if (std::ranges::count(dims, kNone) > 0) return uses;
    for (int d = 0; d < rank(whole); ++d) {
      if (std::ranges::count(dims, d) > 0) {
        if (node_.op.starts_with("aten.sum.")) uses.push_back({{d}, {kSummed}});
        continue;
      }
      const auto before =
          static_cast<int>(std::ranges::count_if(dims, [&](int k) { return k < d; }));
      bool is_kept = whole[d] != 1;
      const auto axis_in = [&](ValueId value) {
        const Shape& own = shape(value);
        const RowAxis axis = own.size() == whole.size() ? d : d - before;
        is_kept = is_kept && axis < rank(own) && own[axis] == whole[d];
        return axis;
      };
      AxisUse use;
      std::ranges::transform(read_, std::back_inserter(use.operands), axis_in);
      std::ranges::transform(made_, std::back_inserter(use.results), axis_in);
      if (is_kept) uses.push_back(std::move(use));
    }
    return uses;
  }

  [[nodiscard]] Uses padding() const {
    const auto* amounts = std::get_if<Argument::List>(&node_.arguments.at(1).data);
    if (amounts == nullptr) return {};
    std::vector<int> dims = every_dim();
    std::erase_if(dims, [&](int d) { return d < rank(widest()) - (std::ssize(*amounts) / 2); });
    return beside(dims);
  }

  [[nodiscard]] Uses products() const {
    const Shape& result = shape(made_[0]);
    if (read_.size() < 2 || result.size() != 3) return {};
    Uses uses{{{1, kShared}, {1}}, {{kShared, 2}, {2}}};
    if (read_.size() == 2) uses.push_back({{2, 1}, {kSummed}});
    for (AxisUse& use : uses) {
      if (read_.size() == 2) break;
      use.operands.insert(use.operands.begin(),
                          broadcast_axis(shape(read_[0]), result, use.results[0]));
    }
    return uses;
  }

  [[nodiscard]] Uses regrouping() const {
    Uses uses;
    for (int d = 0; d < rank(shape(read_[0])); ++d) {
      const RowAxis axis = regrouped_axis(shape(read_[0]), d, shape(made_[0]));
      if (axis != kShared) uses.push_back({{d}, {axis}});
    }
    return uses;
  }

  [[nodiscard]] bool is_permutation() const {
    return (node_.op == "aten.transpose.int" && node_.arguments.size() == 3) ||
           (node_.op == "aten.permute.default" && node_.arguments.size() == 2);
  }

  [[nodiscard]] Uses permutation() const {
    std::vector<int> order = every_dim();
    const std::vector<int> named = named_dims(
        {Argument::List(node_.arguments.begin() + 1, node_.arguments.end())}, order.size());
    if (std::ranges::any_of(named, [&](int d) { return d < 0 || d >= std::ssize(order); }))
      return {};
    if (node_.arguments.size() == 3 && named.size() == 2) {
      std::swap(order[named[0]], order[named[1]]);
    } else {
      order = named;
    }
    Uses uses;
    for (int d = 0; d < std::ssize(order); ++d) uses.push_back({{order[d]}, {d}});
    return uses;
  }

  [[nodiscard]] Uses attention(const FusedAttention& kernel) const {
    AxisUse use;
    for (int at = 0; std::cmp_less(at, node_.arguments.size()); ++at) {
      const auto* operand = std::get_if<ValueRef>(&node_.arguments[at].data);
      if (operand == nullptr) continue;
      const Shape& own = shape(operand->id);
      use.operands.push_back(std::ranges::count(kernel.per_query, at) > 0 ? kQueryAxis : kShared);
      if (at != kernel.mask) continue;
      if (own.size() < 2 || own.end()[-2] == 1) return {};
      use.operands.back() = rank(own) - 2;
    }
    const bool is_backward = node_.phase == Phase::kBackward;
    if (is_backward && made_.size() > 3) return {};  // The mask has a gradient.
    for (std::size_t i = 0; i < node_.results.size(); ++i) {
      if (node_.results[i] == kNone) continue;
      const bool is_per_query = i < (is_backward ? 1U : 2U);
      use.results.push_back(is_per_query ? kQueryAxis : is_backward ? kSummed : kShared);
    }
    return {use};
  }

  const Graph& graph_;
  const Node& node_;
  std::vector<ValueId> read_, made_;
};

}  // namespace

std::vector<AxisUse> axis_uses(const Graph& graph, const Node& node) {
  Uses uses = Rules(graph, node).all();
  // A graph from a file may give an op other operands than its schema does.
  std::erase_if(uses, [&](const AxisUse& use) {
    const auto fits = [&](const std::vector<RowAxis>& axes, const std::vector<ValueId>& values) {
      return std::ranges::equal(axes, values, [&](RowAxis axis, ValueId value) {
        return axis < rank(graph.values[value].shape);
      });
    };
    return !fits(use.operands, operands(node)) || !fits(use.results, defined_values(node));
  });
  return uses;
}

const FusedAttention* plain_attention(const Node& node) {
  static const std::vector<FusedAttention> kernels{
      {"aten._scaled_dot_product_flash_attention_for_cpu.default", 1, 5, 3, 4, {0}},
      {"aten._scaled_dot_product_flash_attention_for_cpu_backward.default",
       2,
       8,
       6,
       7,
       {0, 1, 4, 5}},
      {"aten._scaled_dot_product_flash_attention_backward.default", 2, kNone, 10, 11, {0, 1, 4, 5}},
      {"aten._scaled_dot_product_efficient_attention.default", 1, 3, 5, 6, {0}, kNone, 32},
      {"aten._scaled_dot_product_efficient_attention_backward.default", 2, 4, 9, 11, {0, 1, 5, 6}},
      {"aten._scaled_dot_product_cudnn_attention.default", 1, 3, 5, 6, {0}},
      {"aten._scaled_dot_product_cudnn_attention_backward.default", 2, 8, 13, 14, {0, 1, 4, 5}, 11},
  };
  const auto kernel = std::ranges::find(kernels, node.op, &FusedAttention::op);
  // A kernel that a rewrite has brought in comes with other readers of its mask.
  if (kernel == kernels.end() || !node.formula.empty() ||
      std::ssize(node.arguments) <= std::max(kernel->mask, kernel->is_causal)) {
    return nullptr;
  }
  const auto* dropout = std::get_if<Expr>(&node.arguments[kernel->dropout].data);
  const bool is_plain = dropout != nullptr && (*dropout == 0 || *dropout == Expr::real(0));
  return is_plain && has_tensor_at(node, 0) && has_tensor_at(node, kernel->key) ? &*kernel
                                                                                : nullptr;
}

const FusedAttention* masked_attention(const Node& node) {
  const FusedAttention* kernel = plain_attention(node);
  if (kernel == nullptr || !has_tensor_at(node, kernel->mask)) return nullptr;
  const auto* is_causal = std::get_if<bool>(&node.arguments[kernel->is_causal].data);
  return is_causal != nullptr && !*is_causal ? kernel : nullptr;
}

}  // namespace lowtide
