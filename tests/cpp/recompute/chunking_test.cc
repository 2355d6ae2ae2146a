#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>

#include "core/actions/chunk/chunk.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/actions/pad_product.h"
#include "core/actions/replay.h"
#include "core/schedule/simulate.h"
#include "core/text/graph_text.h"
#include "recompute/chunking/chunk_sizes.h"
#include "recompute/step/pipeline.h"
#include "tests/cpp/recompute/test_models.h"

namespace lowtide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::IsEmpty;

Graph head(const std::string& from = "", const std::string& to = "") {
  std::string text(test::kHead);
  for (auto at = text.find(from); !from.empty() && at != std::string::npos;
       at = text.find(from, at + to.size())) {
    text.replace(at, from.size(), to);
  }
  return simplified(parse_graph(text));
}

std::vector<std::vector<Record>> chunkings_of(const Graph& graph, std::int64_t rows = 1024) {
  return chunkings(graph, find_wide_regions(graph), {{"n", rows}});
}

Bytes peak_of(const Graph& graph) {
  const Bindings sizes = complete_bindings(graph);
  std::vector<Bytes> scratch;
  scratch.reserve(graph.nodes.size());
  for (const Node& node : graph.nodes) scratch.push_back(node.scratch.evaluate_integer(sizes));
  return simulate(graph, lower(graph, captured_schedule(graph)), sizes, default_usage(graph),
                  scratch)
      .peak;
}

std::vector<Phase> loops_of(const Graph& graph) {
  std::vector<Phase> phases;
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kChunked && ChunkedNode::of(node).mode == ChunkedNode::Mode::kRun) {
      phases.push_back(node.phase);
      EXPECT_NE(ChunkedNode::of(node).mask, kNone);
    }
  }
  return phases;
}

TEST(Chunking, EachRungIsSmaller) {
  const Graph whole = head();
  Bytes last = peak_of(whole);
  std::vector<std::string> rows;
  for (const std::vector<Record>& chunking : chunkings_of(whole)) {
    Graph graph = whole;
    EXPECT_THAT(replay(graph, chunking), IsEmpty());
    EXPECT_LT(peak_of(graph), last);
    last = peak_of(graph);
    rows.push_back(chunking.at(0).parameters.at("rows"));
  }
  // A chunk of 8 rows is 128 KiB, and the weight and the rows that it multiplies are 320 KiB.
  EXPECT_THAT(rows, ElementsAre("128", "32", "8"));
  EXPECT_THAT(chunkings_of(whole, 4), IsEmpty());
}

TEST(Chunking, TheLogitsBecomeLazy) {
  Graph graph = head();
  replay(graph, chunkings_of(graph).front());
  const std::vector<LazyOutputSpec> lazy = lazy_outputs(graph);
  ASSERT_EQ(lazy.size(), 1);
  EXPECT_EQ(lazy[0].output, 1);
  EXPECT_THAT(lazy[0].ports, ElementsAre(2, 3));
  EXPECT_TRUE(ChunkedNode::of(graph.nodes[lazy[0].pullback]).partial);
}

TEST(Chunking, BackwardRunsEarlyUnlessItCouldUnderflow) {
  Graph wide = head();
  replay(wide, chunkings_of(wide).front());
  EXPECT_THAT(loops_of(wide), ElementsAre(Phase::kForward));
  Graph narrow = head("float32", "float16");
  replay(narrow, chunkings_of(narrow).front());
  EXPECT_THAT(loops_of(narrow), ElementsAre(Phase::kForward, Phase::kBackward));
}

TEST(Chunking, APaddedHeadIsChunkedToo) {
  Graph graph = head("4096", "4099");
  std::vector<Record> padding;
  for (const auto& [node, size] : {std::pair("z", "n"), {"gw", "m"}, {"gx", "k"}}) {
    padding.push_back({std::string(kPadProductAction), {node}, {{"sizes", size}}});
  }
  ASSERT_THAT(replay(graph, padding), IsEmpty());
  ASSERT_EQ(find_wide_regions(graph).at(0).refusal, "");
  const Optimized optimized =
      optimize(graph, {.has_budget = true, .chunks = chunkings_of(graph).back()});
  EXPECT_THAT(optimized.warnings, IsEmpty());
  EXPECT_THAT(loops_of(optimized.graph), ElementsAre(Phase::kForward));
  EXPECT_LT(peak_of(optimized.graph), peak_of(graph) / 10);
}

TEST(Chunking, TheRecordsAloneGiveTheFusedLoops) {
  Graph graph = head();
  const Optimized optimized =
      optimize(graph, {.has_budget = true, .chunks = chunkings_of(graph).back()});
  EXPECT_THAT(replay(graph, optimized.records), IsEmpty());
  EXPECT_THAT(to_text(graph), HasSubstr("lowtide.fused"));
  EXPECT_EQ(to_text(graph), to_text(optimized.graph));
  EXPECT_EQ(to_text(parse_graph(to_text(graph))), to_text(graph));
}

TEST(Chunking, ASoftmaxAcrossRowsIsRefusedWithItsReason) {
  const Graph graph = head("%z, 1, false", "%z, 0, false");
  EXPECT_THAT(chunkings_of(graph), IsEmpty());
  EXPECT_THAT(unchunked_regions(graph, find_wide_regions(graph), complete_bindings(graph), 0),
              testing::ElementsAre(HasSubstr(
                  "%p = aten._log_softmax.default is not known to treat rows independently")));
}

TEST(Chunking, ARecordThatDoesNotFitIsSkippedAndChangesNothing) {
  const Record good = chunkings_of(head()).front().front();
  const auto reason = [](Graph graph, const Record& record) {
    const std::string before = to_text(graph);
    const std::vector<SkippedRecord> skipped = replay(graph, std::span(&record, 1));
    EXPECT_EQ(to_text(graph), before);
    return skipped.empty() ? "" : skipped.front().reason;
  };
  const auto with_nodes = [&](std::vector<std::string> nodes) {
    return Record{good.action, std::move(nodes), good.parameters};
  };
  for (const char* rows : {"", "0", "-4", "8x", "99999999999999999999"}) {
    Record record = good;
    record.parameters["rows"] = rows;
    EXPECT_THAT(reason(head(), record), HasSubstr("positive integer"));
  }
  EXPECT_THAT(reason(head(), with_nodes({"z", "lost"})), HasSubstr("is gone"));
  EXPECT_THAT(reason(head(), with_nodes({"p", "z"})), HasSubstr("not a matrix product"));
  EXPECT_THAT(reason(head(), with_nodes({"z", "loss"})), HasSubstr("halfway"));
  EXPECT_THAT(reason(head("float32", "float16"), good), HasSubstr("cannot run early"));
}

// Records also come from files.
TEST(Chunking, AnyChoiceOfNodesGivesAValidGraphOrAReason) {
  const Graph whole = head();
  const std::vector<std::string> names{"p", "loss", "g", "gp", "share", "gz", "gzt", "gw", "gx"};
  int applied = 0;
  for (unsigned chosen = 0; chosen < 1U << names.size(); ++chosen) {
    Record record{"chunk", {"z"}, {{"rows", "8"}}};
    for (std::size_t i = 0; i < names.size(); ++i) {
      if ((chosen >> i & 1U) != 0) record.nodes.push_back(names[i]);
    }
    Graph graph = whole;
    applied += static_cast<int>(replay(graph, std::span(&record, 1)).empty());
  }
  EXPECT_GT(applied, 0);
}

}  // namespace
}  // namespace lowtide
