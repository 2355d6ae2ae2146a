#include "tests/simgpu/aten/evaluate.h"

#include <ATen/Functions.h>

#include <algorithm>

#include "tests/simgpu/aten/formulas.h"

namespace simgpu {
namespace {

at::Tensor at_same_address(const at::Tensor& tensor) {
  at::Tensor alias = at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(),
                                   tensor.strides(), tensor.options().device(at::kCPU));
  alias._set_conj(tensor.is_conj());
  alias._set_neg(tensor.is_neg());
  return alias;
}

// A launch takes what is on the host by value.
at::Tensor launched_argument(const at::Tensor& tensor) {
  if (tensor.is_cuda()) return at_same_address(tensor);
  at::Tensor copy = tensor.clone();
  if (tensor.unsafeGetTensorImpl()->is_wrapped_number()) {
    copy.unsafeGetTensorImpl()->set_wrapped_number(true);
  }
  return copy;
}

c10::IValue for_cpu_kernel(const c10::IValue& value, const c10::Argument& formal,
                           const OpCall& call) {
  if (formal.name() == "generator") return call.random.generator();
  if (formal.name() == "half_to_float") return false;
  if (value.isDevice()) return c10::Device(at::kCPU);
  if (formal.name().ends_with("dtype") && value.isInt() && is_16_bit(value.toScalarType())) {
    return at::kFloat;
  }
  if (call.name() == "copy_") return value;  // It must keep a NaN's bits.
  return map_tensors(value, [](const at::Tensor& tensor) {
    return is_16_bit(tensor.scalar_type()) ? tensor.to(at::kFloat) : tensor;
  });
}

// Batch norm changes its running statistics, and its schema does not say so.
bool is_written(const c10::Argument& formal) {
  return (formal.alias_info() != nullptr && formal.alias_info()->isWrite()) ||
         formal.name().starts_with("running_");
}

// A result of another size is a private buffer, whose use differs between the two kernels.
void store(const c10::IValue& from, const c10::IValue& to) {
  const std::vector<at::Tensor> sources = tensors_in({from});
  const std::vector<at::Tensor> targets = tensors_in({to});
  for (std::size_t k = 0; k < std::min(sources.size(), targets.size()); ++k) {
    const at::Tensor& target = targets[k];
    if (sources[k].numel() == target.numel() &&
        sources[k].const_data_ptr() != target.const_data_ptr()) {
      target.copy_(sources[k].reshape(target.sizes()));
    }
  }
}

}  // namespace

bool can_evaluate(const c10::OperatorHandle& op, const OpCall& call) {
  return formula_for(call) != nullptr || op.hasComputedKernelForDispatchKey(c10::DispatchKey::CPU);
}

OpCall as_launched(OpCall call) {
  const Unobserved unobserved;
  for (c10::IValue& value : call.arguments) value = map_tensors(value, launched_argument);
  for (c10::IValue& value : call.outputs) {
    value = map_tensors(value, [](const at::Tensor& tensor) {
      return tensor.is_cuda() ? at_same_address(tensor) : tensor.tensor_data();
    });
  }
  return call;
}

Values evaluate(const c10::OperatorHandle& op, const OpCall& call) {
  const Unobserved unobserved;
  const std::vector<c10::Argument>& formals = call.schema->arguments();
  OpCall widened = call;
  for (std::size_t i = 0; i < formals.size(); ++i) {
    widened.arguments[i] = for_cpu_kernel(call.arguments[i], formals[i], call);
  }
  Values results = widened.arguments;
  if (const Formula formula = formula_for(call)) {
    results = formula(widened);
  } else {
    op.callBoxed(results);
  }
  for (std::size_t i = 0; i < formals.size(); ++i) {
    if (is_written(formals[i])) store(widened.arguments[i], call.arguments[i]);
  }
  for (std::size_t k = 0; k < std::min(results.size(), call.outputs.size()); ++k) {
    store(results[k], call.outputs[k]);
  }
  return results;
}

}  // namespace simgpu
