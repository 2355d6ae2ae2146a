#include "core/fusion/op_call.h"

#include <algorithm>
#include <utility>

namespace lowtide::fusion {

void require(bool condition, std::string_view what) {
  if (!condition) throw Unfusable(concat("a kernel needs ", what));
}

int dimension_in(std::int64_t dimension, std::size_t rank) {
  const auto count = static_cast<std::int64_t>(rank);
  require(dimension >= -count && dimension < count, "a dimension that exists");
  return static_cast<int>(dimension < 0 ? dimension + count : dimension);
}

template <typename T>
const T& OpCall::get(const Argument& argument) const {
  const T* found = std::get_if<T>(&argument.data);
  if (found == nullptr) throw Unfusable(concat(node_.op, " has an argument of an unusual kind"));
  return *found;
}

const Argument& OpCall::argument(int at) const {
  require(std::cmp_less(at, node_.arguments.size()), "all of an op's arguments");
  return node_.arguments[at];
}

bool OpCall::has(int at) const {
  return std::cmp_less(at, node_.arguments.size()) &&
         !std::holds_alternative<std::monostate>(node_.arguments[at].data);
}

bool OpCall::is_tensor(int at) const {
  return std::holds_alternative<ValueRef>(argument(at).data);
}

Array OpCall::operator[](int at) const {
  return is_tensor(at) ? arrays_.at(get<ValueRef>(argument(at)).id) : constant(number(at));
}

std::vector<Array> OpCall::arrays(int at) const {
  std::vector<Array> found;
  for (const Argument& item : get<Argument::List>(argument(at))) {
    found.push_back(arrays_.at(get<ValueRef>(item).id));
  }
  require(!found.empty(), "a tensor in each list");
  return found;
}

const Value& OpCall::value(int at) const {
  return graph_.values[get<ValueRef>(argument(at)).id];
}

Real OpCall::number(int at) const {
  if (const auto* truth = std::get_if<bool>(&argument(at).data)) return *truth ? 1.0 : 0.0;
  return sizes_.real(get<Expr>(argument(at)));
}

Size OpCall::integer(int at) const {
  return sizes_.integer(get<Expr>(argument(at)));
}

Sizes OpCall::integers(int at) const {
  Sizes found;
  for (const Argument& item : get<Argument::List>(argument(at))) {
    found.push_back(sizes_.integer(get<Expr>(item)));
  }
  return found;
}

std::string OpCall::text(int at) const {
  return get<std::string>(argument(at));
}

Array OpCall::constant(Real value) const {
  return {formula_, {.kind = Term::Kind::kConstant, .value = value}};
}

Type OpCall::result_type() const {
  return type_named(graph_.values[defined_values(node_).front()].dtype);
}

Sizes OpCall::result_shape() const {
  return sizes_.integers(graph_.values[defined_values(node_).front()].shape);
}

bool OpCall::wants(int result) const {
  return std::cmp_less(result, node_.results.size()) && node_.results[result] != kNone;
}

void OpCall::assign(ValueId id, const Array& array) const {
  const Value& value = graph_.values[id];
  const Sizes shape = sizes_.integers(value.shape);
  const Array rounded = array.rounded(type_named(value.dtype));
  const bool is_whole = element_count(shape) == element_count(array.shape());
  arrays_[id] = is_whole ? rounded.reshaped(shape) : rounded.expanded(shape);
}

void OpCall::define(int result, const Array& array) const {
  if (wants(result)) assign(node_.results[result], array);
}

void OpCall::define_only_value(const Array& array) const {
  if (node_.writes.empty()) {
    define(0, array);
  } else {
    overwrite(0, array);
  }
}

void OpCall::overwrite(int at, const Array& array) const {
  const ValueId target = get<ValueRef>(argument(at)).id;
  const auto write = std::ranges::find(node_.writes, target, &Write::target);
  require(write != node_.writes.end(), "a write for each changed argument");
  const Value& before = graph_.values[target];
  const Value& after = graph_.values[write->result];
  require(before.shape == after.shape && before.strides == after.strides,
          "each write to cover its storage");
  assign(write->result, array);
}

}  // namespace lowtide::fusion
