#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "core/actions/chunk/chunk.h"
#include "core/actions/replay.h"
#include "core/schedule/simulate.h"
#include "core/text/graph_text.h"
#include "recompute/chunking/chunk_sizes.h"
#include "recompute/step/pipeline.h"

namespace lowtide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::string_view kAttention = R"(lowtide 1
symbol n = 1024
input %n: scalar
input %q: float32[4, n, 8]
input %kt: float32[4, 8, n]
input %v: float32[4, n, 8]
input %rows: int64[n, 1]
input %columns: int64[n]
forward
  %hidden: bool[n, n] = aten.gt.Tensor(%columns, %rows)
  %s: float32[4, n, n] = aten.bmm.default(%q, %kt)
  %m: float32[4, n, n] = aten.masked_fill.Scalar(%s, %hidden, -9)
  %p: float32[4, n, n] = aten._softmax.default(%m, -1, false)
  %o: float32[4, n, 8] = aten.bmm.default(%p, %v)
backward
  %go: float32[4, n, 8] = lowtide.tangent(0, None)
  %pt: float32[4, n, n] strides[n * n, 1, n] view %p = aten.transpose.int(%p, 1, 2)
  %gv: float32[4, n, 8] = aten.bmm.default(%pt, %go)
  %vt: float32[4, 8, n] strides[8 * n, 1, 8] view %v = aten.transpose.int(%v, 1, 2)
  %gp: float32[4, n, n] = aten.bmm.default(%go, %vt)
  %gm: float32[4, n, n] = aten._softmax_backward_data.default(%gp, %p, -1, "float32")
  %gs: float32[4, n, n] = aten.masked_fill.Scalar(%gm, %hidden, 0)
  %k: float32[4, n, 8] strides[8 * n, 1, n] view %kt = aten.transpose.int(%kt, 1, 2)
  %gq: float32[4, n, 8] = aten.bmm.default(%gs, %k)
  lowtide.gradient(3, %gv)
  lowtide.gradient(1, %gq)
output %o
)";

Graph attention(const std::string& from = "", const std::string& to = "") {
  std::string text(kAttention);
  if (!from.empty()) text.replace(text.find(from), from.size(), to);
  return simplified(parse_graph(text));
}

Bytes smallest_peak(Graph graph, std::int64_t length) {
  const std::vector<Record> records =
      chunkings(graph, find_wide_regions(graph), {{"n", length}}).back();
  EXPECT_THAT(replay(graph, records), IsEmpty());
  const Bindings sizes = complete_bindings(graph, {{"n", length}});
  std::vector<Bytes> scratch;
  scratch.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) scratch.push_back(node.scratch.evaluate_integer(sizes));
  return simulate(graph, lower(graph, captured_schedule(graph)), sizes, default_usage(graph),
                  scratch)
      .peak;
}

TEST(QueryBlocks, MemoryGrowsWithTheLengthMaskIncluded) {
  for (std::int64_t length = 1024; length < 65536; length *= 2) {
    EXPECT_LE(smallest_peak(attention(), 2 * length), 2 * smallest_peak(attention(), length));
  }
}

TEST(QueryBlocks, FewKeysAreNotWorthIt) {
  const Graph graph = attention();
  EXPECT_THAT(chunkings(graph, find_wide_regions(graph), {{"n", 24}}), IsEmpty());
}

TEST(QueryBlocks, TheGraphReadsBackFromItsText) {
  Graph graph = attention();
  const std::vector<Record> records{chunk_queries_record(graph, 1, 32)};
  ASSERT_THAT(replay(graph, records), IsEmpty());
  EXPECT_EQ(std::ranges::count(graph.nodes, ops::kChunked, &Node::op), 2);
  EXPECT_EQ(to_text(parse_graph(to_text(graph))), to_text(graph));
}

TEST(QueryBlocks, WhatPreventsThemIsNamed) {
  const auto reasons = [](const Graph& graph) {
    return unchunked_regions(graph, find_wide_regions(graph), complete_bindings(graph), 0);
  };
  EXPECT_THAT(reasons(attention("%m, -1", "%m, 1")), ElementsAre(HasSubstr("%p = aten._softmax")));
  EXPECT_THAT(reasons(attention("output %o", "output %o\noutput %p")),
              ElementsAre(HasSubstr("the model returns")));
}

TEST(QueryBlocks, ARecordForAnyOtherNodeIsSkipped) {
  const Graph whole = attention();
  for (const NodeId n : {0, 2, 3, 7, 9}) {
    Graph graph = whole;
    const std::vector<Record> records{chunk_queries_record(graph, n, 32)};
    EXPECT_EQ(replay(graph, records).size(), 1U);
    EXPECT_EQ(to_text(graph), to_text(whole));
  }
}

}  // namespace
}  // namespace lowtide
