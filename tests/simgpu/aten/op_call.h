#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string_view>
#include <vector>

namespace simgpu {

using Values = std::vector<c10::IValue>;

// A position in the stream of a CUDA generator.
struct PhiloxState {
  std::int64_t seed = 0, offset = 0;

  // Its numbers depend on nothing else, as those of CUDA's kernels do.
  [[nodiscard]] at::Generator generator() const;
};

// One call of an op of ATen.
struct OpCall {
  const c10::FunctionSchema* schema = nullptr;
  Values arguments;
  Values outputs;  // As CUDA's op has allocated them. Empty if their sizes depend on data.
  PhiloxState random;

  // Without its namespace and overload: "addmm".
  [[nodiscard]] std::string_view name() const;
  // None if the op has no such argument.
  c10::IValue operator[](const char* argument) const;
  // Undefined where the argument is absent.
  [[nodiscard]] at::Tensor tensor(std::size_t position) const;
  [[nodiscard]] at::Tensor tensor(std::string_view argument) const;
};

// Replaces each defined tensor, in lists too.
c10::IValue map_tensors(const c10::IValue& value,
                        const std::function<at::Tensor(const at::Tensor&)>& change);
std::vector<at::Tensor> tensors_in(const Values& values);

bool is_16_bit(at::ScalarType type);

}  // namespace simgpu
