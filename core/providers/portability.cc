#include "core/providers/portability.h"

#include <algorithm>
#include <string_view>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

bool is_float(std::string_view dtype) {
  return dtype == "float32" || dtype == "bfloat16" || dtype == "float16" || dtype == "float64";
}

bool fits(const OpInfo& op, const std::vector<std::string_view>& dtypes) {
  std::string_view common;
  for (const std::string_view dtype : dtypes) {
    if (dtype == "bool" || dtype == "uint8" || dtype.starts_with("int")) continue;
    if (!is_float(dtype)) return false;
    if (!op.has(kPortable) && !common.empty() && dtype != common) return false;
    common = dtype;
  }
  if (op.has(kPortableInFullFloat)) return common == "float32" || common == "float64";
  return op.has(kPortable) || !common.empty();
}

}  // namespace

Portability::Portability(const Graph& graph)
    : graph_(graph), addressed_(graph.values.size()), exposed_(graph.values.size()) {
  for (const Node& node : graph.nodes) {
    if (!addresses_storage(node.op)) continue;
    for (const ValueId value : operands(node)) addressed_[graph.root(value)] = true;
  }
  for (const Output& output : graph.outputs) {
    exposed_[graph.root(output.value)] = true;
    if (output.updates != kNone) exposed_[graph.inputs[output.updates].value] = true;
  }
}

bool Portability::can_move(NodeId n) const {
  const Node& node = graph_.nodes[n];
  if (node.random || node.effect) return false;
  const OpInfo op = op_info(node.op);
  if (!op.has(kPortable | kPortableInOneFloat | kPortableInFullFloat) || graph_.is_view(n)) {
    return false;
  }

  const std::string device = device_of(graph_, n);
  std::vector<ValueId> values = operands(node);
  const auto has_place = [&](const Argument& argument) { return names_device(argument, device); };
  if (values.empty() && std::ranges::none_of(node.arguments, has_place)) return false;
  if (op.name != "aten._to_copy") {
    std::erase_if(values, [&](ValueId id) { return is_host_scalar(graph_.values[id], device); });
  }
  std::ranges::copy(defined_values(node), std::back_inserter(values));
  std::vector<std::string_view> dtypes;
  for (const ValueId id : values) {
    const Value& value = graph_.values[id];
    if (value.kind != ValueKind::kTensor || value.device != device || addressed_[value.root]) {
      return false;
    }
    dtypes.emplace_back(value.dtype);
  }
  return fits(op, dtypes);
}

bool Portability::can_move_input(int index) const {
  const Input& input = graph_.inputs[index];
  return input.kind == InputKind::kParameter && !addressed_[input.value] && !exposed_[input.value];
}

std::string device_of(const Graph& graph, NodeId node) {
  for (const auto& values : {defined_values(graph.nodes[node]), operands(graph.nodes[node])}) {
    for (const ValueId id : values) {
      if (graph.values[id].kind == ValueKind::kTensor) return graph.values[id].device;
    }
  }
  return "cpu";
}

bool is_host_scalar(const Value& operand, const std::string& device) {
  return operand.shape.empty() && operand.device == "cpu" && device != "cpu";
}

bool names_device(const Argument& argument, const std::string& device) {
  const auto* name = std::get_if<std::string>(&argument.data);
  return name != nullptr && (*name == device || *name == device.substr(0, device.find(':')));
}

}  // namespace lowtide
