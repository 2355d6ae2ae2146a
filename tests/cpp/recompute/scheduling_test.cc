#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "recompute/plans/saved_plan.h"
#include "recompute/select/scheduler.h"
#include "tests/cpp/recompute/test_models.h"

// The scheduler and saved plans, on random graphs against naive checks.
namespace lowtide::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;

constexpr unsigned kSeeds = 200;

Graph random_graph(std::mt19937& random) {
  const ModelBuilder::Names ops = {"add",  "mul",           "mm", "_to_copy", "gelu",
                                   "topk", "native_dropout"};
  ModelBuilder m;
  ModelBuilder::Names values = {m.kInput};
  const auto recent = [&] {
    return values[values.size() - 1 - random() % std::min<std::size_t>(values.size(), 4)];
  };
  const auto add_op = [&] {
    const std::string& op = ops[random() % ops.size()];
    const ModelBuilder::Names arguments =
        op == "_to_copy" ? ModelBuilder::Names{recent()} : ModelBuilder::Names{recent(), recent()};
    if (random() % 8 == 0)
      return m.python("f.Function", arguments, random() % 2 == 0 ? "" : "effect");
    return m.op(op, arguments,
                {.saves = {arguments.begin(), arguments.begin() + random() % 2},
                 .saves_result = random() % 3 == 0,
                 .width = 1 + static_cast<int>(random() % 4),
                 .dtype = random() % 2 == 0 ? "float16" : "float32",
                 .flags = op == "native_dropout" ? "random" : ""});
  };
  for (unsigned block = 1 + random() % 5; block > 0; --block) {
    m.module(random() % 4 == 0 ? "odd[*]" : concat("blocks.", block), "Block", [&] {
      for (unsigned count = 1 + random() % 8; count > 0; --count) values.push_back(add_op());
      return values.back();
    });
  }
  return m.finish(values.back());
}

std::vector<Demand> random_demands(const Activations& activations, std::mt19937& random) {
  std::vector<Demand> demands(activations.graph.values.size());
  for (ValueId v = 0; v < std::ssize(demands); ++v) {
    if (activations.recomputable(v)) demands[v] = static_cast<Demand>(random() % 3);
  }
  return demands;
}

// Extra runs anywhere, in forward too, and a swap of neighbours wherever that stays valid.
Schedule random_schedule(const Activations& activations, std::mt19937& random) {
  Schedule schedule = activations.captured;
  for (int change = 0; change < 12; ++change) {
    Schedule next = schedule;
    const std::size_t at = 1 + random() % (next.runs.size() - 1);
    if (random() % 3 == 0) {
      std::swap(next.runs[at - 1], next.runs[at]);
    } else {
      const NodeId again = next.runs[random() % at];
      next.runs.insert(next.runs.begin() + static_cast<std::ptrdiff_t>(at), again);
      if (at < next.backward_begin) ++next.backward_begin;
    }
    try {
      verify(activations.graph, next);
      schedule = next;
    } catch (const GraphError&) {
      continue;
    }
  }
  return schedule;
}

// Each run in backward, with the position of the run whose result it reads.
template <typename Visit>
void for_each_read(const Activations& activations, const Schedule& schedule, const Visit& visit) {
  for (std::size_t at = schedule.backward_begin; at < schedule.runs.size(); ++at) {
    for (const ValueId storage : activations.flow.reads[schedule.runs[at]]) {
      for (std::size_t source = at; source-- > 0;) {
        if (schedule.runs[source] != activations.producer(storage)) continue;
        visit(at, storage, source);
        break;
      }
    }
  }
}

RecomputeResult save_and_load(const Graph& saved, const Schedule& schedule, const Graph& loaded) {
  return apply_plan(loaded, to_json(plan_for(saved, schedule)));
}

TEST(Scheduler, MeetsEveryDemandWithNoRunTooManyOrTooEarly) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Graph graph = random_graph(random);
    const Activations activations(graph);
    const std::vector<Demand> demands = random_demands(activations, random);
    const Schedule schedule = schedule_recomputation(activations, demands);
    ASSERT_NO_THROW(lower(graph, schedule));

    const auto is_repeat = [&](std::size_t at) {
      return at >= schedule.backward_begin &&
             graph.nodes[schedule.runs[at]].phase == Phase::kForward;
    };
    std::vector<bool> needed_now(schedule.runs.size());
    for_each_read(activations, schedule, [&](std::size_t at, ValueId storage, std::size_t source) {
      const bool may_be_held = demands[storage] == Demand::kKeep ||
                               !activations.recomputable(storage) ||
                               (demands[storage] == Demand::kFree && activations.stashed[storage]);
      if (may_be_held) return;
      EXPECT_GE(source, schedule.backward_begin);
      while (is_repeat(at - 1) && at - 1 > source) --at;
      if (at - 1 == source) needed_now[source] = true;
    });
    for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
      EXPECT_EQ(needed_now[at], is_repeat(at));
      EXPECT_LE(std::ranges::count(schedule.runs, schedule.runs[at]), 2);
    }
  }
}

