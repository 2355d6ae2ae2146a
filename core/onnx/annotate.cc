#include "core/onnx/annotate.h"

#include <utility>

#include "core/io/files.h"
#include "core/io/text_encoding.h"
#include "core/onnx/saved_graph.h"
#include "core/strings.h"

namespace lowtide {
namespace {

constexpr Bytes kMaxConfigBytes = Bytes{1} << 20;

}  // namespace

std::vector<AnnotationRule> read_annotation_config(const std::filesystem::path& path) {
  const DecodedText decoded = decode_text(read_file(path, kMaxConfigBytes));
  if (!decoded.valid) throw FileError(path, 0, concat("this is not ", decoded.encoding, " text"));
  std::vector<AnnotationRule> rules;
  for (const std::string_view line : split(decoded.text, "\r\n")) {
    const std::size_t colon = line.find(':');
    const std::string annotation(trim(line.substr(0, colon)));
    if (colon == std::string_view::npos || annotation.empty()) continue;
    for (const std::string_view piece : split(line.substr(colon + 1), ",")) {
      if (!piece.empty()) rules.push_back({std::string(piece), annotation});
    }
  }
  if (rules.empty())
    throw FileError(path, 0, "no line is of the form 'annotation: substring, ...'");
  return rules;
}

AnnotationCounts annotate(Graph& graph, std::span<const AnnotationRule> rules) {
  AnnotationCounts counts{.nodes = static_cast<int>(graph.nodes.size())};
  std::vector<bool> has_matched(rules.size());
  for (NodeId n = 0; n < counts.nodes; ++n) {
    const std::string name = onnx_node_name(graph, n);
    const AnnotationRule* last = nullptr;
    for (std::size_t r = 0; r < rules.size(); ++r) {
      if (name.find(rules[r].substring) == std::string::npos) continue;
      has_matched[r] = true;
      last = &rules[r];
    }
    if (last == nullptr) continue;
    graph.nodes[n].annotation = last->annotation;
    ++counts.annotated[last->annotation];
  }
  for (std::size_t r = 0; r < rules.size(); ++r) {
    if (!has_matched[r]) counts.unmatched.push_back(rules[r].substring);
  }
  return counts;
}

}  // namespace lowtide
