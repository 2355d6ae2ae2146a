#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "core/actions/chunk/chunk.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/actions/replay.h"
#include "core/schedule/program.h"
#include "core/text/graph_text.h"
#include "recompute/chunking/chunk_sizes.h"
#include "recompute/step/pipeline.h"

namespace lowtide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

constexpr std::int64_t kLongLength = 8192;

// A scaled input, two projections that an op over all the rows joins, and two residual blocks.
constexpr std::string_view kRowWiseLayer = R"(lowtide 1
symbol n = 64
input %n: scalar
input %x: float32[1, n, 48]
input %w: float32[48, 48]
input %u: float32[48, 48]
forward
  %s: float32[1, n, 48] = aten.mul.Tensor(%x, 2) {call=1}
  %rows: float32[n, 48] view %s = aten.view.default(%s, [n, 48]) {call=2}
  %q: float32[n, 48] = aten.mm.default(%rows, %w) {call=2}
  %k: float32[n, 48] = aten.mm.default(%rows, %u) {call=3}
  %mixed: float32[n, 48] = aten.cumsum.default(%k, 0, None) {call=4}
  %o: float32[n, 48] = aten.add.Tensor(%q, %mixed, 1) {call=5}
  %a: float32[n, 48] = aten.mm.default(%o, %w) {call=6}
  %first: float32[n, 48] = aten.add.Tensor(%o, %a, 1) {call=7}
  %t: float32[n, 48] = aten.tanh.default(%first) {call=8}
  %b: float32[n, 48] = aten.mm.default(%t, %u) {call=9}
  %y: float32[n, 48] = aten.add.Tensor(%first, %b, 1) {call=10}
output %y
)";

constexpr std::string_view kTwoProjections = R"(lowtide 1
symbol n = 64
input %n: scalar
input %x: float32[1, n, 48]
input %w: float32[48, 48]
input %u: float32[48, 48]
forward
  %s: float32[1, n, 48] = aten.mul.Tensor(%x, 2) {call=1}
  %rows: float32[n, 48] view %s = aten.view.default(%s, [n, 48]) {call=2}
  %q: float32[n, 48] = aten.mm.default(%rows, %w) {call=2}
  %k: float32[n, 48] = aten.mm.default(%rows, %u) {call=3}
  %y: float32[n, 48] = aten.mixing.default(%q, %k) {call=4}
backward
  %g: float32[n, 48] = lowtide.tangent(0, None)
  %gq: float32[n, 48], %gk: float32[n, 48] = aten.mixing_backward.default(%g) {call=4}
  %columns: float32[48, n] strides[1, 48] view %s = aten.t.default(%rows) {call=3}
  %gu: float32[48, 48] = aten.mm.default(%columns, %gk) {call=3}
  lowtide.gradient(3, %gu)
  %gw: float32[48, 48] = aten.mm.default(%columns, %gq) {call=2}
  lowtide.gradient(2, %gw)
output %y
)";

constexpr std::string_view kFusedKernel = R"(lowtide 1
symbol n = 64
input %n: scalar
input %q: float32[1, 32, n, 8]
input %k: float32[1, 16, n, 8]
input %v: float32[1, 16, n, 8]
input %mask: float32[1, 32, 1, n]
forward
  %o: float32[1, 32, n, 8], %sums: float32[1, 32, n] = aten._scaled_dot_product_flash_attention_for_cpu.default(%q, %k, %v, 0.0, true, None, None)
  %y: float32[1, 32, n, 8] = aten.neg.default(%o)
backward
  %g: float32[1, 32, n, 8] = lowtide.tangent(0, None)
  %gq: float32[1, 32, n, 8], %gk: float32[1, 16, n, 8], %gv: float32[1, 16, n, 8] = aten._scaled_dot_product_flash_attention_for_cpu_backward.default(%g, %q, %k, %v, %o, %sums, 0.0, true, None, None)
  lowtide.gradient(1, %gq)
  lowtide.gradient(2, %gk)
  lowtide.gradient(3, %gv)
output %y
)";

