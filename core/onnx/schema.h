#pragma once

#include <array>
#include <cstdint>
#include <string_view>
#include <utility>

#include "core/ir/graph.h"

// The parts of onnx.proto that Lowtide uses, and the names that it adds.
namespace lowtide::onnx {

inline constexpr int kIrVersion = 10;  // The first with metadata on nodes.
inline constexpr int kOpset = 21;

// Field numbers.
namespace model {
enum : std::uint32_t { kIr = 1, kProducer = 2, kDoc = 6, kGraph = 7, kOpsets = 8, kMetadata = 14 };
}
namespace opset {
enum : std::uint32_t { kDomain = 1, kVersion = 2 };
}
namespace entry {
enum : std::uint32_t { kKey = 1, kValue = 2 };
}
namespace graph {
enum : std::uint32_t {
  kNodes = 1,
  kName = 2,
  kInitializers = 5,
  kInputs = 11,
  kOutputs = 12,
  kValues = 13,
  kMetadata = 16,
};
}
namespace node {
enum : std::uint32_t {
  kInputs = 1,
  kOutputs = 2,
  kName = 3,
  kType = 4,
  kAttributes = 5,
  kDomain = 7,
  kOverload = 8,
  kMetadata = 9,
};
}
namespace attribute {
enum : std::uint32_t { kName = 1, kString = 4, kGraph = 6, kType = 20 };
inline constexpr int kStringType = 3;
inline constexpr int kGraphType = 5;
}  // namespace attribute
namespace value {
enum : std::uint32_t { kName = 1, kType = 2, kMetadata = 4 };
}
// TypeProto and the messages within it.
namespace type {
enum : std::uint32_t { kTensor = 1, kOpaque = 7 };
enum : std::uint32_t { kElement = 1, kShape = 2 };
enum : std::uint32_t { kDimensions = 1 };
enum : std::uint32_t { kSize = 1, kSymbolicSize = 2 };
enum : std::uint32_t { kOpaqueDomain = 1, kOpaqueName = 2 };
}  // namespace type
namespace tensor {
enum : std::uint32_t {
  kDimensions = 1,
  kElement = 2,
  kName = 8,
  kRawData = 9,
  kExternalData = 13,
  kLocation = 14,
  kMetadata = 16,
};
inline constexpr int kExternal = 1;
}  // namespace tensor

// Keys of metadata.
inline constexpr std::string_view kFormatKey = "lowtide.format";
inline constexpr std::string_view kDecisionsKey = "lowtide.decisions";
inline constexpr std::string_view kDeclarationsKey = "lowtide.declarations";
inline constexpr std::string_view kBodyKey = "lowtide.body";
inline constexpr std::string_view kInputKey = "lowtide.input";
inline constexpr std::string_view kOutputKey = "lowtide.output";
inline constexpr std::string_view kChecksumKey = "lowtide.checksum";
inline constexpr std::string_view kAnnotationKey = "layer_ann";

// PyTorch's namespace "aten" is the domain "org.pytorch.aten", as in ONNX Runtime.
inline constexpr std::string_view kOwnDomain = "lowtide";
inline constexpr std::string_view kTorchDomain = "org.pytorch.";

// TensorProto.DataType. A dtype that ONNX lacks goes as the unsigned integer of its width.
inline int element_type(std::string_view dtype) {
  static constexpr auto kTypes = std::to_array<std::pair<std::string_view, int>>({
      {"float32", 1},
      {"uint8", 2},
      {"int8", 3},
      {"uint16", 4},
      {"int16", 5},
      {"int32", 6},
      {"int64", 7},
      {"bool", 9},
      {"float16", 10},
      {"float64", 11},
      {"uint32", 12},
      {"uint64", 13},
      {"complex64", 14},
      {"complex128", 15},
      {"bfloat16", 16},
      {"float8_e4m3fn", 17},
      {"float8_e4m3fnuz", 18},
      {"float8_e5m2", 19},
      {"float8_e5m2fnuz", 20},
  });
  for (const auto& [name, code] : kTypes) {
    if (name == dtype) return code;
  }
  return element_type(element_bytes(dtype) == 4 ? "uint32" : "uint8");
}

}  // namespace lowtide::onnx
