#include "recompute/cost/cost_model.h"

#include <gtest/gtest.h>

#include "core/text/graph_text.h"
#include "recompute/step/memory_budget.h"

namespace lowtide {
namespace {

constexpr std::string_view kLayer = R"(lowtide 1
symbol n = 1024
input %x: float32[n, 256]
input %w: float32[256, 512] parameter
%h: float32[n, 512] = aten.mm.default(%x, %w)
%a: float32[n, 512] = aten.tanh.default(%h)
%b: float32[n, 512] = aten.exp.default(%a)
%c: context bytes 0 = lowtide.python(0, [%b]) {scratch=8*n})";

TEST(Roofline, CountsArithmeticAndTraffic) {
  const Graph graph = parse_graph(kLayer);
  const Work product = work_of(graph, 0, {{"n", 10}});
  EXPECT_EQ(product.flops, 2 * 10 * 256 * 512);
  EXPECT_EQ(product.bytes, 4 * ((10 * 256) + (256 * 512) + (10 * 512)));
  EXPECT_EQ(work_of(graph, 1, {{"n", 10}}).flops, 0);
}

TEST(Roofline, CountsEachRowOfAGroupedProductOnce) {
  const Graph graph = parse_graph(R"(lowtide 1
input %x: bfloat16[96, 16]
input %w: bfloat16[4, 16, 32]
input %gt: bfloat16[32, 96]
input %ends: int32[4]
%rows: bfloat16[96, 32] = aten._grouped_mm.default(%x, %w, %ends, None, None)
%inner: bfloat16[4, 32, 16] = aten._grouped_mm.default(%gt, %x, %ends, None, None)
%columns: bfloat16[16, 96] = aten._grouped_mm.default(%w, %gt, %ends, None, None))");
  for (const NodeId n : {0, 1, 2}) EXPECT_EQ(work_of(graph, n, {}).flops, 2 * 96 * 16 * 32) << n;
}

TEST(CostModel, ScalesMeasurementsAndCalibratesTheRest) {
  const Graph graph = parse_graph(kLayer);
  CostModel model(graph);
  EXPECT_FALSE(model.covers({{"n", 1024}}));
  model.add({{"n", 1024}},
            {{0, {.seconds = 2, .scratch = 1000}}, {1, {.seconds = 1, .scratch = 1000}}});
  EXPECT_TRUE(model.covers({{"n", 600}}));
  EXPECT_FALSE(model.covers({{"n", 4096}}));

  const CostTable half = model.at({{"n", 512}});
  EXPECT_NEAR(half.seconds[0], 1, 1e-3);
  EXPECT_NEAR(half.seconds[2], 0.5, 1e-3);  // exp moves as many bytes as tanh.
  EXPECT_EQ(half.scratch[0], 1000);         // It may be for the weight, which has not shrunk.
  EXPECT_EQ(half.scratch[1], 500);
  EXPECT_EQ(half.scratch[3], 8 * 512);
  EXPECT_EQ(model.at({{"n", 2048}}).scratch[0], 2000);
}

TEST(BudgetState, AShareFollowsTheLargestBatch) {
  BudgetState state({MemoryBudget::Kind::kShare, 0.5});
  for (const auto& [peak, limit] : {std::pair(1000, 500), {100, 500}, {4000, 2000}}) {
    state.note_unoptimized_peak(peak);
    EXPECT_EQ(state.limit().hard, limit);
  }
}

TEST(BudgetState, AutoIgnoresSmallChangesAndForgetsAFailureWhenMemoryComesFree) {
  BudgetState state({MemoryBudget::Kind::kAuto});
  state.set_free_memory(1000);
  const Limit first = state.limit();
  EXPECT_EQ(first.goal.allowance(), 920);
  state.set_free_memory(980);
  EXPECT_EQ(state.limit(), first);
  state.note_out_of_memory(900);
  EXPECT_EQ(state.limit().goal.allowance(), 720);
  state.set_free_memory(2000);
  EXPECT_EQ(state.limit().goal.allowance(), 1840);
}

}  // namespace
}  // namespace lowtide
