#include "recompute/chunking/chunk_sizes.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk.h"
#include "core/error.h"

namespace lowtide {
namespace {

// Below this, a tensor is not worth a loop.
constexpr Bytes kSmallestWide = Bytes{128} << 10;
constexpr std::int64_t kFewestChunks = 4;
constexpr std::int64_t kSizeRatio = 4;
// With fewer rows per unit of width, an MLP's weight gradients outweigh what chunks would save.
constexpr std::int64_t kLongContext = 4;
constexpr std::size_t kRefusalsNamed = 3;

// From a few chunks down to chunks that are small beside what the region has to hold anyway.
std::vector<std::int64_t> chunk_sizes(const Graph& graph, const WideRegion& region,
                                      const Bindings& sizes) {
  const Bytes wide = widest(graph, region, sizes);
  if (!region.refusal.empty() || wide < kSmallestWide) return {};
  const Node& seed = graph.nodes[region.nodes.front()];
  const Value& weight = graph.values[operands(seed).back()];
  const std::int64_t rows = graph.values[seed.results[0]].shape[0].evaluate_integer(sizes);
  const std::int64_t narrow = weight.shape[0].evaluate_integer(sizes);
  if (rows < 2 * kFewestChunks || (region.inner && rows < kLongContext * narrow)) return {};
  const std::int64_t anyway =
      narrow * element_bytes(weight.dtype) * (rows + weight.shape[1].evaluate_integer(sizes));

  std::int64_t size = 2;
  while (size * kSizeRatio * kFewestChunks <= rows) size *= kSizeRatio;
  std::vector<std::int64_t> found{size};
  while (found.back() > 2 && wide / rows * found.back() > anyway) {
    found.push_back(found.back() / kSizeRatio);
  }
  return found;
}

}  // namespace

std::vector<std::vector<Record>> chunkings(const Graph& graph,
                                           const std::vector<WideRegion>& regions,
                                           const Bindings& sizes) {
  std::vector<std::vector<std::int64_t>> choices;
  std::size_t for_heads = 0;
  std::size_t for_inner = 0;
  for (const WideRegion& region : regions) {
    std::size_t& count = region.inner ? for_inner : for_heads;
    count = std::max(count, choices.emplace_back(chunk_sizes(graph, region, sizes)).size());
  }
  std::vector<std::vector<Record>> found(for_heads + for_inner);
  for (std::size_t r = 0; r < regions.size(); ++r) {
    const std::size_t first = regions[r].inner ? for_heads : 0;
    for (std::size_t k = first; k < found.size() && !choices[r].empty(); ++k) {
      const std::int64_t rows = choices[r][std::min(k - first, choices[r].size() - 1)];
      found[k].push_back(chunk_record(graph, regions[r].nodes, rows, regions[r].early));
    }
  }
  return found;
}

Bytes widest(const Graph& graph, const WideRegion& region, const Bindings& sizes) {
  Bytes bytes = 0;
  for (const ValueId root : region.wide) {
    bytes = std::max(bytes, graph.values[root].bytes.evaluate_integer(sizes));
  }
  return bytes;
}

std::string refusals_text(const Graph& graph, const std::vector<WideRegion>& regions,
                          const Bindings& sizes, Bytes least) {
  std::vector<std::pair<Bytes, const WideRegion*>> refused;
  for (const WideRegion& region : regions) {
    const Bytes bytes = widest(graph, region, sizes);
    if (!region.refusal.empty() && bytes >= least) refused.emplace_back(bytes, &region);
  }
  std::ranges::stable_sort(refused, std::greater<>(), &std::pair<Bytes, const WideRegion*>::first);
  refused.resize(std::min(refused.size(), kRefusalsNamed));
  std::string text;
  for (const auto& [bytes, region] : refused) {
    text += concat("\nThe rows of ", graph.describe(region->nodes.front()),
                   " cannot be chunked: ", region->refusal, '.');
  }
  return text;
}

}  // namespace lowtide
