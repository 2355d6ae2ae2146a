#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <map>
#include <random>
#include <set>

#include "core/ir/dataflow.h"
#include "core/text/graph_text.h"
#include "recompute/budget/budget_planner.h"
#include "recompute/offload/levels.h"
#include "recompute/offload/link_model.h"
#include "recompute/step/residency.h"

namespace lowtide {
namespace {

constexpr Bytes kWeightBytes = Bytes{4} << 20;

// Products with square weights, one after the other. Input i + 1 is the weight of layer i.
Graph weight_chain(int layers, int rows, bool is_trained) {
  const std::string type = concat(": float32[", rows, ", 1024] = ");
  std::string text = concat("lowtide 1\ninput %x0: float32[", rows, ", 1024]\n");
  std::string forward = "forward\n";
  std::string backward = concat("backward\n%g", layers, type, "lowtide.tangent(0, None)\n");
  for (int i = 0; i < layers; ++i) {
    const int back = layers - 1 - i;
    text += concat("input %w", i, ": float32[1024, 1024] parameter \"w", i, "\"\n");
    forward += concat("%x", i + 1, type, "aten.mm.default(%x", i, ", %w", i, ")\n");
    backward += concat("%g", back, type, "aten.mm.default(%g", back + 1, ", %w", back, ")\n");
    if (!is_trained) continue;
    backward += concat("%t", back, ": float32[1024, ", rows, "] strides[1, 1024] view %x", back,
                       " = aten.t.default(%x", back, ")\n%d", back,
                       ": float32[1024, 1024] = aten.mm.default(%t", back, ", %g", back + 1,
                       ")\nlowtide.gradient(", back + 1, ", %d", back, ")\n");
  }
  return parse_graph(
      concat(text, forward, backward, "lowtide.gradient(0, %g0)\noutput %x", layers, '\n'));
}

// Each op takes a second, and a weight takes `copy_seconds` on the link.
struct StreamedChain {
  StreamedChain(int layers, int rows, bool is_trained, double copy_seconds, Bytes host = 0)
      : graph(weight_chain(layers, rows, is_trained)),
        usage(default_usage(graph)),
        costs{.seconds = std::vector<double>(graph.nodes.size(), 1),
              .link = {host, kWeightBytes / copy_seconds, kWeightBytes / copy_seconds}} {
    usage.streamed.assign(graph.inputs.size(), true);
    usage.streamed[0] = false;
    for (std::size_t n = 0; n < graph.nodes.size(); ++n) {
      if (graph.nodes[n].op != "aten.mm.default") costs.seconds[n] = 0;
    }
  }
  [[nodiscard]] BudgetPlanner planner() const { return {graph, {}, usage, costs}; }

