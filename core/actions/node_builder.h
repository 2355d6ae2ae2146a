#pragma once

#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/ir/graph.h"
#include "core/ir/graph_editor.h"

namespace lowtide {

namespace arg {
inline Argument value(ValueId id) {
  return id == kNone ? Argument{} : Argument{ValueRef{id}};
}
inline Argument number(Expr number) {
  return {std::move(number)};
}
inline Argument flag(bool truth) {
  return {truth};
}
inline Argument word(std::string word) {
  return {std::move(word)};
}
Argument numbers(const std::vector<Expr>& numbers);
}  // namespace arg

// Adds ATen nodes after an anchor, with their results on the anchor's device.
class NodeBuilder {
 public:
  explicit NodeBuilder(Graph& graph) : graph_(graph), editor_(graph) {}

  void move_to(NodeId anchor);
  [[nodiscard]] const std::string& device() const { return device_; }
  // A copy, since adding a value moves the others.
  [[nodiscard]] Value type(ValueId value) const { return graph_.values[value]; }

  // A contiguous tensor that a later add() defines.
  ValueId declare(std::string dtype, std::vector<Expr> shape);
  // The same, with dimensions 1 and 2 exchanged in memory.
  ValueId declare_interleaved(std::string dtype, const std::vector<Expr>& shape);
  void add(std::string op, std::vector<Argument> arguments, std::vector<ValueId> results);
  void add(Node node) { editor_.add_node(std::move(node), anchor_); }

  // These give a contiguous result.
  ValueId compute(std::string op, std::vector<Argument> arguments, std::string dtype,
                  std::vector<Expr> shape);
  ValueId copy(ValueId source);
  ValueId masked_fill(ValueId source, ValueId mask, double fill);
  ValueId logical_not(ValueId source);
  // Appends zeros: one amount per dimension.
  ValueId pad(ValueId source, const std::vector<Expr>& amounts);

  // Views.
  ValueId transpose(ValueId source, int first, int second);
  ValueId unsqueeze(ValueId source, int dimension);
  ValueId expand(ValueId source, const std::vector<Expr>& shape);
  ValueId narrow(ValueId source, int dimension, const Expr& size);  // Keeps the front.
  ValueId reshape(ValueId contiguous, const std::vector<Expr>& shape);
  ValueId split_first(ValueId source, const Expr& outer, const Expr& inner);

  // Erases a node, and gives its results by this op.
  void replace(NodeId node, std::string op, std::vector<Argument> arguments);
  // Erases a node whose one result is contiguous, and makes that a view of `storage`, which is
  // contiguous too. Nothing may write to the result.
  void replace_by_view(NodeId node, ValueId storage);
  // The same, with a copy of `source`, which has the result's shape.
  void replace_by_copy(NodeId node, ValueId source);
  void finish();

 private:
  ValueId view(std::string op, std::vector<Argument> arguments, Value type);

  Graph& graph_;
  GraphEditor editor_;
  NodeId anchor_ = kNone;
  std::string device_, stem_;
  int count_ = 0;
  std::unordered_map<ValueId, ValueId> new_roots_;
};

// Its elements lie in order without gaps. Dimensions of one element may have any stride.
bool is_contiguous(const Value& value);

// The least multiple of `unit` that is not below `size`.
Expr rounded_up(const Expr& size, std::int64_t unit);

}  // namespace lowtide
