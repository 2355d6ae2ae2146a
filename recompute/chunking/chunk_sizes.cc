#include "recompute/chunking/chunk_sizes.h"

#include <algorithm>
#include <bit>
#include <set>
#include <utility>

#include "core/actions/chunk/chunk.h"
#include "core/actions/chunk/chunk_ops.h"
#include "core/actions/chunk/head_groups.h"
#include "core/actions/chunk/query_region.h"
#include "core/error.h"
#include "recompute/chunking/row_stretches.h"
#include "recompute/chunking/score_regions.h"

namespace lowtide {
namespace {

// Below this, a tensor is not worth a loop.
constexpr Bytes kSmallestWide = Bytes{128} << 10;
constexpr std::int64_t kFewestChunks = 4;
constexpr std::int64_t kSizeRatio = 4;
// With fewer rows per unit of width, an MLP's weight gradients outweigh what chunks would save.
constexpr std::int64_t kLongContext = 4;
// At long context, a chunk's tensors are about this fraction of a whole activation.
constexpr std::int64_t kLongFraction = 8;
constexpr std::size_t kRefusalsNamed = 3;

struct Extent {
  std::int64_t rows = 0;  // Zero if chunks would not pay.
  Bytes anyway = 0;       // What the region has to hold whatever its chunks.
};

Extent extent_of(const Graph& graph, const WideRegion& region, const Bindings& sizes) {
  const Node& seed = graph.nodes[region.nodes.front()];
  if (const std::optional<AttentionSizes> attention =
          attention_sizes(graph, region.nodes.front())) {
    Bytes anyway = 0;
    for (const ValueId id : operands(seed)) {
      const Value& value = graph.values[id];
      if (value.root != region.wide.front())
        anyway += product(value.shape).evaluate_integer(sizes) * element_bytes(value.dtype);
    }
    const bool pays = attention->keys.evaluate_integer(sizes) >=
                          kKeysPerWidth * attention->width.evaluate_integer(sizes) &&
                      widest(graph, region, sizes) > anyway / kSizeRatio;
    return {pays ? attention->queries.evaluate_integer(sizes) : 0, anyway / 2};
  }
  const Value& weight = graph.values[factors_of(seed).weight];
  const std::int64_t rows = graph.values[seed.results[0]].shape[0].evaluate_integer(sizes);
  const std::int64_t narrow = weight.shape.end()[-2].evaluate_integer(sizes);
  const auto gives_weights_gradient = [&](NodeId n) {
    const Node& node = graph.nodes[n];
    return node.phase == Phase::kBackward && node.op == "aten.mm.default" &&
           product(graph.values[node.results.front()].shape) == product(weight.shape);
  };
  const bool is_trained = std::ranges::any_of(region.nodes, gives_weights_gradient);
  if (region.kind == WideRegion::Kind::kMlp && rows < (is_trained ? kLongContext : 1) * narrow)
    return {};
  return {rows, narrow * element_bytes(weight.dtype) *
                    (rows + weight.shape.back().evaluate_integer(sizes))};
}

// From a few chunks down to chunks that are small beside what the region has to hold anyway.
std::vector<std::int64_t> chunk_sizes(const Graph& graph, const WideRegion& region,
                                      const Bindings& sizes) {
  const Bytes wide = widest(graph, region, sizes);
  if (!region.refusal.empty() || wide < kSmallestWide) return {};
  const auto [rows, anyway] = extent_of(graph, region, sizes);
  if (rows < 2 * kFewestChunks) return {};
  std::int64_t size = 2;
  while (size * kSizeRatio * kFewestChunks <= rows) size *= kSizeRatio;
  std::vector<std::int64_t> found{size};
  while (found.back() > 2 && wide / rows * found.back() > anyway) {
    found.push_back(found.back() / kSizeRatio);
  }
  return found;
}

Bytes largest_of(const Graph& graph, const std::vector<ValueId>& storages, const Bindings& sizes) {
  Bytes bytes = 0;
  for (const ValueId root : storages) {
    bytes = std::max(bytes, graph.values[root].bytes.evaluate_integer(sizes));
  }
  return bytes;
}

std::vector<const RowStretch*> due_stretches(const Graph& graph,
                                             const std::vector<WideRegion>& regions,
                                             const Bindings& sizes) {
  const auto all = std::ranges::find(regions, WideRegion::Kind::kStretches, &WideRegion::kind);
  return all == regions.end() ? std::vector<const RowStretch*>()
                              : all->stretches->at(graph, regions, sizes);
}

// A chunk holds about ten tensors at once. A power of two, so that near sizes get the same records.
std::int64_t stretch_rows(const Graph& graph, const RowStretch& stretch, const Bindings& sizes) {
  const Value& input = graph.values[operands(graph.nodes[stretch.nodes.front()]).end()[-2]];
  const std::int64_t rows = input.shape[0].evaluate_integer(sizes);
  const Bytes row = stretch.context.width.evaluate_integer(sizes) * element_bytes(input.dtype);
  const Bytes widest_row = std::max<Bytes>(largest_of(graph, stretch.hidden, sizes) / rows, 1);
  const std::int64_t most = rows * row / kLongFraction / std::max(widest_row, row);
  return std::max<std::int64_t>(
      static_cast<std::int64_t>(std::bit_floor(static_cast<std::uint64_t>(most))), 1);
}

// `records`, with each stretch in place of the regions that it holds.
std::vector<Record> with_stretches(std::vector<Record> records, const Graph& graph,
                                   const std::vector<WideRegion>& regions, const Bindings& sizes) {
  std::vector<Record> added;
  std::set<std::string> held;
  for (const RowStretch* stretch : due_stretches(graph, regions, sizes)) {
    if (largest_of(graph, stretch->hidden, sizes) < kSmallestWide) continue;
    const std::int64_t rows = stretch_rows(graph, *stretch, sizes);
    added.push_back(chunk_record(graph, stretch->nodes, rows, /*early=*/false));
    held.insert(added.back().nodes.begin(), added.back().nodes.end());
  }
  std::erase_if(records, [&](const Record& record) { return held.contains(record.nodes.front()); });
  std::ranges::move(added, std::back_inserter(records));
  std::ranges::stable_sort(records, {}, &Record::action);
  return records;
}

std::vector<Record> with_head_groups(std::vector<Record> records, const Graph& graph,
                                     const std::vector<WideRegion>& regions,
                                     const Bindings& sizes) {
  for (const WideRegion& region : regions) {
    if (region.kind != WideRegion::Kind::kKernel || !region.context.is_long(sizes)) continue;
    const NodeId kernel = region.nodes.front();
    const std::int64_t count = HeadGroups(graph, kernel).count;
    if (count < kFewestChunks) continue;  // The copies of a group would cost what it saves.
    records.push_back(
        chunk_heads_record(graph, kernel, (count + kLongFraction - 1) / kLongFraction));
  }
  return records;
}

}  // namespace

std::vector<std::vector<Record>> chunkings(const Graph& graph,
                                           const std::vector<WideRegion>& regions,
                                           const Bindings& sizes) {
  using enum WideRegion::Kind;
  std::vector<std::vector<Record>> found;
  std::vector<Record> earlier;  // The kinds before this one keep their smallest chunks.
  for (const WideRegion::Kind kind : {kHead, kScores, kMlp}) {
    std::vector<std::pair<const WideRegion*, std::vector<std::int64_t>>> choices;
    std::size_t count = 0;
    for (const WideRegion& region : regions) {
      if (region.kind != kind) continue;
      count = std::max(
          count, choices.emplace_back(&region, chunk_sizes(graph, region, sizes)).second.size());
    }
    for (std::size_t k = 0; k < count; ++k) {
      std::vector<Record>& records = found.emplace_back(earlier);
      for (const auto& [region, options] : choices) {
        if (options.empty()) continue;
        const std::int64_t rows = options[std::min(k, options.size() - 1)];
        records.push_back(kind == kScores
                              ? chunk_queries_record(graph, region->nodes.front(), rows)
                              : chunk_record(graph, region->nodes, rows, region->early));
      }
      std::ranges::stable_sort(records, {}, &Record::action);
    }
    if (count > 0) earlier = found.back();
  }
  // Attention takes nearly all of a long context's time, so larger chunks would gain nothing here.
  // And with whole kernels, merely measuring this variant could take more than its step does.
  std::vector<Record> records =
      with_head_groups(with_stretches(earlier, graph, regions, sizes), graph, regions, sizes);
  if (records != earlier) found.push_back(std::move(records));
  return found;
}

Bytes widest(const Graph& graph, const WideRegion& region, const Bindings& sizes) {
  return largest_of(graph, region.wide, sizes);
}

std::vector<std::string> unchunked_regions(const Graph& graph,
                                           const std::vector<WideRegion>& regions,
                                           const Bindings& sizes, Bytes least) {
  std::vector<std::pair<Bytes, const WideRegion*>> refused;
  std::set<NodeId> in_stretches;
  for (const RowStretch* stretch : due_stretches(graph, regions, sizes)) {
    in_stretches.insert(stretch->nodes.begin(), stretch->nodes.end());
  }
  for (const WideRegion& region : regions) {
    if (region.refusal.empty() || in_stretches.contains(region.nodes.front())) continue;
    const Bytes bytes = widest(graph, region, sizes);
    if (bytes >= least) refused.emplace_back(bytes, &region);
  }
  std::ranges::stable_sort(refused, std::greater<>(), &std::pair<Bytes, const WideRegion*>::first);
  refused.resize(std::min(refused.size(), kRefusalsNamed));
  std::vector<std::string> lines;
  lines.reserve(refused.size());
  for (const auto& [bytes, region] : refused) {
    lines.push_back(concat("The rows of ", graph.describe(region->nodes.front()),
                           " cannot be chunked: ", region->refusal, '.'));
  }
  return lines;
}

}  // namespace lowtide
