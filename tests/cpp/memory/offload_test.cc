#include "recompute/offload/transfer_planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "recompute/budget/budget_planner.h"
#include "recompute/plans/saved_plan.h"
#include "tests/cpp/recompute/test_models.h"

namespace lowtide::test {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::ThrowsMessage;

// Each op takes a second, stashes its 1 KiB argument, and has one op in backward.
Graph offload_chain(int length) {
  ModelBuilder m;
  std::string x = ModelBuilder::kInput;
  for (int i = 0; i < length; ++i) x = m.linear(concat("layer", i), x);
  return m.finish(x);
}

ValueId value_named(const Graph& graph, const std::string& name) {
  return static_cast<ValueId>(std::ranges::find(graph.values, name, &Value::name) -
                              graph.values.begin());
}

CostTable costs_with(const Graph& graph, double rate, Bytes capacity = INT64_MAX) {
  return {.seconds = std::vector<double>(graph.nodes.size(), 1),
          .link = {.capacity = capacity, .store_rate = rate, .fetch_rate = rate}};
}

BudgetPlanner offload_planner(const Graph& graph, CostTable costs,
                              std::vector<Demand> demands = {}) {
  return {graph, complete_bindings(graph), default_usage(graph), std::move(costs),
          std::move(demands)};
}

TEST(Transfers, AStorageIsOffTheDeviceFromReleaseToFetch) {
  const Graph graph = offload_chain(4);  // Runs 0 to 3, the tangent at 4; run 7 reads v0.
  Schedule schedule = captured_schedule(graph);
  const MemoryForecast kept = forecast(graph, schedule);
  schedule.transfers = {{value_named(graph, "v0"), 2, 3, 7}};
  const MemoryForecast away = forecast(graph, schedule);
  EXPECT_EQ(away.peak, kept.peak - kKiB);
  EXPECT_EQ(away.stashed, kept.stashed - kKiB);
  EXPECT_THAT(away.live_at_peak, testing::Not(testing::Contains(value_named(graph, "v0"))));
  schedule.transfers[0].fetch = 5;  // The peak, when two gradients meet all activations.
  EXPECT_EQ(forecast(graph, schedule).peak, kept.peak);
}

TEST(Transfers, TheVerifierRefusesEachRace) {
  const Graph graph = offload_chain(4);
  const ValueId v0 = value_named(graph, "v0");
  const auto refuses = [&](std::vector<Transfer> transfers, const std::string& cause) {
    Schedule schedule = captured_schedule(graph);
    schedule.transfers = std::move(transfers);
    EXPECT_THAT([&] { verify(graph, schedule); }, ThrowsMessage<GraphError>(HasSubstr(cause)));
  };
  refuses({{v0, 0, 0, 7}}, "stored before it is made");
  refuses({{v0, 1, 3, 7}}, "before it is read");
  refuses({{v0, 3, 2, 7}}, "released after it is stored");
  refuses({{v0, 2, 5, 7}}, "in the pass that stores it");
  refuses({{v0, 2, 3, 3}}, "in the pass that reads it");
  refuses({{v0, 2, 3, 2}}, "fetched after it is released");
  refuses({{v0, 2, 3, 8}}, "before it is read");
  refuses({{v0, 2, 3, 7}, {v0, 3, 3, 7}}, "twice");
  refuses({{value_named(graph, "v3"), 4, 4, 4}}, "cannot be offloaded");  // The output.
  refuses({{value_named(graph, "x"), 5, 5, captured_schedule(graph).runs.size()}}, "handed over");
  refuses({{1000, 2, 3, 7}}, "does not exist");
}

TEST(Offload, TakesOnlyWhatTheBudgetNeeds) {
  const Graph graph = offload_chain(32);
  BudgetPlanner planner = offload_planner(graph, costs_with(graph, 2 * kKiB));
  const BudgetPlan all = planner.plan(INT64_MAX);
  EXPECT_EQ(all.schedule, captured_schedule(graph));
  const BudgetPlan plan = planner.plan(all.peak - (5 * kKiB));
  EXPECT_EQ(plan.schedule.runs, all.schedule.runs);
  EXPECT_EQ(plan.schedule.transfers.size(), 5U);
  EXPECT_NEAR(plan.seconds - all.seconds, 0.02 * 5, 1e-9);  // Ten copies of half a second.
}

TEST(Offload, RecomputesWhatASlowLinkCannotHide) {
  const Graph graph = offload_chain(32);
  // A copy takes 4 seconds, so six fit beside the layers that come after their own.
  BudgetPlanner planner = offload_planner(graph, costs_with(graph, kKiB / 4.0));
  const BudgetPlan all = planner.plan(INT64_MAX);
  const BudgetPlan plan = planner.plan(all.peak - (12 * kKiB));
  EXPECT_EQ(plan.schedule.transfers.size(), 6U);
  EXPECT_EQ(recomputed(graph, plan.schedule).size(), 6U);
  EXPECT_NEAR(plan.seconds - all.seconds, 6 + (0.02 * 48), 1e-9);  // Nothing waits.
}

TEST(Offload, StaysWithinTheHostsCapacityAndAboveTheLeastSize) {
  const Graph graph = offload_chain(32);
  const Bytes budget = forecast(graph, captured_schedule(graph)).peak - (8 * kKiB);
  CostTable costs = costs_with(graph, 2 * kKiB, 3 * kKiB);
  EXPECT_EQ(offload_planner(graph, costs).plan(budget).schedule.transfers.size(), 3U);
  costs.link.least_bytes = kKiB + 1;
  EXPECT_THAT(offload_planner(graph, costs).plan(budget).schedule.transfers, IsEmpty());
}

TEST(Offload, GoesBelowTheFloorOfRecomputation) {
  const Graph graph = offload_chain(64);
  EXPECT_LT(offload_planner(graph, costs_with(graph, 2 * kKiB)).smallest().peak,
            offload_planner(graph, costs_with(graph, 0, 0)).smallest().peak);
}

TEST(Offload, LetsKernelsWaitWhereNothingElseFits) {
  const Graph graph = offload_chain(32);
  const std::vector<Demand> kept(graph.values.size(), Demand::kKeep);
  BudgetPlanner planner = offload_planner(graph, costs_with(graph, kKiB / 2.0), kept);
  const BudgetPlan all = planner.plan(INT64_MAX);
  // The link hides 16 of the 31 stores at most.
  const BudgetPlan plan = planner.plan(all.peak - (24 * kKiB));
  EXPECT_EQ(plan.schedule.runs, all.schedule.runs);
  EXPECT_GE(plan.seconds - all.seconds, 2 * ((24 * 2) - 32));
}

TEST(Offload, FollowsARuleEvenWhereKernelsMustWait) {
  const Graph graph = offload_chain(16);
  const RecomputeResult asked =
      apply_plan(graph, with_rules(R"({"action": "offload", "module": "layer*"})"));
  EXPECT_THAT(asked.warnings, IsEmpty());
  const BudgetPlan plan =
      offload_planner(graph, costs_with(graph, kKiB / 10.0), asked.demands).plan(5 * kKiB);
  EXPECT_EQ(plan.schedule.transfers.size(), 15U);
  EXPECT_GT(plan.seconds, 2 * 15 * 10);
}

TEST(Offload, ASavedPlanGivesTheSameTransfers) {
  const Graph graph = transformer(4);
  BudgetPlanner planner = offload_planner(graph, costs_with(graph, kKiB / 2.0));
  const Schedule schedule = planner.plan(planner.plan(INT64_MAX).peak / 2).schedule;
  ASSERT_THAT(schedule.transfers, testing::Not(IsEmpty()));
  Plan plan = plan_for(graph, schedule);
  EXPECT_EQ(apply_plan(graph, to_json(plan)).schedule, schedule);
  EXPECT_THAT(apply_plan(transformer(5), to_json(plan)).demands,
              testing::Contains(Demand::kOffload));

  plan.schedule->offload[0].result = 9;
  EXPECT_THAT([&] { apply_plan(graph, to_json(plan)); },
              ThrowsMessage<PlanError>(HasSubstr("result 9")));
}

TEST(Stepping, AGradientLastsUntilItsWeightHasBeenRead) {
  const Graph graph = parse_graph(R"(lowtide 1
input %w: float32[256] parameter "w"
input %x: float32[1024]
forward
%y: float32[1] = aten.sum.default(%w)
backward
%t: float32[1] = lowtide.tangent(0, None)
%g: float32[256] = aten.mul.Tensor(%t, %t)
lowtide.gradient(0, %g)
%h: float32[512] = aten.mul.Tensor(%t, %w)
%i: float32[1024] = aten.mul.Tensor(%h, %h)
lowtide.gradient(1, %i)
output %y
)");
  const auto peak = [&](Stepping stepping) {
    const Usage usage = default_usage(graph, std::move(stepping));
    return simulate(graph, lower(graph, captured_schedule(graph)), {}, usage).peak;
  };
  EXPECT_EQ(peak({}), 4 + (7 * kKiB));
  EXPECT_EQ(peak({.inputs = {true, false}}), 4 + (6 * kKiB));
  // The optimizer runs beside %g and %h.
  EXPECT_EQ(peak({.inputs = {true, false}, .workspace = 8}), 8 + (11 * kKiB));
}

}  // namespace
}  // namespace lowtide::test
