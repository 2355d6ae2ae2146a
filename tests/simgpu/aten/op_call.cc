#include "tests/simgpu/aten/op_call.h"

#include <ATen/CPUGeneratorImpl.h>

#include <random>

namespace simgpu {

at::Generator PhiloxState::generator() const {
  // The CPU's generator uses only the low half of its seed.
  std::seed_seq parts{seed, seed >> 32, offset, offset >> 32};
  std::uint32_t mixed = 0;
  parts.generate(&mixed, &mixed + 1);
  return at::detail::createCPUGenerator(mixed);
}

std::string_view OpCall::name() const {
  return std::string_view(schema->name()).substr(std::string_view("aten::").size());
}

c10::IValue OpCall::operator[](const char* argument) const {
  const std::optional<int> position = schema->argumentIndexWithName(argument);
  return position ? arguments[*position] : c10::IValue();
}

at::Tensor OpCall::tensor(std::size_t position) const {
  return arguments[position].isTensor() ? arguments[position].toTensor() : at::Tensor();
}

at::Tensor OpCall::tensor(std::string_view argument) const {
  const std::optional<int> position = schema->argumentIndexWithName(argument);
  return position ? tensor(*position) : at::Tensor();
}

c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change) {
  if (value.isTensor() && value.toTensor().defined()) return change(value.toTensor());
  if (!value.isTensorList() && !value.isOptionalTensorList()) return value;
  c10::impl::GenericList changed(value.toList().elementType());
  for (const c10::IValue& item : value.toListRef()) changed.push_back(map_tensors(item, change));
  return changed;
}

std::vector<at::Tensor> tensors_in(const Values& values) {
  std::vector<at::Tensor> tensors;
  for (const c10::IValue& value : values) {
    map_tensors(value, [&](const at::Tensor& tensor) { return tensors.emplace_back(tensor); });
  }
  return tensors;
}

bool is_16_bit(at::ScalarType type) {
  return type == at::kHalf || type == at::kBFloat16;
}

}  // namespace simgpu
