#pragma once

#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "core/fusion/formula.h"
#include "core/fusion/size_trace.h"
#include "core/ir/graph.h"

namespace lowtide::fusion {

// Throws Unfusable unless the condition holds.
void require(bool condition, std::string_view what);

// One node's arguments, by their position in its schema, for the rule that decomposes it.
// An argument of another kind than the one asked for throws Unfusable.
class OpCall {
 public:
  // `arrays` has the node's operands, and gets its results.
  OpCall(const Graph& graph, const Node& node, const Evaluator& sizes, Formula& formula,
         std::unordered_map<ValueId, Array>& arrays)
      : graph_(graph), node_(node), sizes_(sizes), formula_(formula), arrays_(arrays) {}

  // It is there, and not None.
  [[nodiscard]] bool has(int at) const;
  [[nodiscard]] bool is_tensor(int at) const;
  // A tensor or a number.
  [[nodiscard]] Array operator[](int at) const;
  [[nodiscard]] std::vector<Array> arrays(int at) const;
  [[nodiscard]] const Value& value(int at) const;
  [[nodiscard]] Type type(int at) const { return type_named(value(at).dtype); }
  [[nodiscard]] Sizes strides(int at) const { return sizes_.integers(value(at).strides); }
  [[nodiscard]] Real number(int at) const;
  [[nodiscard]] Size integer(int at) const;
  [[nodiscard]] Sizes integers(int at) const;
  [[nodiscard]] std::string text(int at) const;
  [[nodiscard]] Array constant(Real value) const;

  // Of the first value that the node defines.
  [[nodiscard]] Type result_type() const;
  [[nodiscard]] Sizes result_shape() const;
  // Whether the node defines that result.
  [[nodiscard]] bool wants(int result) const;
  // Each of these gives the array the value's shape and rounds it to the value's type.
  void define(int result, const Array& array) const;
  void define_only_value(const Array& array) const;
  void overwrite(int at, const Array& array) const;

 private:
  template <typename T>
  [[nodiscard]] const T& get(const Argument& argument) const;
  [[nodiscard]] const Argument& argument(int at) const;
  void assign(ValueId id, const Array& array) const;

  const Graph& graph_;
  const Node& node_;
  const Evaluator& sizes_;
  Formula& formula_;
  std::unordered_map<ValueId, Array>& arrays_;
};

// A dimension that may count from the end.
int dimension_in(std::int64_t dimension, std::size_t rank);

// The rules, by the op's name without "aten.". An elementwise rule serves each overload, and the
// in-place form too; the others name their overload. To fuse a new op, add it to one of these.
using ElementwiseRule = Array (*)(const OpCall&);
using CompositeRule = void (*)(const OpCall&);
const std::unordered_map<std::string_view, ElementwiseRule>& arithmetic_rules();
// Their results may be truth values.
const std::unordered_map<std::string_view, ElementwiseRule>& selection_rules();
const std::unordered_map<std::string_view, CompositeRule>& composite_rules();

}  // namespace lowtide::fusion
