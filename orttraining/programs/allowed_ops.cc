#include "orttraining/programs/allowed_ops.h"

#include <ATen/core/dispatch/Dispatcher.h>

#include <algorithm>
#include <array>
#include <utility>

#include "core/error.h"
#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

constexpr std::string_view kAten = "aten.";

// A string can be a file's name. For these ops it is a mode or a message. Names are prefixes.
bool may_take_text(std::string_view name) {
  static constexpr auto kNames = std::to_array<std::string_view>(
      {"_assert_", "_convolution_mode", "_functional_assert_", "_linalg_", "_segment_reduce", "div",
       "gelu", "index_reduce", "linalg_", "scatter", "searchsorted", "segment_reduce"});
  return std::ranges::any_of(kNames, [&](auto known) { return name.starts_with(known); });
}

// They give nothing and write nothing, so all that they do is to fail or not.
bool is_check(std::string_view name) {
  return name.starts_with("_assert_") || name.starts_with("sym_constrain_range") ||
         name == "_linalg_check_errors";
}

bool is_plain(const c10::Type& type, bool with_text) {
  using enum c10::TypeKind;
  static constexpr auto kPlain = std::to_array(
      {TensorType, NumberType, IntType, SymIntType, FloatType, SymFloatType, BoolType, SymBoolType,
       ScalarTypeType, LayoutType, MemoryFormatType, DeviceObjType, GeneratorType});
  if (type.kind() == OptionalType || type.kind() == ListType) {
    return is_plain(*type.containedType(0), with_text);
  }
  return type.kind() == StringType ? with_text : std::ranges::count(kPlain, type.kind()) > 0;
}

void check_op(std::string_view op) {
  if (op.starts_with("lowtide.")) return;
  if (!op.starts_with(kAten)) throw GraphError("a saved graph may hold only ATen's ops");
  const std::string_view name = without_overload(op).substr(kAten.size());
  const std::string_view overload = op.substr(std::min(without_overload(op).size() + 1, op.size()));
  const auto found = c10::Dispatcher::singleton().findSchema(
      {concat("aten::", name), overload == "default" ? "" : std::string(overload)});
  if (!found) throw GraphError("this PyTorch has no such op");
  const c10::FunctionSchema& schema = found->schema();
  const bool takes_only_data = std::ranges::all_of(schema.arguments(), [&](const auto& argument) {
    return is_plain(*argument.real_type(), may_take_text(name));
  });
  const bool only_computes = !schema.returns().empty() || schema.is_mutable() || is_check(name);
  if (!takes_only_data || !only_computes) {
    throw GraphError("a saved graph may not hold this op, since it may do more than compute");
  }
}

}  // namespace

void check_ops_are_allowed(const Graph& graph) {
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const Node& node = graph.nodes[n];
    if (node.op.starts_with(ops::kPython)) {
      throw GraphError(concat("the graph holds the PythonOp ", node.origin,
                              ", which needs Python: ", graph.describe(n)));
    }
    try {
      check_op(node.op);
    } catch (const GraphError& error) {
      throw GraphError(concat("cannot run ", graph.describe(n), ": ", error.what()));
    }
    if (node.body) check_ops_are_allowed(node.body->graph);
  }
}

}  // namespace lowtide
