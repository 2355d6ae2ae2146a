#include "recompute/step/step_planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>
#include <thread>

#include "recompute/cost/roofline.h"
#include "recompute/step/budget_policy.h"
#include "recompute/step/forecast.h"
#include "tests/cpp/recompute/test_models.h"

namespace lowtide {
namespace {

// The roofline's times, but a chunked loop takes `loop_factor` times as long.
class InventedCosts final : public CostSource {
 public:
  explicit InventedCosts(double loop_factor = 1) : loop_factor_(loop_factor) {}

  Measurements measure(const Variant& variant, const Bindings& sizes) override {
    measured.push_back(&variant);
    largest_measured = std::max(largest_measured, variant.largest_step(sizes));
    const Graph& graph = variant.graph();
    Measurements all;
    for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
      if (graph.is_view(n)) continue;
      const double seconds = Roofline::assumed(true).seconds(work_of(graph, n, sizes));
      all[n] = {seconds * (graph.nodes[n].op == ops::kChunked ? loop_factor_ : 1),
                graph.nodes[n].scratch.evaluate_integer(sizes)};
    }
    return all;
  }
  void poll() override { ++polls; }

  std::vector<const Variant*> measured;
  Bytes largest_measured = 0;
  int polls = 0;

 private:
  double loop_factor_;
};

const PipelineOptions kWithBudget{.has_budget = true};

// A chain of `length` ops whose results backward all reads.
Graph saved_chain(int length) {
  std::string forward;
  std::string backward = concat("  %g", length, ": float32[n, 64] = lowtide.tangent(0, None)\n");
  for (int i = 1; i <= length; ++i) {
    const int back = length + 1 - i;
    forward += concat("  %x", i, ": float32[n, 64] = aten.tanh.default(%x", i - 1, ")\n");
    backward += concat("  %g", back - 1, ": float32[n, 64] = aten.tanh_backward.default(%g", back,
                       ", %x", back, ")\n");
  }
  return parse_graph(concat(
      "lowtide 1\nsymbol n = 1024\ninput %n: scalar\ninput %x0: float32[n, 64]\nforward\n", forward,
      "backward\n", backward, "  lowtide.gradient(1, %g0)\noutput %x", length, "\n"));
}

const PipelineOptions kUnfused{.has_budget = true, .exact = true};

TEST(StepPlanner, ChunksWithRoomToSpareOnlyIfThatIsFaster) {
  for (const double factor : {0.25, 4.0}) {
    StepPlanner planner(parse_graph(test::kHead), kWithBudget);
    InventedCosts costs(factor);
    const PlannedCall call =
        planner.plan(planner.plain_request(), Goal::fit(Bytes{1} << 40), costs);
    EXPECT_EQ(!call.variant->chunks.empty(), factor < 1);
  }
}

TEST(StepPlanner, ALargerBudgetIsNeverMuchSlower) {
  for (const double factor : {0.25, 0.9, 1.0, 1.1, 4.0}) {
    double fastest = HUGE_VAL;
    for (Bytes budget = Bytes{1} << 20; budget < Bytes{1} << 28; budget += budget / 2) {
      StepPlanner planner(parse_graph(test::kHead), kWithBudget);
      InventedCosts costs(factor);
      const PlannedCall call = planner.plan(planner.plain_request(), Goal::fit(budget), costs);
      if (call.peak > budget) continue;
      EXPECT_LE(call.seconds, 1.02 * fastest) << factor << ' ' << budget;
      EXPECT_LE(costs.largest_measured, budget);
      fastest = std::min(fastest, call.seconds);
    }
    EXPECT_LT(fastest, HUGE_VAL);
  }
}

TEST(StepPlanner, EachPointOfTheCurveIsWhatItsBudgetGives) {
  for (const Graph& graph : {saved_chain(12), parse_graph(test::kHead)}) {
    CostSource roofline;
    StepPlanner planner(graph, kWithBudget);
    const std::vector<PlannedCall> curve = planner.curve(planner.plain_request(), 8, roofline);
    const std::vector<StepForecast> estimated = forecast_curve(graph, kWithBudget, 8);
    ASSERT_EQ(estimated.size(), curve.size());
    for (std::size_t i = 0; i < curve.size(); ++i) {
      EXPECT_EQ(estimated[i].peak, curve[i].peak);
      EXPECT_TRUE(i == 0 ||
                  (curve[i].peak > curve[i - 1].peak && curve[i].seconds < curve[i - 1].seconds));
      StepPlanner fresh(graph, kWithBudget);
      const PlannedCall call =
          fresh.plan(fresh.plain_request(), Goal::fit(curve[i].peak), roofline);
      EXPECT_EQ(call.variant->chunks, curve[i].variant->chunks);
      EXPECT_EQ(call.plan->schedule, curve[i].plan->schedule);
    }
  }
}

TEST(StepPlanner, RaggedSizesKeepTheGoalWithFewSchedules) {
  StepPlanner planner(saved_chain(24), kUnfused);
  InventedCosts costs;
  const Goal goal = Goal::fit(Bytes{10} * 1024 * 64 * 4);
  std::set<const LoweredPlan*> schedules;
  std::mt19937 random(0);  // NOLINT(cert-msc51-cpp,bugprone-random-generator-seed)
  for (int call = 0; call < 200; ++call) {
    const std::int64_t rows = std::uniform_int_distribution(500, 1024)(random);
    const Request request = planner.plain_request({{"n", rows}});
    const PlannedCall planned = planner.plan(request, goal, costs);
    EXPECT_TRUE(goal.is_met_by(planned.peak));
    EXPECT_EQ(planned.peak,
              simulate(planned.graph(), planned.plan->program, request.sizes, request.usage).peak);
    schedules.insert(planned.plan.get());
  }
  EXPECT_LE(schedules.size(), 10);
  EXPECT_LE(costs.measured.size(), 2);
}

TEST(StepPlanner, ALargeGraphRunsASafeScheduleWhileABetterOneIsSearchedFor) {
  constexpr int kLength = StepPlanner::kMostRunsToWaitFor / 2 + 10;
  StepPlanner planner(saved_chain(kLength), kUnfused);
  InventedCosts costs;
  const Goal goal = Goal::fit(Bytes{kLength} / 2 * 1024 * 64 * 4);
  const PlannedCall tight = planner.plan(planner.plain_request(), goal, costs);

  const Request shorter = planner.plain_request({{"n", std::int64_t{600}}});
  costs.polls = 0;
  const PlannedCall safe = planner.plan(shorter, goal, costs);
  EXPECT_EQ(safe.plan, tight.plan);
  PlannedCall better = safe;
  while (better.plan == safe.plan) {
    std::this_thread::yield();
    better = planner.plan(shorter, goal, costs);
  }
  EXPECT_EQ(costs.polls, 0);
  EXPECT_LT(better.seconds, safe.seconds);
  EXPECT_TRUE(goal.is_met_by(better.peak));
}

TEST(BudgetPolicy, RefusesWithAMinimumThatWorks) {
  const auto plan_within = [](Bytes bytes) {
    StepPlanner planner(parse_graph(test::kHead), kWithBudget);
    BudgetState budget({MemoryBudget::Kind::kBytes, static_cast<double>(bytes)});
    std::vector<std::string> warnings;
    BudgetPolicy policy(planner, budget, warnings);
    InventedCosts costs;
    const Request request = planner.plain_request();
    return policy.plan(request, policy.limit_for(request, costs), false, costs).peak;
  };
  try {
    plan_within(1000);
    FAIL();
  } catch (const BudgetError& error) {
    EXPECT_THAT(error.what(), testing::HasSubstr("KiB"));
    EXPECT_LE(plan_within(error.minimum_bytes()), error.minimum_bytes());
    EXPECT_THROW(plan_within(error.minimum_bytes() - 1), BudgetError);
  }
}

}  // namespace
}  // namespace lowtide