Graph edited(std::string_view model, const std::string& from = "", const std::string& to = "") {
  std::string text(model);
  for (auto at = text.find(from); !from.empty() && at != std::string::npos;
       at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return simplified(parse_graph(text));
}

std::vector<Record> finest(const Graph& graph, std::int64_t length = kLongLength,
                           const std::set<std::string>& kept = {}) {
  const auto all = chunkings(graph, find_wide_regions(graph, kept), {{"n", length}});
  return all.empty() ? std::vector<Record>() : all.back();
}

std::vector<std::string> members(const std::vector<Record>& records) {
  std::vector<std::string> lists;
  for (const Record& record : records) {
    std::string& names = lists.emplace_back();
    for (const std::string& name : record.nodes) names += (names.empty() ? "" : " ") + name;
  }
  return lists;
}

std::string skip_reason(Graph graph, const Record& record) {
  const std::string before = to_text(graph);
  const std::vector<SkippedRecord> skipped = replay(graph, std::span(&record, 1));
  if (skipped.empty()) return "";
  EXPECT_EQ(to_text(graph), before);
  return skipped.front().reason;
}

TEST(LongContext, AnOrdinaryLengthGetsNoFurtherVariants) {
  EXPECT_THAT(finest(edited(kRowWiseLayer), 4096), IsEmpty());
  EXPECT_THAT(finest(edited(kFusedKernel), 4096), IsEmpty());
  // The length must also be four times the width.
  const Graph wide = edited(kRowWiseLayer, "48", "4096");
  EXPECT_THAT(finest(wide, 16383), IsEmpty());
  EXPECT_EQ(finest(wide, 16384).size(), 3U);
}

TEST(LongContext, StretchesEndAtAMixingOpAndAtTheResidualStream) {
  Graph graph = edited(kRowWiseLayer);
  const std::vector<Record> records = finest(graph);
  EXPECT_THAT(members(records), ElementsAre("q s k", "a o first", "b t y"));
  EXPECT_THAT(replay(graph, records), IsEmpty());
  EXPECT_EQ(std::ranges::count(graph.nodes, ops::kChunked, &Node::op), 3);
}

TEST(LongContext, AStretchHidesNothingThatThePlanKeeps) {
  EXPECT_THAT(members(finest(edited(kRowWiseLayer), kLongLength, {"t", "first"})),
              ElementsAre("q s k", "a o first"));
}

TEST(LongContext, GradientsThatAreAbsentTogetherShareALoop) {
  Graph graph = edited(kTwoProjections);
  const std::vector<Record> records = finest(graph);
  ASSERT_THAT(members(records), ElementsAre("q s k gu gw"));
  EXPECT_THAT(replay(graph, records), IsEmpty());

  // A Function may give None for either.
  const Graph opaque = edited(kTwoProjections, "aten.mixing_backward.default(%g)",
                              "lowtide.python_backward(0, [%g])");
  EXPECT_THAT(finest(opaque), IsEmpty());
  EXPECT_THAT(skip_reason(opaque, records.front()), HasSubstr("only some of the gradients"));
}

TEST(LongContext, AGroupHasAllTheQueriesOfItsKeys) {
  Graph graph = edited(kFusedKernel);
  ASSERT_THAT(replay(graph, finest(graph)), IsEmpty());
  const Node& node = *std::ranges::find(graph.nodes, ops::kChunked, &Node::op);
  const ChunkedNode loop = ChunkedNode::of(node);
  EXPECT_EQ(loop.rows, 16);
  EXPECT_EQ(loop.chunk_rows, 2);
  std::vector<std::int64_t> heads;
  const Graph& body = node.body->graph;
  heads.reserve(body.inputs.size());
  for (const Input& input : body.inputs) {
    heads.push_back(loop.entries_per_row(body.values[input.value].shape[1]));
  }
  EXPECT_THAT(heads, ElementsAre(2, 2, 1, 1, 2, 2));
  EXPECT_THAT(reusable_operands(graph, node), ElementsAre(0, 4));
  EXPECT_EQ(to_text(parse_graph(to_text(graph))), to_text(graph));
}

TEST(LongContext, TheGradientsOfASingleHeadOfKeysAreSums) {
  Graph graph = edited(kFusedKernel, "16", "1");
  ASSERT_THAT(replay(graph, finest(graph)), IsEmpty());
  const Node& node = *std::ranges::find(graph.nodes, ops::kChunked, &Node::op);
  const ChunkedNode loop = ChunkedNode::of(node);
  const Graph& body = node.body->graph;
  EXPECT_EQ(loop.rows, 32);
  EXPECT_EQ(loop.row_axis(body.values[body.outputs[0].value]), 1);
  EXPECT_EQ(loop.row_axis(body.values[body.outputs[1].value]), kNone);
}

TEST(LongContext, ARecordForAnUnsuitableKernelIsSkipped) {
  const Record good = finest(edited(kFusedKernel)).front();
  const auto reason = [&](const std::string& from, const std::string& to) {
    const Graph graph = edited(kFusedKernel, from, to);
    EXPECT_THAT(finest(graph), IsEmpty());
    return skip_reason(graph, good);
  };
  EXPECT_THAT(reason("0.0", "0.1"), HasSubstr("without dropout"));
  EXPECT_THAT(reason("true, None", "true, %mask"), HasSubstr("a mask for each head"));
  EXPECT_THAT(reason("16", "5"), HasSubstr("no fixed groups"));
  EXPECT_THAT(reason("%o, %sums, 0.0", "%o, None, 0.0"), HasSubstr("no fixed groups"));
  for (const char* name : {"o", "y", "g"}) {
    EXPECT_THAT(skip_reason(edited(kFusedKernel), {good.action, {name}, good.parameters}),
                HasSubstr("is not the backward"));
  }
  EXPECT_THAT(skip_reason(edited(kFusedKernel), {good.action, good.nodes, {{"rows", "0"}}}),
              HasSubstr("positive integer"));
}

}  // namespace
}  // namespace lowtide
