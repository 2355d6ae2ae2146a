#pragma once

#include <cstdint>
#include <span>
#include <string_view>

// What is known about each op, in one row. The rules for fusing and chunking have their own tables.
namespace lowtide {

enum OpFlag : std::uint16_t {
  // Its kernels on the CPU and on CUDA agree in what they take and give. Many other ops have
  // kernels on both whose saved buffers or layouts differ.
  kPortable = 1 << 0,
  // The same, if it has floating-point tensors and they are all of one dtype.
  kPortableInOneFloat = 1 << 1,
  // The same, from float32 up. Below that, only CUDA keeps the statistics in float32.
  kPortableInFullFloat = 1 << 2,
  // A CUDA graph may hold it: it only launches kernels, alike whether it is recorded or not, and
  // writes all of its result. The efficient attention kernel, for one, moves its seed accordingly.
  kCapturable = 1 << 3,
  // It is right for arguments of any strides. Views such as `view` are not, and nor are kernels
  // whose callers make their arguments contiguous.
  kAnyStrides = 1 << 4,
  // It picks among its elements.
  kDiscrete = 1 << 5,
  // It is safe on indices that are all zero.
  kZeroIndices = 1 << 6,
  // It may take a workspace at some sizes though it takes none at others.
  kAlgorithmBySize = 1 << 7,
  // The forward op of a fused attention kernel.
  kAttentionKernel = 1 << 8,
  // It reaches into its operand's storage by position.
  kAddressesStorage = 1 << 9,
};

enum class OpClass : std::uint8_t {
  kLight,       // Costs about as much as reading its arguments.
  kHeavy,       // A matrix product, a convolution, attention, or opaque code.
  kAllocation,  // Makes an uninitialized tensor for the op that reads it.
  kUnknown,
};

// Each element of `outer` takes one multiply-add for each position along some dimensions of
// `inner`.
struct Contraction {
  int outer = 0, inner = 0;  // Positions among the operands; -1 is the result.
  int first = 0, last = 0;   // Those dimensions, inclusive; negative from the end.
  int products = 0;          // How many such products the op computes.
};

// An overload with an `out` tensor that may be one of the operands, and the same bits. Other `out`
// overloads compute into a temporary, or in several passes.
struct OutOverload {
  std::string_view replaces;  // Overloads, separated by spaces.
  std::string_view name;
};

struct OpInfo {
  std::string_view name;  // "aten.addmm". It has an overload only if it is for that one alone.
  unsigned flags = 0;
  OpClass kind = OpClass::kUnknown;
  // In ONNX Runtime's cluster ids. If empty, the op's own name in CamelCase.
  std::string_view ort_name;
  OutOverload out;
  Contraction contraction;

  [[nodiscard]] bool has(unsigned any_of) const { return (flags & any_of) != 0; }
};

std::span<const OpInfo> op_table();

}  // namespace lowtide