  Graph graph;
  Usage usage;
  CostTable costs;
};

// Follows a schedule run by run, with a set of what is on the device. Gives the peak, and fails if
// a run reads what is away.
Bytes naive_streamed_peak(const Graph& graph, const Schedule& schedule) {
  const Dataflow flow(graph);
  const auto is_read_again = [&](ValueId v, std::size_t from) {
    for (; from < schedule.runs.size(); ++from) {
      if (std::ranges::count(flow.reads[schedule.runs[from]], v) > 0) return true;
      if (std::ranges::count(flow.writes[schedule.runs[from]], v) > 0) return false;
    }
    return false;
  };
  const auto size = [&](ValueId v) { return graph.values[v].bytes.evaluate_integer({}); };
  std::set<ValueId> present;
  Bytes peak = 0;
  for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
    const NodeId n = schedule.runs[at];
    Bytes level = 0;
    for (const Transfer& transfer : schedule.transfers) {
      if (schedule.sends_gradient(transfer)) {
        level += transfer.store <= at && at < transfer.release ? size(transfer.storage) : 0;
      } else if (transfer.release == at) {
        present.erase(transfer.storage);
      }
    }
    for (const Transfer& transfer : schedule.transfers) {
      if (transfer.fetch == at) present.insert(transfer.storage);
    }
    for (const ValueId v : flow.reads[n]) {
      EXPECT_TRUE(present.contains(v) || v == graph.inputs[0].value) << graph.describe(n);
    }
    present.insert(flow.writes[n].begin(), flow.writes[n].end());
    for (const ValueId v : present) level += size(v);
    peak = std::max(peak, level);
    std::erase_if(present,
                  [&](ValueId v) { return !flow.returned[v] && !is_read_again(v, at + 1); });
  }
  return peak;
}

TEST(Streaming, EveryPlanHasEachTensorThereWhenItIsRead) {
  std::mt19937 dice(0);
  for (int trial = 0; trial < 24; ++trial) {
    SCOPED_TRACE(trial);
    const StreamedChain chain(3 + static_cast<int>(dice() % 10), 256 << dice() % 4, trial % 2 == 0,
                              0.125 * (1 << dice() % 6), trial % 3 == 0 ? 0 : 40 * kWeightBytes);
    BudgetPlanner planner = chain.planner();
    const Bytes least = planner.smallest().peak;
    for (const Bytes budget : {least, least + kWeightBytes, 2 * least, 8 * least}) {
      const BudgetPlan plan = planner.plan(budget);
      const Program program = lower(chain.graph, plan.schedule);
      ASSERT_EQ(plan.peak, simulate(chain.graph, program, {}, chain.usage).peak);
      ASSERT_EQ(plan.peak, naive_streamed_peak(chain.graph, plan.schedule));
      ASSERT_LE(plan.peak, budget);
    }
  }
}

TEST(Streaming, FetchesHideBehindKernelsAndTheFloorIsOneWeight) {
  const StreamedChain chain(16, 16, false, 0.5);
  BudgetPlanner planner = chain.planner();
  // Only the first fetch of each pass is waited for, and kernels are 2% slower beside a copy.
  EXPECT_NEAR(planner.plan(3 * kWeightBytes).seconds, 32 + (2 * 0.5) + (0.02 * 16), 1e-9);
  EXPECT_LT(planner.smallest().peak, kWeightBytes * 9 / 8);
  EXPECT_NEAR(planner.smallest().seconds, 32 + 16 + (0.02 * 16), 1e-9);
}

TEST(Streaming, GradientsLeaveWhileWeightsArrive) {
  const StreamedChain chain(16, 16, true, 0.7);
  const BudgetPlan plan = chain.planner().plan(6 * kWeightBytes);
  EXPECT_EQ(lower(chain.graph, plan.schedule).sends.size(), 16U);
  // The first two fetches and the last gradient cannot be hidden.
  EXPECT_NEAR(plan.seconds, 48 + (3 * 0.7) + (0.02 * 48 * 0.7), 1e-9);
}

TEST(Streaming, EachDirectionOfTheLinkHasItsOwnQueue) {
  const Link link{.store_rate = 1, .fetch_rate = 1};
  const std::vector<double> times{0, 0};
  const auto seconds = [&](std::vector<LinkTask> tasks) {
    return link_seconds(link, times, tasks);
  };
  EXPECT_NEAR(seconds({{true, 5, 0, 1}, {false, 5, 0, 1}}), 5.2, 1e-9);
  EXPECT_NEAR(seconds({{true, 5, 0, 1}, {true, 5, 0, 1}}), 10.2, 1e-9);
}

TEST(Levels, AgreeWithAPlainVector) {
  std::mt19937 dice(0);
  std::vector<Bytes> plain(300, 7);
  Levels levels(plain);
  for (int i = 0; i < 500; ++i) {
    const std::size_t begin = dice() % plain.size();
    const std::size_t end = begin + 1 + (dice() % (plain.size() - begin));
    const std::span range = std::span(plain).subspan(begin, end - begin);
    ASSERT_EQ(levels.highest(begin, end), std::ranges::max(range));
    const auto bytes =
        static_cast<Bytes>(dice() % 100) - std::min<Bytes>(std::ranges::min(range), 50);
    levels.add(begin, end, bytes);
    for (Bytes& level : range) level += bytes;
  }
}

Residency residency_of(int rows, bool is_trained, Bytes room, Limit limit = {}) {
  StepPlanner planner(weight_chain(16, rows, is_trained), {.has_budget = true, .exact = true});
  ResidencyProblem problem{.movable = std::vector<bool>(17, true), .room = room, .limit = limit};
  problem.movable[0] = false;
  CostSource costs;
  return choose_residency(planner, planner.plain_request(), problem, costs);
}

TEST(Residency, WeightsStayAsFarAsTheRoomGoes) {
  const auto streamed = [](bool is_trained, int weights_of_room) {
    return std::ranges::count(residency_of(16, is_trained, weights_of_room * kWeightBytes).streamed,
                              true);
  };
  EXPECT_EQ(streamed(false, 17), 0);
  EXPECT_THAT(streamed(false, 12), testing::AllOf(testing::Gt(4), testing::Lt(10)));
  EXPECT_EQ(streamed(false, 2), 16);
  // A trained weight brings its gradient and two moments along.
  EXPECT_EQ(streamed(true, 68), 0);
  EXPECT_GE(streamed(true, 32), 9);
}

TEST(Residency, ARefusalSaysHowMuchIsMissing) {
  const Residency refused = residency_of(16, false, kWeightBytes / 2);
  EXPECT_THAT(refused.cause, testing::HasSubstr("a copy of w"));
  EXPECT_EQ(residency_of(16, false, (kWeightBytes / 2) + refused.missing).missing, 0);
  EXPECT_THROW(residency_of(16, false, 8 * kWeightBytes, {Goal::fit(1000), 1000}), BudgetError);
}

}  // namespace
}  // namespace lowtide
