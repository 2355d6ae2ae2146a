#include "recompute/rewrite/adapters.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/actions/replay.h"
#include "core/ir/simplify.h"
#include "core/schedule/program.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

// The layer is square, so that its input has the layout of its result.
Graph adapted_layer(const std::string& ending = "output %y") {
  return parse_graph(R"(lowtide 1
input %in: bfloat16[32, 64]
input %w: bfloat16[64, 64] parameter
input %a: bfloat16[64, 8] parameter
input %b: bfloat16[8, 64] parameter
%x: bfloat16[32, 64] = aten.tanh.default(%in)
%base: bfloat16[32, 64] = aten.mm.default(%x, %w)
%full: float32[32, 64] = aten._to_copy.default(%x, "float32")
%again: bfloat16[32, 64] = aten._to_copy.default(%full, "bfloat16")
%h: bfloat16[32, 8] = aten.mm.default(%again, %a)
%t: bfloat16[32, 64] = aten.mm.default(%h, %b)
%s: bfloat16[32, 64] = aten.mul.Tensor(%t, 2.0)
%y: bfloat16[32, 64] = aten.add.Tensor(%base, %s, 1)
)" + ending);
}

Graph with_adapter_passes(Graph graph) {
  for (const Pass& find : adapter_passes({})) {
    EXPECT_THAT(replay(graph, find(graph)), testing::IsEmpty());
  }
  return graph;
}

TEST(Adapters, LeaveOnlyProductsAndOverwriteNoFactor) {
  const Graph graph = with_adapter_passes(adapted_layer());
  std::vector<std::string> kernels;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (!graph.is_view(n)) kernels.push_back(graph.nodes[n].op);
  }
  EXPECT_THAT(kernels, testing::ElementsAre("aten.tanh.default", "aten.mm.default",
                                            "aten.mm.default", "aten.addmm.default"));
  EXPECT_THAT(to_text(graph), testing::HasSubstr("%x, %w, 2.0, 1)"));
  const auto sum = std::ranges::find(graph.nodes, "aten.addmm.default", &Node::op);
  EXPECT_THAT(reusable_operands(graph, *sum), testing::ElementsAre(0));
}

TEST(Adapters, LeaveWhatTheCallerCanReach) {
  EXPECT_THAT(find_cast_round_trips(adapted_layer("output %y\noutput %x")), testing::IsEmpty());
  EXPECT_THAT(find_adapter_sums(adapted_layer("output %y\noutput %base")), testing::IsEmpty());
}

TEST(Adapters, SkipRecordsThatNameOtherNodes) {
  for (const char* action : {"drop_cast", "scale_results", "fold_sum", "narrow_product"}) {
    Graph graph = adapted_layer();
    mark_pointwise(graph);
    const std::string before = to_text(graph);
    const std::vector<Record> records{{action, {}},    {action, {"full"}},   {action, {"s"}},
                                      {action, {"t"}}, {action, {"y", "h"}}, {action, {"gone"}}};
    EXPECT_EQ(replay(graph, records).size(), records.size()) << action;
    EXPECT_EQ(to_text(graph), before) << action;
  }
}

}  // namespace
}  // namespace lowtide
