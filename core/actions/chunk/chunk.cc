#include "core/actions/chunk/chunk.h"

#include <algorithm>
#include <charconv>
#include <set>
#include <utility>

#include "core/actions/chunk/chunk_rewrite.h"
#include "core/actions/chunk/head_groups.h"
#include "core/actions/chunk/query_blocks.h"

namespace lowtide {
namespace {

std::int64_t rows_parameter(const Record& record) {
  const std::string text = parameter(record, "rows");
  std::int32_t rows = 0;
  const auto read = std::from_chars(text.data(), text.data() + text.size(), rows);
  if (read.ec != std::errc() || read.ptr != text.data() + text.size() || rows < 1) {
    throw Unchunkable(concat("\"rows\" must be a positive integer, not \"", text, '"'));
  }
  return rows;
}

}  // namespace

Record chunk_record(const Graph& graph, const std::vector<NodeId>& nodes, std::int64_t rows,
                    bool early) {
  Record record{
      .action = std::string(kChunkAction),
      .parameters = {{"rows", std::to_string(rows)}, {"backward", early ? "early" : "late"}}};
  for (const NodeId n : nodes) record.nodes.push_back(node_name(graph, n));
  return record;
}

Record chunk_queries_record(const Graph& graph, NodeId seed, std::int64_t queries) {
  return {.action = std::string(kChunkQueriesAction),
          .nodes = {node_name(graph, seed)},
          .parameters = {{"rows", std::to_string(queries)}}};
}

Record chunk_heads_record(const Graph& graph, NodeId kernel, std::int64_t heads) {
  return {.action = std::string(kChunkHeadsAction),
          .nodes = {node_name(graph, kernel)},
          .parameters = {{"rows", std::to_string(heads)}}};
}

void chunk_regions(Graph& graph, std::span<const Record> records,
                   std::vector<SkippedRecord>& skipped) {
  const Graph before = graph;
  const Dataflow flow(before);
  const NodeIndex index(before);
  GraphEditor editor(graph);
  std::set<NodeId> taken;
  const auto take = [&](const std::vector<NodeId>& used) {
    if (std::ranges::any_of(used, [&](NodeId n) { return taken.contains(n); })) {
      throw Unchunkable("another region has one of its nodes");
    }
    taken.insert(used.begin(), used.end());
  };
  std::vector<const Record*> applied;
  for (const Record& record : records) {
    const std::vector<NodeId> nodes = index.find(record, skipped);
    if (nodes.empty()) continue;
    try {
      const std::int64_t rows = rows_parameter(record);
      if (record.action == kChunkQueriesAction) {
        const QueryRegion region(before, flow, nodes.front());
        take(region.nodes());
        rewrite_in_query_blocks(before, region, rows, graph, editor);
      } else if (record.action == kChunkHeadsAction) {
        const HeadGroups groups(before, nodes.front());
        take({nodes.front()});
        rewrite_in_head_groups(before, groups, rows, graph, editor);
      } else {
        const ChunkRegion region(before, flow, nodes);
        const bool early = parameter(record, "backward") == "early";
        if (early && !region.lead) throw Unchunkable("its backward cannot run early");
        std::vector<NodeId> used = nodes;
        if (early) std::ranges::copy(region.lead->nodes, std::back_inserter(used));
        take(used);
        rewrite_region(before, region, rows, early, graph, editor);
      }
      applied.push_back(&record);
    } catch (const Unchunkable& error) {
      skipped.push_back({record, error.what()});
    }
  }
  try {
    editor.finish();
  } catch (const GraphError&) {
    graph = before;
    for (const Record* record : applied) {
      skipped.push_back({*record, "the regions would have to wait for each other"});
    }
  }
}

}  // namespace lowtide
