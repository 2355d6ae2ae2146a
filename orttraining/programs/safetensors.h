#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/io/files.h"

// The safetensors format: a length, a JSON header of that length, and row-major bytes.
namespace lowtide {

struct StoredTensor {
  std::string name;
  std::string dtype;  // PyTorch's name.
  std::vector<std::int64_t> shape;
  Bytes offset = 0;  // In the file.
  Bytes length = 0;
};

// Every tensor that it returns lies within the file. Throws FileError.
std::vector<StoredTensor> read_safetensors_header(const std::filesystem::path& path);

// Takes names, dtypes and shapes. The bytes that `source` gives must last until its next call.
void write_safetensors(const std::filesystem::path& path, std::vector<StoredTensor> tensors,
                       const std::function<std::string_view(const StoredTensor&)>& source);

}  // namespace lowtide
