#include "recompute/budget/budget_planner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <limits>

#include "recompute/budget/frontier.h"
#include "recompute/budget/graph_problem.h"
#include "recompute/budget/reorder.h"
#include "recompute/select/scheduler.h"
#include "tests/cpp/budget/naive.h"
#include "tests/cpp/recompute/test_models.h"

namespace lowtide::test {
namespace {

using budget::test::Dice;
using testing::HasSubstr;

constexpr Bytes kUnlimited = std::numeric_limits<Bytes>::max();

// Matrix products and attention take ten times as long as anything else.
CostTable costs_of(const Graph& graph) {
  CostTable costs;
  for (const Node& node : graph.nodes) {
    const bool heavy =
        node.op.find("mm") != std::string::npos || node.op.find("attention") != std::string::npos;
    costs.seconds.push_back(heavy ? 10 : 1);
    costs.scratch.push_back(heavy ? 100 : 0);
  }
  return costs;
}

BudgetPlanner planner_for(const Graph& graph, std::vector<Demand> demands = {}) {
  return {graph, complete_bindings(graph), default_usage(graph), costs_of(graph),
          std::move(demands)};
}

Bytes peak_of(const Graph& graph, const Schedule& schedule, const Usage& usage) {
  return simulate(graph, lower(graph, schedule), complete_bindings(graph), usage,
                  costs_of(graph).scratch)
      .peak;
}

// A graph with a bit of everything: views, writes, random ops, effects, PythonOps, buffers that
// only forward reads, and two outputs with a backward pass each.
Graph random_graph(int length, int seed) {
  Dice dice(seed);
  struct Tensor {
    std::string name, type;
  };
  std::vector<Tensor> made;
  std::string text =
      "lowtide 1\ninput %x: float32[8]\ninput %w: float32[8] parameter \"w\"\n"
      "input %b: float32[4] buffer \"b\"\nforward\n";
  const auto any_type = [&] { return concat("float32[", 16 << dice.below(3), "]"); };
  const auto near = [&](int i) { return made[std::max(0, i - dice.below(3))]; };
  for (int i = 0; i < length; ++i) {
    Tensor result{concat("%v", i), any_type()};
    const Tensor a = i == 0 ? Tensor{"%x"} : made.back();
    const std::string b = i == 0 || dice.one_in(6) ? "%b" : near(i - 1).name;
    const int kind = i == 0 ? 0 : dice.below(8);
    if (kind >= 5) result.type = a.type;
    const std::string left = concat(result.name, ": ", result.type, " = ");
    const std::string both = concat(a.name, ", ", b);
    if (kind < 3) {
      const char* flag = dice.one_in(4) ? " {random}" : dice.one_in(8) ? " {effect}" : "";
      text += concat(left, "aten.mm.default(", both, ")", flag, '\n');
    } else if (kind == 3) {
      text += concat("%s", i, ": float32[2], ", left, "aten.norm.default(", both, ")\n");
    } else if (kind == 4) {
      text += concat("%t", i, ": ", a.type, " view ", a.name, " = aten.alias.default(", a.name,
                     ")\n", left, "aten.sum.default(%t", i, ")\n");
    } else if (kind == 5) {
      text += concat(a.name, " => ", left, "aten.add_.Tensor(", both, ")\n");
    } else {
      text += concat(left, "aten.mul.Tensor(", both, ") {pointwise}\n");
    }
    made.push_back(result);
  }
  const std::vector<int> outputs = {length - 1, dice.below(length - 1)};
  text += "backward\n";
  for (int k = 0; k < 2; ++k) {
    std::string gradient = concat("%g", k);
    text += concat(gradient, ": ", made[outputs[k]].type, " = lowtide.tangent(", k, ", None)\n");
    for (int i = outputs[k]; i >= 0; i -= 1 + 4 * k) {
      const std::string both = concat(gradient, ", ", near(i).name);
      gradient = concat("%g", k, "_", i);
      text += concat(gradient, ": ", any_type(), " = ",
                     dice.one_in(6) ? concat("lowtide.python_backward(0, [", both, "])")
                                    : concat("aten.mul.Tensor(", both, ") {pointwise}"),
                     '\n');
    }
    text += concat("lowtide.gradient(", k, ", ", gradient, ")\n");
  }
  for (const int output : outputs) text += concat("output ", made[output].name, '\n');
  return parse_graph(text);
}

Usage random_usage(Dice& dice) {
  return {.seeded = {true, dice.one_in(2)},
          .held = {dice.one_in(2), dice.one_in(2)},
          .accumulating = dice.one_in(2)};
}

TEST(BudgetPlanner, ReturnsTheCapturedOrderWithoutSearchIfItFits) {
  const Graph graph = transformer(4);
  const Usage usage = default_usage(graph);
  BudgetPlanner planner(graph, complete_bindings(graph), usage, costs_of(graph), {},
                        [] { FAIL() << "searched"; });
  const Bytes peak = peak_of(graph, captured_schedule(graph), usage);
  EXPECT_EQ(planner.plan(peak).schedule, captured_schedule(graph));
  EXPECT_EQ(planner.plan(kUnlimited).peak, peak);
}

TEST(BudgetPlanner, RecomputesTheCheapestBytesFirst) {
  const Graph graph = transformer(4);
  BudgetPlanner planner = planner_for(graph);
  const BudgetPlan all = planner.plan(kUnlimited);
  // Each GELU frees 4 KiB for one second; a norm frees 1 KiB for the same.
  const BudgetPlan plan = planner.plan(all.peak - 8 * kKiB);
  EXPECT_EQ(plan.seconds, all.seconds + 2);
  EXPECT_THAT(recomputed(graph, plan.schedule), testing::Each(testing::EndsWith("gelu")));
}

TEST(BudgetPlanner, KeepsBudgetsAndDemandsOnRandomGraphs) {
  for (int seed = 0; seed < 100; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = random_graph(3 + seed / 3, seed);
    const Activations activations(graph);
    const Usage usage = random_usage(dice);
    std::vector<Demand> demands(graph.values.size());
    for (ValueId v = 0; v < std::ssize(demands) && seed % 2 == 1; ++v) {
      if (graph.root(v) != v || !activations.recomputable(v) || !dice.one_in(4)) continue;
      demands[v] = dice.one_in(2) ? Demand::kKeep : Demand::kRecompute;
    }
    BudgetPlanner planner(graph, complete_bindings(graph), usage, costs_of(graph), demands);
    BudgetPlan previous = planner.smallest();
    ASSERT_THROW(planner.plan(previous.peak - 1), BudgetError);
    for (Bytes budget = previous.peak; budget < planner.plan(kUnlimited).peak + 150;
         budget += 150) {
      const BudgetPlan plan = planner.plan(budget);
      ASSERT_EQ(plan.peak, peak_of(graph, plan.schedule, usage));
      ASSERT_LE(plan.peak, budget);
      ASSERT_GE(plan.peak, previous.peak);
      ASSERT_LE(plan.seconds, previous.seconds);
      const std::vector<bool> held = held_storages(activations, plan.schedule);
      for (ValueId v = 0; v < std::ssize(demands); ++v) {
        ASSERT_FALSE(demands[v] == Demand::kRecompute && held[v]) << graph.values[v].name;
        const NodeId producer = activations.producer(v);
        if (demands[v] != Demand::kKeep || activations.flow.writes[producer].size() > 1) continue;
        ASSERT_EQ(std::ranges::count(plan.schedule.runs, producer), 1) << graph.values[v].name;
      }
      previous = plan;
    }
  }
}

TEST(BudgetPlanner, KeepsItsPromisesWithOffloadAndWithSteppedOrStreamedWeights) {
  int helped = 0;
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = random_graph(4 + seed / 2, seed);
    Usage usage = random_usage(dice);
    if (dice.one_in(3)) usage.stepping = {.inputs = {false, true, false}, .workspace = 1.5};
    if (seed % 3 == 1) usage.streamed = {false, true, dice.one_in(2)};
    std::vector<Demand> demands(graph.values.size());
    for (Demand& demand : demands) {
      if (seed % 4 == 0 && dice.one_in(6)) demand = Demand::kOffload;
    }
    CostTable costs = costs_of(graph);
    const double rate = 8 << dice.below(6);
    costs.link = {.capacity = 512 << dice.below(5), .store_rate = rate, .fetch_rate = rate};
    const Bindings sizes = complete_bindings(graph);
    BudgetPlanner planner(graph, sizes, usage, costs, demands);
    CostTable without_host = costs;
    without_host.link.capacity = 0;
    BudgetPlanner without(graph, sizes, usage, without_host);
    BudgetPlan previous = planner.smallest();
    ASSERT_THROW(planner.plan(previous.peak - 1), BudgetError);
    for (Bytes budget = previous.peak; budget < planner.plan(kUnlimited).peak + 90; budget += 90) {
      const BudgetPlan plan = planner.plan(budget);
      ASSERT_EQ(plan.peak, peak_of(graph, plan.schedule, usage));
      ASSERT_LE(plan.peak, budget);
      ASSERT_GE(plan.peak, previous.peak);
      ASSERT_LE(plan.seconds, previous.seconds);
      std::set<ValueId> offloaded;
      for (const Transfer& transfer : without_streaming(graph, plan.schedule).transfers) {
        offloaded.insert(transfer.storage);
      }
      ASSERT_LE(std::ssize(offloaded) * kHostAlignment, costs.link.capacity);
      if (seed % 4 != 0 && budget >= without.smallest().peak) {
        ASSERT_LE(plan.seconds, without.plan(budget).seconds);
        helped += static_cast<int>(plan.seconds < without.plan(budget).seconds);
      }
      previous = plan;
    }
    const Bytes middle = (planner.smallest().peak + previous.peak) / 2;
    ASSERT_EQ(BudgetPlanner(graph, sizes, usage, costs, demands).plan(middle).schedule,
              planner.plan(middle).schedule);
  }
  EXPECT_GT(helped, 50);
}

TEST(GraphProblem, FollowsTheSimulation) {
  for (int seed = 0; seed < 60; ++seed) {
    SCOPED_TRACE(seed);
    Dice dice(seed);
    const Graph graph = random_graph(4 + seed / 2, seed);
    const Usage usage = random_usage(dice);
    const budget::GraphProblem problem(graph, lower(graph, captured_schedule(graph)),
                                       complete_bindings(graph), usage, costs_of(graph), {});
    budget::Frontier frontier(problem.problem());
    const auto excess = [&](const budget::Solution& solution) {
      return solution.peak - peak_of(graph, problem.schedule(solution.sequence), usage);
    };
    EXPECT_EQ(excess(frontier.fastest()), 0);
    if (!usage.seeded[1]) continue;  // What repeats spare for that output is only estimated.
    // The snapshot of an output is counted even where repeats read a rebuilt copy of it.
    const std::vector<Bytes> bytes = storage_bytes(graph, complete_bindings(graph));
    const Bytes snapshots = bytes[graph.outputs[0].value] + bytes[graph.outputs[1].value];
    EXPECT_THAT(excess(frontier.smallest()),
                testing::AllOf(testing::Ge(0), testing::Le(snapshots)));
  }
}

TEST(BudgetPlanner, SmallestBeatsAnySingleLevelOfCheckpoints) {
  constexpr int kLayers = 32;
  ModelBuilder m;
  std::vector<std::string> streams = {m.linear("embed", ModelBuilder::kInput)};
  for (int i = 0; i < kLayers; ++i) {
    const std::string hidden = m.relu(m.linear("up", streams.back()));
    streams.push_back(m.op("add", {streams.back(), m.linear("down", hidden)}));
  }
  const Graph graph = m.finish(streams.back());
  const Activations activations(graph);
  Bytes single_level = kUnlimited;
  for (int segment = 1; segment <= kLayers; ++segment) {
    std::vector<Demand> demands(graph.values.size(), Demand::kRecompute);
    for (int i = 0; i < kLayers; i += segment) {
      const auto stream = std::ranges::find(graph.values, streams[i].substr(1), &Value::name);
      demands.at(stream - graph.values.begin()) = Demand::kKeep;
    }
    const Schedule schedule = schedule_recomputation(activations, demands);
    single_level = std::min(single_level, peak_of(graph, schedule, default_usage(graph)));
  }
  BudgetPlanner planner = planner_for(graph);
  EXPECT_LT(planner.smallest().peak, single_level * 2 / 3);
  EXPECT_LE(planner.smallest().seconds, budget::kMaxSlowdown * planner.plan(kUnlimited).seconds);
}

TEST(BudgetPlanner, ReordersOnlyNearby) {
  const Graph graph = random_graph(150, 5);
  NodeId latest = 0;
  std::vector<bool> ran(graph.nodes.size());
  for (const NodeId n : planner_for(graph).smallest().schedule.runs) {
    if (!ran[n] && graph.nodes[n].phase == Phase::kBackward) {
      EXPECT_LE(latest - n, budget::kReorderReach);
    }
    ran[n] = true;
    latest = std::max(latest, n);
  }
}

TEST(BudgetPlanner, NamesWhatSetsTheFloor) {
  ModelBuilder m;
  const std::string logits = m.module("head", "Linear", [&] {
    return m.op("mm", {ModelBuilder::kInput}, {.width = 2048, .flags = R"(at="net.py:7")"});
  });
  const Graph graph = m.finish(m.op("sum", {logits}));
  BudgetPlanner planner = planner_for(graph);
  try {
    planner.plan(kKiB);
    FAIL() << "no error";
  } catch (const BudgetError& error) {
    EXPECT_EQ(error.minimum_bytes(), 2049 * kKiB);  // The logits and their sum.
    EXPECT_EQ(planner.plan(error.minimum_bytes()).peak, error.minimum_bytes());
    EXPECT_THAT(error.what(), HasSubstr("1.00 KiB is too small"));
    EXPECT_THAT(error.what(), HasSubstr("at least 2.00 MiB (2098176 bytes)"));
    EXPECT_THAT(error.what(),
                HasSubstr("2.00 MiB  float32[256, 2048] from aten.mm.default in head (net.py:7)"));
  }
}

TEST(BudgetPlanner, RefusesTheCostsOfAnotherGraph) {
  const Graph graph = transformer(1);
  EXPECT_THROW(BudgetPlanner(graph, {}, default_usage(graph), costs_of(transformer(2))), Error);
}

}  // namespace
}  // namespace lowtide::test
