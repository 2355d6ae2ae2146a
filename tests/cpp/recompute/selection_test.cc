#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "recompute/plans/plan_table.h"
#include "tests/cpp/recompute/test_models.h"

// What ids and rules select, and what the plan table says of it.
namespace lowtide::test {
namespace {

using testing::AllOf;
using testing::Contains;
using testing::Each;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;
using testing::StartsWith;

std::vector<std::string> warnings(const Graph& graph, const std::string& plan) {
  return apply_plan(graph, plan).warnings;
}

TEST(Ids, AnEmptyPlanChangesNothing) {
  const Graph graph = transformer(2);
  const RecomputeResult result = optimize_memory(graph, {});
  EXPECT_EQ(result.schedule, captured_schedule(graph));
  EXPECT_THAT(result.warnings, IsEmpty());
  EXPECT_THAT(plan_table(graph, result.schedule, {}), Each(testing::Field(&PlanRow::on, false)));
}

TEST(Ids, ACountMeansTheFirstInForwardOrder) {
  const Graph graph = transformer(3);
  EXPECT_THAT(recomputed(graph, "BiasGelu+:1:2"),
              ElementsAre("layers.0.mlp.act gelu", "layers.1.mlp.act gelu"));
  EXPECT_EQ(recomputed(graph, "BiasGelu+:1:-1").size(), 3U);
  EXPECT_EQ(recomputed(graph, "BiasGelu+:1:99").size(), 3U);
  EXPECT_THAT(recomputed(graph, "BiasGelu+:1:0"), IsEmpty());
  EXPECT_THAT(recomputed(graph, "BiasGelu+:0:-1"), IsEmpty());
}

TEST(Ids, MatchByMeaning) {
  const Graph graph = transformer(1, Attention::kUnfused);
  for (const char* id : {"Gelu+", "Reshape+BiasGelu+Transpose+"}) {
    EXPECT_THAT(recomputed(graph, concat(id, ":1:-1")), ElementsAre("layers.0.mlp.act gelu"));
  }
  for (const char* id : {"BiasSoftmax+", "Softmax+", "Add+FusedMatMul+Softmax+"}) {
    EXPECT_THAT(recomputed(graph, concat(id, ":1:-1")),
                ElementsAre("layers.0.attn bmm", "layers.0.attn add", "layers.0.attn _softmax"));
  }
  EXPECT_THAT(recomputed(graph, "BitmaskDropout+:1:-1"),
              ElementsAre("layers.0.attn empty_like", "layers.0.attn bernoulli",
                          "layers.0.attn div", "layers.0.attn mul"));
  // Three ops of the softmax and four of the dropout, though the softmax is stashed between them.
  EXPECT_EQ(recomputed(graph, "BiasSoftmaxDropout+:1:-1").size(), 7U);
  EXPECT_THAT(recomputed(graph, "FusedMatMul+Add+Reshape+:1:1"), ElementsAre("embed addmm"));
  EXPECT_THAT(recomputed(graph, "FastGelu+:1:-1"), IsEmpty());
  EXPECT_THAT(recomputed(graph, "Where+Softmax+:1:-1"), IsEmpty());
}

TEST(Ids, BiasGeluNeedsABias) {
  ModelBuilder m;
  const std::string h = m.op("mm", {m.kInput, "%w"});
  const Graph graph = m.finish(m.linear("out", m.op("gelu", {h}, {.saves = {h}})));
  EXPECT_THAT(recomputed(graph, "BiasGelu+:1:-1"), IsEmpty());
  EXPECT_THAT(recomputed(graph, "Gelu+:1:-1"), ElementsAre(" gelu"));
}

TEST(Ids, CastsOfOneResultAreOneOccurrence) {
  ModelBuilder m;
  std::string x = m.kInput;
  for (const char* name : {"a", "b"}) {
    const std::string h = m.linear(name, x);
    const ModelBuilder::Names casts = {m.op("_to_copy", {h}), m.op("_to_copy", {h})};
    x = m.op("bmm", casts, {.saves = casts});
  }
  const Graph graph = m.finish(x);
  EXPECT_THAT(recomputed(graph, "FusedMatMul+Add+:1:1"),
              ElementsAre("a addmm", " _to_copy", " _to_copy"));
}

TEST(Ids, AWrittenOutGeluIsOneFastGelu) {
  ModelBuilder m;
  const std::string h = m.linear("in", m.kInput);
  const std::string half = m.op("mul", {h});
  const std::string cubic = m.op("add", {h, m.op("mul", {m.op("pow", {h}, {.saves = {h}})})});
  const std::string gate =
      m.op("add", {m.op("tanh", {m.op("mul", {cubic})}, {.saves_result = true})});
  const Graph graph = m.finish(m.linear("out", m.op("mul", {half, gate}, {.saves = {half, gate}})));
  const RecomputeResult result = apply_plan(graph, "FastGelu+:1:-1");
  EXPECT_EQ(recomputed(graph, result.schedule).size(), 8U);
  // The half, the tanh, the gate and the result.
  EXPECT_EQ(plan_table(graph, result.schedule, {}).at(0),
            (PlanRow{"FastGelu+:1:-1", 1, 1, true, 4 * kKiB, "16*x_dim0"}));
}

TEST(Ids, ACompromiseKeepsTheNarrowInputOfACast) {
  ModelBuilder m;
  const std::string narrow = m.op("mm", {m.kInput, "%w"}, {.dtype = "float16"});
  const Graph graph = m.finish(m.linear("out", m.op("_to_copy", {narrow})));
  const RecomputeResult result = apply_plan(graph, "Cast+:2:-1");
  EXPECT_THAT(recomputed(graph, result.schedule), ElementsAre(" _to_copy"));
  EXPECT_THAT(plan_table(graph, result.schedule, {}),
              ElementsAre(PlanRow{"MatMul+Cast+:1:-1", 1, 0, false, kKiB, "4*x_dim0"},
                          PlanRow{"Cast+:2:-1", 1, 1, true, kKiB / 2, "2*x_dim0"}));
  EXPECT_THAT(recomputed(graph, "Cast+:1:-1"), ElementsAre(" mm", " _to_copy"));
}

TEST(Ids, OneThatMatchesNothingNamesTheNearest) {
  EXPECT_THAT(warnings(transformer(1), "BiasGleu+:1:-1"),
              ElementsAre(StartsWith(R"(test.json: "BiasGleu+:1:-1" matches no recomputable )"
                                     R"(subgraph; the nearest ids are "BiasGelu+:1:-1")")));
}

TEST(Ids, WarningsAreCapped) {
  std::string plan;
  for (int i = 0; i < 100; ++i) plan += concat("Op", i, "+:1:1,");
  EXPECT_THAT(warnings(transformer(1), plan).back(), HasSubstr("and 68 more"));
}

TEST(PlanTable, EachRowPastesBackAndSavesWhatItSays) {
  for (const Attention attention :
       {Attention::kKernel, Attention::kFunction, Attention::kUnfused}) {
    const Graph graph = transformer(3, attention);
    const RecomputeResult eager = apply_plan(graph, "");
    ASSERT_GE(plan_table(graph, eager.schedule, {}).size(), 5U);
    for (const PlanRow& row : plan_table(graph, eager.schedule, {})) {
      const RecomputeResult pasted = apply_plan(graph, row.config);
      for (const PlanRow& after : plan_table(graph, pasted.schedule, {})) {
        EXPECT_EQ(after.applied, after.config == row.config ? row.frequency : 0) << row.config;
      }
      EXPECT_EQ(forecast(graph, eager.schedule).stashed - forecast(graph, pasted.schedule).stashed,
                row.saved_bytes)
          << row.config;
    }
  }
}

TEST(PlanTable, UsesTheSizesOfTheCall) {
  const Graph graph = transformer(2);
  const Schedule schedule = apply_plan(graph, "BiasGelu+:1:1").schedule;
  // Two layers of 1000 rows of 4 floats.
  EXPECT_THAT(plan_table(graph, schedule, {{"s0", 1000}}),
              Contains(PlanRow{"BiasGelu+:1:-1", 2, 1, true, 32000, "32*x_dim0"}));
}

TEST(PlanTable, Prints) {
  EXPECT_EQ(format_plan_table({{"BiasGelu+:1:-1", 12, 2, true, 1234567, "64*batch"},
                               {"Cast+:2:-1", 1, 0, false, 512, "512"}}),
            "Plan  State  Applied  Freq  Saving (bytes)  Symbolic  Config\n"
            "   1  ON           2    12       1,234,567  64*batch  BiasGelu+:1:-1\n"
            "   2  OFF          0     1             512  512       Cast+:2:-1\n");
}

TEST(Rules, AnOpGoesByAnyOfItsNames) {
  const Graph graph = transformer(1);
  for (const char* name : {"gelu", "aten.gelu", "aten.gelu.default", "Gelu", "BiasGelu"}) {
    EXPECT_THAT(
        recomputed(graph, with_rules(concat(R"({"action": "recompute", "op": ")", name, "\"}"))),
        ElementsAre("layers.0.mlp.act gelu"))
        << name;
  }
}

TEST(Rules, OccurrencesCountInForwardOrder) {
  const Graph graph = transformer(4, Attention::kUnfused);
  const auto layers = [&](const std::string& selector, const std::string& occurrence) {
    std::string digits;
    for (const std::string& name :
         recomputed(graph, with_rules(concat(R"({"action": "recompute", )", selector,
                                             R"(, "occurrence": )", occurrence, '}')))) {
      if (!digits.ends_with(name[7])) digits += name[7];
    }
    return digits;
  };
  // A dropout is four nodes and a module many more, but each is one occurrence.
  for (const char* selector : {R"("op": "dropout")", R"("op": "Dropout")", R"("id": "Dropout+")",
                               R"("module": "layers")", R"("module": "*.mlp", "op": "gelu")"}) {
    EXPECT_EQ(layers(selector, "1"), "1") << selector;
    EXPECT_EQ(layers(selector, "[-1, 0]"), "03") << selector;
    EXPECT_EQ(layers(selector, R"({"first": 3})"), "012") << selector;
    EXPECT_EQ(layers(selector, R"({"last": 2})"), "23") << selector;
  }
}

TEST(Rules, APathDoesNotMatchALongerName) {
  EXPECT_THAT(
      recomputed(transformer(11), with_rules(R"({"action": "recompute", "module": "layers.1"})")),
      AllOf(Not(IsEmpty()), Each(StartsWith("layers.1"))));
  EXPECT_THAT(
      recomputed(transformer(11), with_rules(R"({"action": "recompute", "module": "layers.1"})")),
      Each(Not(StartsWith("layers.10"))));
}

TEST(Rules, AModuleIsCheckpointedAndALeafLosesItsOutputToo) {
  const Graph graph = transformer(3);
  EXPECT_EQ(
      apply_plan(graph, with_rules(R"({"action": "recompute", "module": "layers.*"})")).schedule,
      apply_plan(graph, "", 1).schedule);
  EXPECT_THAT(
      recomputed(graph, with_rules(R"({"action": "recompute", "module": "layers.[02].*.act"})")),
      ElementsAre("layers.0.mlp.act gelu", "layers.2.mlp.act gelu"));
}

TEST(Rules, ALaterRuleOverridesAnEarlierOne) {
  const Graph graph = transformer(2);
  const std::string drop = R"({"action": "recompute", "op": "gelu"})";
  const std::string keep = R"({"action": "keep", "module": "layers.0"})";
  EXPECT_THAT(recomputed(graph, with_rules(drop + ',' + keep)),
              ElementsAre("layers.1.mlp.act gelu"));
  EXPECT_EQ(recomputed(graph, with_rules(keep + ',' + drop)).size(), 2U);
}

TEST(Rules, KeepingAttentionKeepsAllThatItSaved) {
  const Plan plan = read_plan_file(LOWTIDE_SOURCE_DIR "/configs/keep_attention.json");
  for (const Attention attention : {Attention::kKernel, Attention::kFunction}) {
    const Graph graph = transformer(1, attention);
    const RecomputeResult result = optimize_memory(graph, {.plan = plan});
    EXPECT_THAT(recomputed(graph, result.schedule),
                ElementsAre("layers.0.norm1 native_layer_norm", "layers.0.attn.out addmm",
                            "layers.0 add", "layers.0.norm2 native_layer_norm",
                            "layers.0.mlp.up addmm", "layers.0.mlp.act gelu"));
    EXPECT_THAT(result.warnings, IsEmpty());
  }
}

TEST(Rules, APythonOpGoesByTheEndOfItsName) {
  const Graph graph = transformer(1, Attention::kFunction);
  const auto selected = [&](const std::string& name) {
    return recomputed(graph,
                      with_rules(R"({"action": "recompute", "python_op": ")" + name + "\"}"));
  };
  for (const char* name : {"FlashAttnFunc", "flash_attn_interface.FlashAttnFunc", "flash_attn.*"}) {
    EXPECT_THAT(selected(name), ElementsAre("layers.0.attn python")) << name;
  }
  EXPECT_THAT(selected("AttnFunc"), IsEmpty());
}

TEST(Rules, WhatCannotBeFollowedIsReported) {
  const Graph graph = transformer(2, Attention::kUnsafeFunction);
  const auto warning = [&](const std::string& selector) {
    const auto all = warnings(graph, with_rules(R"({"action": "recompute", )" + selector + '}'));
    return all.size() == 1 ? all[0] : concat(all.size(), " warnings");
  };
  EXPECT_THAT(warning(R"("python_op": "FlashAttnFunc")"),
              HasSubstr("cannot recompute flash_attn.flash_attn_interface.FlashAttnFunc"));
  EXPECT_THAT(warning(R"("op": "geul")"), HasSubstr(R"(nothing; the nearest ops are "gelu")"));
  EXPECT_THAT(warning(R"("module": "layer.1.mlp")"), HasSubstr(R"(are "layers.1.mlp")"));
  EXPECT_THAT(warning(R"("python_op": "Flash")"), HasSubstr("the nearest PythonOps are"));
  EXPECT_THAT(warning(R"("op": "gelu", "occurrence": 2)"),
              HasSubstr("only the occurrences 0 to 1"));
  EXPECT_THAT(warning(R"("module": "*.down")"), HasSubstr("saves nothing"));
}

}  // namespace
}  // namespace lowtide::test
