#include "core/fusion/decompose.h"

#include <algorithm>
#include <array>
#include <stdexcept>
#include <utility>

#include "core/fusion/op_call.h"
#include "core/ops/op_traits.h"

namespace lowtide::fusion {
namespace {

constexpr std::string_view kAten = "aten.";

std::string_view elementwise_name(const Node& node) {
  std::string_view name = without_overload(node.op).substr(kAten.size());
  if (!node.writes.empty() && name.ends_with('_')) name.remove_suffix(1);
  return name;
}

// Where a view's result number `result` begins, from the beginning of what it is a view of.
Size view_offset(const Node& node, const OpCall& call, std::size_t result) {
  static constexpr auto kUnmoved = std::to_array<std::string_view>(
      {"aten.view", "aten._unsafe_view", "aten._reshape_alias", "aten.t", "aten.transpose",
       "aten.permute", "aten.expand", "aten.squeeze", "aten.unsqueeze"});
  const std::string_view op = without_overload(node.op);
  if (std::ranges::count(kUnmoved, op) > 0 && node.op != "aten.view.dtype") return 0;

  const Sizes shape = call[0].shape();
  const bool splits = op == "aten.split" || op == "aten.split_with_sizes";
  require(splits || op == "aten.slice" || op == "aten.select" || op == "aten.unbind",
          "a view that it knows");
  const int d = dimension_in(call.integer(splits ? 2 : 1), shape.size());
  Size start = static_cast<std::int64_t>(result);
  if (op == "aten.split") {
    start *= call.integer(1);
  } else if (splits) {
    const Sizes lengths = call.integers(1);
    start = 0;
    for (std::size_t i = 0; i < result; ++i) start += lengths.at(i);
  } else if (op != "aten.unbind") {
    start = call.has(2) ? call.integer(2) : Size();
    start = smaller(larger(start < 0 ? start + shape[d] : start, 0), shape[d]);
  }
  return start * call.strides(0)[d];
}

class Decomposition {
 public:
  Decomposition(const Graph& graph, const Evaluator& sizes) : graph_(graph), sizes_(sizes) {}

  Formula run(const Partition& partition, std::span<const Sizes> strides) {
    require(!partition.results.empty(), "a result");
    check_values(partition);
    for (const ValueId id : partition.operands) {
      const auto number = static_cast<std::int64_t>(formula_.inputs.size());
      Layout& layout = formula_.inputs.emplace_back(layout_of(id));
      if (!strides.empty()) layout.strides = strides[number];
      arrays_[id] =
          Array(formula_, {.kind = Term::Kind::kInput, .shape = layout.shape, .number = number});
    }
    for (const NodeId n : partition.nodes) {
      if (graph_.is_view(n)) {
        add_view(graph_.nodes[n]);
      } else {
        add_node(graph_.nodes[n]);
      }
    }
    for (const ValueId id : partition.results) {
      formula_.outputs.push_back(dense_layout_of(id));
      formula_.results.push_back(arrays_.at(id).id());
    }
    return std::move(formula_);
  }

 private:
  void check_values(const Partition& partition) {
    const std::string& device = graph_.values[partition.results.front()].device;
    const auto check = [&](ValueId id) {
      const Value& value = graph_.values[id];
      require(value.kind == ValueKind::kTensor && value.device == device, "tensors on one device");
      if (type_named(value.dtype) == Type::kDouble) formula_.arithmetic = Type::kDouble;
    };
    std::ranges::for_each(partition.operands, check);
    for (const NodeId n : partition.nodes) {
      std::ranges::for_each(defined_values(graph_.nodes[n]), check);
    }
  }

  [[nodiscard]] Layout layout_of(ValueId id) const {
    const Value& value = graph_.values[id];
    return {type_named(value.dtype), sizes_.integers(value.shape), sizes_.integers(value.strides)};
  }

  [[nodiscard]] Layout dense_layout_of(ValueId id) const {
    Layout layout = layout_of(id);
    Size inner = element_count(layout.shape);
    for (const int d : memory_order(layout.shape, layout.strides)) {
      inner /= layout.shape[d];
      require(layout.strides[d] == inner, "dense results");
    }
    return layout;
  }

  void add_view(const Node& node) {
    const OpCall call(graph_, node, sizes_, formula_, arrays_);
    const ValueId parent = operands(node).front();
    const ValueId root = graph_.root(parent);
    for (std::size_t i = 0; i < node.results.size(); ++i) {
      const ValueId id = node.results[i];
      require(id != kNone, "every result of a view");
      Layout layout = layout_of(id);
      offsets_[id] = offsets_[parent] + view_offset(node, call, i);
      arrays_[id] = Array(formula_, {.kind = Term::Kind::kView,
                                     .shape = std::move(layout.shape),
                                     .arguments = {arrays_.at(root).id()},
                                     .number = offsets_[id],
                                     .strides = std::move(layout.strides),
                                     .base_strides = dense_layout_of(root).strides});
    }
  }

  void add_node(const Node& node) {
    require(has_rule(node), "ops that it knows");
    const OpCall call(graph_, node, sizes_, formula_, arrays_);
    const std::string_view name = elementwise_name(node);
    const Type type = call.result_type();
    if (const auto rule = selection_rules().find(name); rule != selection_rules().end()) {
      require(is_floating(type) || type == Type::kBool, "real or true results");
      call.define_only_value(rule->second(call));
    } else {
      require(is_floating(type), "real results");
      if (const auto other = arithmetic_rules().find(name); other != arithmetic_rules().end()) {
        call.define_only_value(other->second(call));
      } else {
        composite_rules().at(std::string_view(node.op).substr(kAten.size()))(call);
      }
    }
    for (const ValueId id : defined_values(node)) require(arrays_.contains(id), "every result");
  }

  const Graph& graph_;
  const Evaluator& sizes_;
  Formula formula_;
  std::unordered_map<ValueId, Array> arrays_;
  std::unordered_map<ValueId, Size> offsets_;  // Of views, in their root.
};

}  // namespace

bool has_rule(const Node& node) {
  if (!node.op.starts_with(kAten) || node.random || node.effect || defined_values(node).empty()) {
    return false;
  }
  // An `out` overload writes to another argument than the first, and does not end in "_".
  const bool in_place = without_overload(node.op).ends_with('_');
  const std::string_view name = elementwise_name(node);
  if (arithmetic_rules().contains(name) || selection_rules().contains(name)) {
    return in_place != node.writes.empty();
  }
  return composite_rules().contains(std::string_view(node.op).substr(kAten.size()));
}

Formula decompose(const Graph& graph, const Partition& partition, const Evaluator& sizes,
                  std::span<const Sizes> strides) {
  try {
    return Decomposition(graph, sizes).run(partition, strides);
  } catch (const GraphError& error) {  // A size has no value at these bindings.
    throw Unfusable(error.what());
  } catch (const std::out_of_range&) {
    throw Unfusable("an op's arguments do not fit together");
  }
}

}  // namespace lowtide::fusion