TEST(Scheduler, Level2IsNeverWorseThanLevel1) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    std::mt19937 random(seed);
    const Graph graph = random_graph(random);
    EXPECT_LE(forecast(graph, apply_plan(graph, "", 2).schedule).peak,
              forecast(graph, apply_plan(graph, "", 1).schedule).peak)
        << seed;
  }
}

TEST(SavedPlan, ReproducesAnySchedule) {
  for (unsigned seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    std::mt19937 random(seed);
    const Graph graph = random_graph(random);
    const Activations activations(graph);
    for (const Schedule& schedule :
         {random_schedule(activations, random), apply_plan(graph, "", 2).schedule,
          schedule_recomputation(activations, random_demands(activations, random))}) {
      const RecomputeResult loaded = save_and_load(graph, schedule, graph);
      EXPECT_EQ(loaded.schedule, schedule);
      EXPECT_THAT(loaded.warnings, IsEmpty());
    }
  }
}

TEST(SavedPlan, IsReadableWhereRulesAreEnough) {
  const Graph graph = transformer(4, Attention::kFunction);
  const auto saved = [&](const std::string& plan, int level) {
    return plan_for(graph, apply_plan(graph, plan, level).schedule);
  };
  EXPECT_EQ(to_json(saved("", 0)), to_json({}));
  EXPECT_EQ(to_json(saved("", 1)), to_json({.layerwise = 1}));
  EXPECT_EQ(to_json(saved("BiasGelu+:1:3", 0)),
            to_json({.rules = {{.modules = {"layers.*.mlp.act"},
                                .ops = {"aten.gelu"},
                                .occurrences = occurrence::First{3}}}}));
  EXPECT_EQ(
      to_json(saved(with_rules(R"({"action": "keep", "python_op": "FlashAttnFunc"})"), 1)),
      to_json({.layerwise = 1,
               .rules = {{.action = Action::kKeep,
                          .modules = {"layers.*.attn"},
                          .python_ops = {"flash_attn.flash_attn_interface.FlashAttnFunc"}}}}));
}

// Each GELU is recomputed at the start of backward, and again where it is read.
Schedule three_runs(const Graph& graph) {
  Schedule schedule = apply_plan(graph, "BiasGelu+:1:-1").schedule;
  for (NodeId n = 0; n < std::ssize(graph.nodes); ++n) {
    if (graph.nodes[n].op != "aten.gelu.default") continue;
    schedule.runs.insert(
        schedule.runs.begin() + static_cast<std::ptrdiff_t>(schedule.backward_begin), n);
  }
  return schedule;
}

TEST(SavedPlan, HoldsAtOtherSizesAndSourceLines) {
  const Graph graph = transformer(2);
  Graph moved = graph;
  moved.symbols.at(0).hint = 7;
  for (Node& node : moved.nodes) node.location = "model.py:1";
  EXPECT_EQ(save_and_load(graph, three_runs(graph), moved).schedule, three_runs(graph));
}

TEST(SavedPlan, FallsBackOnItsRulesForAnotherGraph) {
  const Graph graph = transformer(2);
  const Graph deeper = transformer(3);
  const RecomputeResult loaded = save_and_load(graph, three_runs(graph), deeper);
  EXPECT_EQ(loaded.schedule, apply_plan(deeper, "BiasGelu+:1:-1").schedule);
  EXPECT_THAT(loaded.warnings, ElementsAre(HasSubstr("saved for a different graph")));
}

TEST(SavedPlan, AnEditedScheduleIsVerified) {
  const Graph graph = transformer(2);
  const Plan plan = plan_for(graph, three_runs(graph));
  for (const RunRange& extra : {RunRange{0, 100000}, plan.schedule->backward.back()}) {
    Plan edited = plan;
    edited.schedule->backward.push_back(extra);
    EXPECT_THROW(optimize_memory(graph, {.plan = edited}), PlanError);
  }
}

}  // namespace
}  // namespace lowtide::test
