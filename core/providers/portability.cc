#include "core/providers/portability.h"

#include <algorithm>
#include <initializer_list>
#include <string_view>
#include <unordered_map>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

// The dtypes for which an op's kernels on the CPU and on CUDA agree in what they take and give.
enum class Dtypes : std::uint8_t {
  kAny,
  kOneFloat,   // All of its floating-point tensors have one dtype, and there is one.
  kFullFloat,  // Below float32, only CUDA keeps the statistics in float32.
};

// Listed by hand. Many other ops have kernels on both whose saved buffers or layouts differ.
const std::unordered_map<std::string_view, Dtypes>& portable_ops() {
  static const auto table = [] {
    std::unordered_map<std::string_view, Dtypes> ops;
    const auto add = [&](Dtypes dtypes, std::string_view names) {
      while (!names.empty()) {
        const std::size_t end = std::min(names.find(' '), names.size());
        ops.emplace(names.substr(0, end), dtypes);
        names.remove_prefix(std::min(end + 1, names.size()));
      }
    };
    add(Dtypes::kAny,
        "abs add addcdiv addcmul bitwise_and bitwise_not bitwise_or clamp clamp_max clamp_min cos "
        "div elu elu_backward eq erf exp expm1 floor floor_divide ge gelu gelu_backward glu "
        "glu_backward gt hardsigmoid hardsigmoid_backward hardswish hardswish_backward hardtanh "
        "hardtanh_backward isinf isnan isneginf le leaky_relu leaky_relu_backward lerp log log1p "
        "logical_and logical_not logical_or lt masked_fill maximum minimum mish mish_backward mul "
        "native_dropout_backward ne neg pow reciprocal relu remainder rsqrt rsub sgn sigmoid "
        "sigmoid_backward sign silu silu_backward sin softplus softplus_backward sqrt sub tanh "
        "tanh_backward threshold_backward where");
    add(Dtypes::kAny,
        "all amax amin any cumsum linalg_vector_norm logsumexp mean sum var var_mean");
    add(Dtypes::kAny,
        "_to_copy arange cat clone constant_pad_nd copy embedding embedding_dense_backward empty "
        "empty_like empty_strided fill flip full full_like gather index index_add index_put "
        "index_select new_empty new_empty_strided new_full new_ones new_zeros ones ones_like "
        "repeat "
        "roll scalar_tensor scatter scatter_add select_backward slice_backward stack tril triu "
        "zero "
        "zeros zeros_like");
    add(Dtypes::kOneFloat,
        "_log_softmax _log_softmax_backward_data _safe_softmax _softmax _softmax_backward_data "
        "addmm addmv baddbmm bmm convolution convolution_backward dot mm mse_loss "
        "mse_loss_backward mv nll_loss_backward nll_loss_forward");
    add(Dtypes::kFullFloat,
        "_adaptive_avg_pool2d _adaptive_avg_pool2d_backward avg_pool2d avg_pool2d_backward "
        "max_pool2d_with_indices max_pool2d_with_indices_backward native_layer_norm "
        "native_layer_norm_backward");
    return ops;
  }();
  return table;
}

std::string_view stem_of(std::string_view op) {
  std::string_view name = op.starts_with("aten.") ? without_overload(op).substr(5) : "";
  if (name.ends_with('_')) name.remove_suffix(1);
  return name;
}

bool is_float(std::string_view dtype) {
  return dtype == "float32" || dtype == "bfloat16" || dtype == "float16" || dtype == "float64";
}

bool fits(Dtypes allowed, const std::vector<std::string_view>& dtypes) {
  std::string_view common;
  for (const std::string_view dtype : dtypes) {
    if (dtype == "bool" || dtype == "uint8" || dtype.starts_with("int")) continue;
    if (!is_float(dtype)) return false;
    if (allowed != Dtypes::kAny && !common.empty() && dtype != common) return false;
    common = dtype;
  }
  if (allowed == Dtypes::kFullFloat) return common == "float32" || common == "float64";
  return allowed == Dtypes::kAny || !common.empty();
}

}  // namespace

Portability::Portability(const Graph& graph)
    : graph_(graph), addressed_(graph.values.size()), exposed_(graph.values.size()) {
  for (const Node& node : graph.nodes) {
    if (node.op.find("as_strided") == std::string::npos) continue;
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
  const std::string_view name = stem_of(node.op);
  const auto listed = portable_ops().find(name);
  if (listed == portable_ops().end() || graph_.is_view(n)) return false;

  const std::string device = device_of(graph_, n);
  std::vector<ValueId> values = operands(node);
  const auto has_place = [&](const Argument& argument) { return names_device(argument, device); };
  if (values.empty() && std::ranges::none_of(node.arguments, has_place)) return false;
  if (name != "_to_copy") {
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
  return fits(listed->second, dtypes);
}

bool Portability::can_move_input(int index) const {
  const Input& input = graph_.inputs[index];
  return input.kind == InputKind::kParameter && !addressed_[input.value] && !exposed_[input.value];
}

bool is_common_op(std::string_view op) {
  return portable_ops().contains(stem_of(op));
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
