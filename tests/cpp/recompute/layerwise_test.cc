#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <filesystem>

#include "recompute/plans/saved_plan.h"
#include "recompute/select/layers.h"
#include "tests/cpp/recompute/test_models.h"

namespace lowtide::test {
namespace {

using testing::Contains;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

std::vector<std::string> layer_paths(const Graph& graph) {
  std::vector<std::string> paths;
  for (const Layer& layer : find_layers(Activations(graph))) {
    paths.push_back(layer.scope == kNone ? "(segment)" : graph.scopes[layer.scope].path);
  }
  return paths;
}

std::string unit(ModelBuilder& m, const std::string& name, const std::string& x) {
  return m.module(name, "Unit", [&] { return m.relu(m.linear("fc", x)); });
}

MemoryForecast at_level(const Graph& graph, int level) {
  return forecast(graph, apply_plan(graph, "", level).schedule);
}

TEST(Layers, AreTheBlocksOfATransformer) {
  EXPECT_THAT(layer_paths(transformer(2)), ElementsAre("layers.0", "layers.1"));
  EXPECT_THAT(layer_paths(transformer(1)), ElementsAre("layers.0"));
}

TEST(Layers, AreTheResidualBlocksWithinStages) {
  ModelBuilder m;
  std::string x = m.kInput;
  for (const char* stage : {"stage1", "stage2"}) {
    m.module(stage, "Stage", [&] {
      for (const char* block : {"0", "1"}) {
        x = m.module(block, "Block",
                     [&] { return m.op("add", {x, unit(m, "body.1", unit(m, "body.0", x))}); });
      }
      return x;
    });
  }
  EXPECT_THAT(layer_paths(m.finish(x)),
              ElementsAre("stage1.0", "stage1.1", "stage2.0", "stage2.1"));
}

TEST(Layers, AreNotTheExpertsOfAMixture) {
  ModelBuilder m;
  const std::string y = m.module("layers.0", "Mixture", [&] {
    std::string sum = m.kInput;
    for (int e = 0; e < 8; ++e) sum = m.op("add", {sum, unit(m, concat("experts.", e), m.kInput)});
    return sum;
  });
  EXPECT_THAT(layer_paths(m.finish(y)), ElementsAre("layers.0"));
}

TEST(Layers, AreFoundInsideANumberedWrapper) {
  ModelBuilder m;
  const std::string y = m.module("gpt2", "Body", [&] {
    std::string x = m.kInput;
    for (int i = 0; i < 4; ++i) x = m.op("add", {x, unit(m, concat("h.", i), x)});
    return m.op("add", {x, m.kInput});
  });
  EXPECT_THAT(layer_paths(m.finish(y)),
              ElementsAre("gpt2.h.0", "gpt2.h.1", "gpt2.h.2", "gpt2.h.3"));
}

TEST(Layers, AreTheCallsOfASharedBlock) {
  ModelBuilder m;
  const std::string y = unit(m, "cell", unit(m, "cell", unit(m, "cell", m.kInput)));
  EXPECT_THAT(layer_paths(m.finish(y)), ElementsAre("cell", "cell", "cell"));
}

TEST(Layers, AreSegmentsOfAFlatSequence) {
  ModelBuilder m;
  std::string x = m.kInput;
  for (int i = 0; i < 16; ++i) x = m.relu(m.linear(std::to_string(i), x));
  const Graph graph = m.finish(x);
  EXPECT_THAT(find_layers(Activations(graph)),
              ElementsAre(Layer{0, 8}, Layer{8, 16}, Layer{16, 24}, Layer{24, 32}));
  // Three cuts, and the output that the caller holds.
  EXPECT_EQ(at_level(graph, 1).stashed, 4 * kKiB);
}

TEST(Layers, SegmentsEndAtNarrowPoints) {
  ModelBuilder m;
  std::string x = m.kInput;
  for (const int width : {8, 8, 1, 8, 8, 8}) x = m.relu(m.linear("fc", x, width), width);
  EXPECT_THAT(find_layers(Activations(m.finish(x))), ElementsAre(Layer{0, 6}, Layer{6, 12}));
}

TEST(Levels, Level1HoldsOneTensorPerLayer) {
  for (const Attention attention :
       {Attention::kKernel, Attention::kFunction, Attention::kUnfused}) {
    // Each layer's input, the head's input, and the output.
    EXPECT_EQ(at_level(transformer(8, attention), 1).stashed, 10 * kKiB);
  }
  EXPECT_EQ(at_level(transformer(8), 0).stashed, (8 * 16 + 2) * kKiB);
  // The 8 inputs, the rest of one layer, the output, and two gradients.
  EXPECT_EQ(at_level(transformer(8), 1).peak, (8 + 15 + 1 + 2) * kKiB);
}

TEST(Levels, AFunctionThatMayNotRunTwiceKeepsOnlyItsResults) {
  const Graph graph = transformer(1, Attention::kUnsafeFunction);
  const std::vector<std::string> names = recomputed(graph, apply_plan(graph, "", 1).schedule);
  EXPECT_THAT(names, Not(Contains("layers.0.attn python")));
  EXPECT_THAT(names, Contains("layers.0.attn.q addmm"));
}

// Four layers, then `width` halves that a cast widens for the head. The peak comes after the head,
// unless the cast is large.
Graph with_widened_head(int width) {
  ModelBuilder m;
  std::string x = m.kInput;
  for (int i = 0; i < 4; ++i) x = unit(m, concat("layers.", i), x);
  const std::string narrow = m.op("mm", {x}, {.saves = {x}, .width = width, .dtype = "float16"});
  const std::string wide = m.op("_to_copy", {narrow}, {.width = width});
  return m.finish(m.linear("last", m.linear("tail", m.linear("head", wide), 8)));
}

TEST(Levels, OutsideLayersOnlyLightOpsAreRecomputed) {
  ModelBuilder m;
  const std::string x = unit(m, "layers.1", unit(m, "layers.0", m.op("sin", {m.kInput})));
  const std::string norm = m.op("native_layer_norm", {x}, {.saves = {x}});
  const Graph graph = m.finish(m.relu(m.linear("head", norm)));
  EXPECT_THAT(recomputed(graph, apply_plan(graph, "", 1).schedule),
              ElementsAre(" native_layer_norm"));
}

TEST(Levels, ALookupIsKeptIfTheCopyOfItsTableWouldBeLarger) {
  ModelBuilder m;
  const std::string sum = m.op("sin", {m.op("embedding", {"%w"})}, {.saves_result = true});
  const std::string x = m.op("cos", {sum}, {.saves = {sum}});
  Graph graph = m.finish(unit(m, "layers.1", unit(m, "layers.0", x)));
  const auto names = [&] { return recomputed(graph, apply_plan(graph, "", 1).schedule); };
  EXPECT_THAT(names(), Contains(" embedding"));
  graph.values[graph.inputs.back().value].bytes = 2 * kKiB;
  EXPECT_THAT(names(), Not(Contains(" embedding")));
}

TEST(Levels, Level2CompromisesUnlessThatRaisesThePeak) {
  const Graph small = with_widened_head(2);
  EXPECT_EQ(at_level(small, 2).peak, at_level(small, 1).peak - kKiB);
  const Graph large = with_widened_head(64);
  EXPECT_LE(at_level(large, 2).peak, at_level(large, 1).peak);
}

TEST(Levels, ALevelReplacesOrtsFormAndIsAmendedByRules) {
  const Graph graph = transformer(2);
  const RecomputeResult replaced = apply_plan(graph, "BiasGelu+:1:1", 1);
  EXPECT_EQ(replaced.schedule, apply_plan(graph, "", 1).schedule);
  EXPECT_THAT(replaced.warnings, ElementsAre(HasSubstr("ignored at memory_opt_level 1")));
  const std::string rule = R"({"action": "keep", "op": "gelu"})";
  EXPECT_EQ(apply_plan(graph, with_rules(rule), 1).schedule,
            apply_plan(graph, with_rules(rule, 1)).schedule);
  EXPECT_NE(apply_plan(graph, with_rules(rule), 1).schedule, replaced.schedule);
  EXPECT_THROW(apply_plan(graph, "", 3), PlanError);
}

TEST(Levels, AGraphWithNothingToPlanIsLeftAlone) {
  const Graph graph =
      parse_graph("lowtide 1\ninput %x: float32[2]\nforward\nbackward\noutput %x\n");
  EXPECT_EQ(apply_plan(graph, "", 2).schedule, Schedule{});
}

TEST(Levels, FiftyThousandNodesArePlannedAndSaved) {
  const Graph graph = transformer(2100);
  ASSERT_GT(graph.nodes.size(), 50000U);
  const Schedule schedule = apply_plan(graph, "", 2).schedule;
  // All of a layer's 12 ops but the last product and the last sum.
  EXPECT_EQ(schedule.runs.size(), graph.nodes.size() + 21000);
  EXPECT_EQ(plan_for(graph, schedule).layerwise, 1);
}

TEST(Configs, EachExampleSavesMemory) {
  const Graph graph = transformer(4, Attention::kFunction);
  int examples = 0;
  for (const auto& entry : std::filesystem::directory_iterator(LOWTIDE_SOURCE_DIR "/configs")) {
    if (entry.path().filename() == "plan.schema.json") continue;
    const Schedule schedule =
        optimize_memory(graph, {.plan = read_plan_file(entry.path())}).schedule;
    EXPECT_LT(forecast(graph, schedule).peak, at_level(graph, 0).peak) << entry.path();
    ++examples;
  }
  EXPECT_GE(examples, 4);
}

}  // namespace
}  // namespace lowtide::test
