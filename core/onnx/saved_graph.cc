#include "core/onnx/saved_graph.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/io/files.h"
#include "core/io/text_encoding.h"
#include "core/text/graph_text.h"
#include "core/text/line_reader.h"

namespace lowtide {
namespace {

namespace fs = std::filesystem;

// It tells a saved text that has lost its end from a graph that never had decisions.
constexpr std::string_view kSavedMark = "# saved with decisions\n";

// ONNX advises page-aligned offsets, so that a tensor can be mapped.
constexpr Bytes kPage = 4096;
constexpr Bytes kSmallAlignment = 64;

// A model starts with a field's tag, which for every writer in use is that of its IR version.
bool is_protobuf(std::string_view bytes) {
  return bytes.starts_with('\x08');
}

fs::path data_path(const SavedGraph& saved, const Weight& weight) {
  const fs::path given = saved.folder / weight.location;
  std::error_code error;
  const fs::path folder = fs::canonical(saved.folder.empty() ? "." : saved.folder, error);
  fs::path path = error ? fs::path() : fs::canonical(given, error);
  if (error) throw FileError(given, error.value());
  if (std::ranges::mismatch(folder, path).in1 != folder.end()) {
    throw FileError(given, 0, "the weights lie outside the model's folder");
  }
  return path;
}

void write_weights(AtomicFile& file, const std::string& location, std::vector<Weight>& weights,
                   const WeightSource& source) {
  for (Weight& weight : weights) {
    const std::string_view bytes = source(weight);
    Weight stored{.input = weight.input, .shape = weight.shape, .length = std::ssize(bytes)};
    if (!bytes.empty()) {  // ONNX's readers take a length of zero for "the rest of the file".
      const Bytes alignment = stored.length >= kPage ? kPage : kSmallAlignment;
      file.write(std::string((alignment - (file.size() % alignment)) % alignment, '\0'));
      stored.location = location;
      stored.offset = file.size();
      stored.checksum = checksum(bytes);
      file.write(bytes);
    }
    weight = std::move(stored);
  }
}

}  // namespace

bool may_have_shape(const Value& value, std::span<const std::int64_t> shape) {
  return std::ranges::equal(shape, value.shape, [](std::int64_t size, const Expr& declared) {
    return size >= 0 && declared.as_integer().value_or(size) == size;
  });
}

std::string to_text(const SavedGraph& saved) {
  return concat(kSavedMark, to_text(saved.graph), to_text(saved.decisions));
}

SavedGraph parse_saved_text(std::string_view bytes) {
  const DecodedText decoded = decode_text(bytes);
  if (!decoded.valid) throw GraphError("this is not a Lowtide graph: it is neither ONNX nor text");
  const std::string_view text = decoded.text;
  std::size_t line = 1;
  for (std::size_t at = 0; at < text.size(); ++line) {
    const std::size_t end = std::min(text.find('\n', at), text.size());
    if (LineReader(text.substr(at, end - at)).accept("decisions")) {
      return {parse_graph(text.substr(0, at)), parse_decisions(text.substr(at), line)};
    }
    at = end + 1;
  }
  if (text.starts_with(kSavedMark.substr(0, kSavedMark.size() - 1)))
    throw GraphError("the file is cut short");
  return {parse_graph(text)};
}

SavedGraph load_graph(const fs::path& path) {
  const std::string bytes = read_file(path, kMaxGraphFileBytes);
  SavedGraph saved;
  try {
    saved = is_protobuf(bytes) ? parse_onnx(bytes) : parse_saved_text(bytes);
  } catch (const GraphError& error) {
    throw FileError(path, 0, error.what());
  }
  saved.folder = path.parent_path();
  for (const Weight& weight : saved.weights) {
    if (weight.location.empty()) continue;
    InputFile(data_path(saved, weight)).check_range(weight.offset, weight.length);
  }
  return saved;
}

void read_weight(const SavedGraph& saved, const Weight& weight, std::span<char> into) {
  if (weight.location.empty()) {
    std::ranges::copy(weight.data, into.begin());
    return;
  }
  InputFile(data_path(saved, weight)).read(weight.offset, into);
  if (weight.checksum.empty() || weight.checksum == checksum({into.data(), into.size()})) return;
  throw FileError(saved.folder / weight.location, 0,
                  concat("the bytes of ", onnx_input_names(saved.graph)[weight.input],
                         " are damaged, or belong to another export"));
}

void save_graph(const fs::path& path, SavedGraph saved, WeightSource source) {
  std::string buffer;
  if (!source) {
    source = [&](const Weight& weight) -> std::string_view {
      buffer.resize(weight.length);
      read_weight(saved, weight, buffer);
      return buffer;
    };
  }
  AtomicFile model(path);
  std::optional<AtomicFile> data;
  const bool is_text = path.extension() == ".txt";
  if (!is_text && !saved.weights.empty()) {
    const std::string location = path.filename().string() + ".data";
    data.emplace(path.parent_path() / location, AtomicFile::Link::kReplace);
    write_weights(*data, location, saved.weights, source);
    data->sync();
  }
  model.write(is_text ? to_text(saved) : to_onnx(saved));
  model.sync();
  if (data) data->commit();
  model.commit();
}

}  // namespace lowtide
