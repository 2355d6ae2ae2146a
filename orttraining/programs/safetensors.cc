#include "orttraining/programs/safetensors.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <utility>

#include "core/ir/arithmetic.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

using nlohmann::json;
using Names = std::pair<std::string_view, std::string_view>;

constexpr Bytes kPrefixBytes = sizeof(std::uint64_t);
constexpr std::uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.
constexpr int kMaxDepth = 3;

constexpr auto kDtypes = std::to_array<Names>({
    {"BOOL", "bool"},
    {"U8", "uint8"},
    {"I8", "int8"},
    {"U16", "uint16"},
    {"I16", "int16"},
    {"U32", "uint32"},
    {"I32", "int32"},
    {"U64", "uint64"},
    {"I64", "int64"},
    {"F16", "float16"},
    {"BF16", "bfloat16"},
    {"F32", "float32"},
    {"F64", "float64"},
    {"C64", "complex64"},
    {"F8_E4M3", "float8_e4m3fn"},
    {"F8_E5M2", "float8_e5m2"},
});

Bytes length_of(const StoredTensor& tensor) {
  Bytes length = element_bytes(tensor.dtype);
  for (const std::int64_t size : tensor.shape) length = checked_multiply(length, size);
  return length;
}

std::vector<std::int64_t> counts_in(const json& list) {
  const auto is_count = [](const json& item) {
    return item.is_number_unsigned() && item.get<std::int64_t>() >= 0;
  };
  if (!list.is_array() || list.size() > kMaxRank || !std::ranges::all_of(list, is_count)) {
    throw Error("its shape and offsets must be short lists of whole numbers");
  }
  return list.get<std::vector<std::int64_t>>();
}

StoredTensor read_entry(const std::string& name, const json& entry, Bytes data_offset) {
  const auto dtype = entry.at("dtype").get<std::string>();
  const auto* const known = std::ranges::find(kDtypes, dtype, &Names::first);
  if (known == kDtypes.end()) throw Error(concat("its dtype ", dtype, " is not supported"));
  StoredTensor tensor{name, std::string(known->second), counts_in(entry.at("shape"))};
  tensor.length = length_of(tensor);
  const std::vector<std::int64_t> ends = counts_in(entry.at("data_offsets"));
  if (ends.size() != 2 || ends[1] - ends[0] != tensor.length) {
    throw Error(concat("its offsets do not span the ", tensor.length, " bytes of its shape"));
  }
  tensor.offset = checked_add(data_offset, ends[0]);
  return tensor;
}

}  // namespace

std::vector<StoredTensor> read_safetensors_header(const std::filesystem::path& path) {
  const InputFile file(path);
  const FileError foreign(path, 0, "this is not a safetensors file");
  std::uint64_t size = 0;
  if (file.size() < kPrefixBytes) throw FileError(foreign);
  file.read(0, {reinterpret_cast<char*>(&size), sizeof size});
  if (size > kMaxHeaderBytes) throw FileError(foreign);
  file.check_range(kPrefixBytes, static_cast<Bytes>(size));
  std::string text(size, '\0');
  file.read(kPrefixBytes, text);
  const auto shallow = [&](int depth, json::parse_event_t, const json&) {
    if (depth > kMaxDepth) throw FileError(foreign);
    return true;
  };
  const json header = json::parse(text, shallow, /*allow_exceptions=*/false);
  if (!header.is_object()) throw FileError(foreign);

  std::vector<StoredTensor> tensors;
  Bytes total = 0;
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") continue;
    try {
      tensors.push_back(read_entry(name, entry, kPrefixBytes + std::ssize(text)));
    } catch (const std::exception& error) {
      throw FileError(path, 0, concat("the tensor ", name, ": ", error.what()));
    }
    file.check_range(tensors.back().offset, tensors.back().length);
    total += tensors.back().length;
    if (total > file.size()) throw FileError(path, 0, "its tensors overlap");
  }
  return tensors;
}

void write_safetensors(const std::filesystem::path& path, std::vector<StoredTensor> tensors,
                       const std::function<std::string_view(const StoredTensor&)>& source) {
  // With the widest first, each tensor is aligned and there are no gaps.
  std::ranges::stable_sort(tensors, std::greater<>(),
                           [](const StoredTensor& tensor) { return element_bytes(tensor.dtype); });
  json header = json::object();
  Bytes end = 0;
  for (const StoredTensor& tensor : tensors) {
    const auto* const known = std::ranges::find(kDtypes, tensor.dtype, &Names::second);
    if (known == kDtypes.end()) {
      throw FileError(path, 0, concat("the format has no ", tensor.dtype, ", for ", tensor.name));
    }
    const Bytes begin = std::exchange(end, end + length_of(tensor));
    header[tensor.name] = {
        {"dtype", known->first}, {"shape", tensor.shape}, {"data_offsets", {begin, end}}};
  }
  std::string text = header.dump();
  text.resize((text.size() + 7) / 8 * 8, ' ');
  const std::uint64_t size = text.size();
  AtomicFile file(path);
  file.write({reinterpret_cast<const char*>(&size), sizeof size});
  file.write(text);
  for (const StoredTensor& tensor : tensors) file.write(source(tensor));
  file.sync();
  file.commit();
}

}  // namespace lowtide
