#include "core/providers/node_statistics.h"

#include <algorithm>
#include <charconv>
#include <unordered_map>
#include <utility>

#include "core/ir/record.h"
#include "core/providers/setting.h"

namespace lowtide {
namespace {

// No sum over a file's rows can overflow.
constexpr Bytes kMaxField = Bytes{1} << 40;

Bytes read_field(std::string_view text, std::string_view field) {
  Bytes bytes = -1;
  const char* end = std::to_address(field.end());
  const auto [stop, fault] = std::from_chars(std::to_address(field.begin()), end, bytes);
  if (fault != std::errc() || stop != end || bytes < 0 || bytes > kMaxField) {
    throw SettingError(text, field, "this is not a number of bytes from 0 to 1 TiB");
  }
  return bytes;
}

}  // namespace

std::vector<std::string> statistics_names(const Graph& graph) {
  std::vector<std::string> names(graph.nodes.size());
  std::unordered_map<std::string, int> seen;
  for (NodeId n = 0; std::cmp_less(n, names.size()); ++n) {
    if (graph.is_view(n)) continue;
    const Node& node = graph.nodes[n];
    std::string stem = concat(node.phase == Phase::kForward ? "forward/" : "backward/",
                              graph.module_path(n), '/', node.op);
    std::ranges::replace_if(stem, [](char c) { return c == ',' || c == '\n' || c == '\r'; }, '_');
    names[n] = concat(stem, '_', seen[stem]++);
  }
  return names;
}

NodeStatistics collect_statistics(const Graph& graph, const Bindings& sizes, const Graph& optimized,
                                  const std::vector<Bytes>& scratch) {
  std::unordered_map<std::string, Bytes> workspaces;
  for (NodeId n = 0; std::cmp_less(n, scratch.size()); ++n) {
    if (scratch[n] > 0) workspaces.emplace(node_name(optimized, n), scratch[n]);
  }
  std::unordered_map<ValueId, InputKind> uncounted;
  for (const Input& input : graph.inputs) uncounted.emplace(input.value, input.kind);
  const auto bytes = [&](ValueId id) { return graph.values[id].bytes.evaluate_integer(sizes); };
  const std::vector<std::string> names = statistics_names(graph);
  NodeStatistics statistics;
  for (NodeId n = 0; std::cmp_less(n, names.size()); ++n) {
    if (names[n].empty()) continue;
    NodeBytes& row = statistics[names[n]];
    for (const ValueId value : operands(graph.nodes[n])) {
      const auto input = uncounted.extract(graph.root(value));
      if (input.empty()) continue;
      (input.mapped() == InputKind::kArgument ? row.inputs : row.initializers) +=
          bytes(input.key());
    }
    for (const ValueId value : graph.nodes[n].results) {
      if (value != kNone) row.outputs += bytes(value);
    }
    if (const auto at = workspaces.find(node_name(graph, n)); at != workspaces.end()) {
      row.temporaries = at->second;
    }
  }
  return statistics;
}

std::string to_csv(const NodeStatistics& statistics) {
  std::string text =
      "#name,input_sizes,initializers_sizes,total_dynamic_sizes,total_temp_allocations\n";
  for (const auto& [name, row] : statistics) {
    text += concat(name, ',', row.inputs, ',', row.initializers, ',', row.outputs, ',',
                   row.temporaries, '\n');
  }
  return text;
}

NodeStatistics parse_statistics(std::string_view text) {
  NodeStatistics statistics;
  for (const std::string_view line : split(text, "\r\n")) {
    if (line.empty() || line.starts_with('#')) continue;
    const std::vector<std::string_view> row = split(line, ",");
    if (row.size() != 5) {
      throw SettingError(text, line, concat("a row needs 5 fields, and this has ", row.size()));
    }
    statistics[std::string(row[0])] = {read_field(text, row[1]), read_field(text, row[2]),
                                       read_field(text, row[3]), read_field(text, row[4])};
  }
  return statistics;
}

}  // namespace lowtide
