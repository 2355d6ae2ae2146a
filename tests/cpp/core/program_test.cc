#include "core/schedule/program.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/schedule/simulate.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

using testing::HasSubstr;
using testing::ThrowsMessage;

constexpr Bytes kMiB = 1 << 20;

// Every tensor but the loss and its tangent takes 1 MiB.
constexpr std::string_view kChain = R"(lowtide 1
input %w: uint8[1048576] parameter "w"
%a: uint8[1048576] = f.a(%w) {random}
%v: uint8[1048576] view %a = aten.alias.default(%a)
%b: uint8[1048576] = f.b(%v)
%c: uint8[1048576] = f.c(%b)
%loss: uint8[] = f.sum(%c)
backward
%t: uint8[] = lowtide.tangent(0, None)
%gc: uint8[1048576] = f.gc(%t, %c)
%gb: uint8[1048576] = f.gb(%gc, %b)
%ga: uint8[1048576] = f.ga(%gb, %v)
lowtide.gradient(0, %ga)
output %loss)";

MemoryForecast forecast(const Graph& graph, const Schedule& schedule) {
  return simulate(graph, lower(graph, schedule), complete_bindings(graph), default_usage(graph));
}

Bytes captured_peak(const std::string& body) {
  const Graph graph = parse_graph("lowtide 1\ninput %x: uint8[100]\n" + body);
  return forecast(graph, captured_schedule(graph)).peak;
}

TEST(Simulate, RebuildingOneActivationLowersThePeakByIt) {
  const Graph graph = parse_graph(kChain);
  // a, b, c and gc meet at the first backward op; without a, three are left. The loss and its
  // tangent add a byte each.
  const MemoryForecast kept = forecast(graph, captured_schedule(graph));
  EXPECT_EQ(kept.peak, (4 * kMiB) + 2);
  EXPECT_EQ(kept.stashed, (3 * kMiB) + 1);
  EXPECT_EQ(forecast(graph, {{0, 2, 3, 4, 5, 6, 7, 0, 8, 9}, 4}).peak, (3 * kMiB) + 2);
}

TEST(Lower, ARebuiltStorageGetsNewViewsAndItsOldRandomNumbers) {
  const Graph graph = parse_graph(kChain);
  const Program program = lower(graph, {{0, 2, 3, 4, 5, 6, 7, 0, 8, 9}, 4});
  std::vector<NodeId> nodes;
  nodes.reserve(program.steps.size());
  for (const Step& step : program.steps) nodes.push_back(step.node);
  EXPECT_THAT(nodes, testing::ElementsAre(0, 1, 2, 3, 4, 5, 6, 7, 0, 1, 8, 9));
  EXPECT_TRUE(program.steps[0].saves_random);
  EXPECT_TRUE(program.steps[8].repeat);
  ASSERT_EQ(program.exposed.size(), 1);
  EXPECT_FALSE(program.exposed[0].saved_by_eager);
}

TEST(Simulate, OnlyADeadStorageIsOverwritten) {
  const std::string made = "%a: uint8[100] = f.a(%x)\n";
  EXPECT_EQ(captured_peak(made + "%a => %b: uint8[100] = f.b_(%a)\noutput %b"), 100);
  EXPECT_EQ(captured_peak(made + "%a => %b: uint8[100] = f.b_(%a)\noutput %b\noutput %a"), 200);
  EXPECT_EQ(captured_peak(made + "%b: uint8[100] = f.b(%a) {pointwise}\noutput %b"), 100);
  EXPECT_EQ(captured_peak(made + "%b: int8[100] = f.b(%a) {pointwise}\noutput %b"), 200);
}

TEST(Simulate, CountsThePlannedDeviceAndUpperBounds) {
  EXPECT_EQ(captured_peak("%a: uint8[9] = f.a(%x)\n%b: uint8[9] on \"cuda:0\" = f.b(%a)"), 512);
  EXPECT_EQ(captured_peak("symbol n = 1 dynamic max 100\n%a: int64[n] = f.nonzero(%x)"), 800);
}

TEST(Schedule, RefusesWhatWouldChangeResults) {
  const Graph graph = parse_graph(kChain);
  const auto refuses = [&](const Schedule& schedule, const char* cause) {
    EXPECT_THAT([&] { verify(graph, schedule); }, ThrowsMessage<GraphError>(HasSubstr(cause)));
  };
  refuses({{2, 0, 3, 4, 5, 6, 7, 8, 9}, 4}, "before one of its arguments");
  refuses({{0, 2, 3, 4, 5, 6, 6, 7, 8, 9}, 4}, "cannot be recomputed");
  refuses({{0, 2, 3, 4, 5, 6, 7, 8, 9}, 3}, "outside its phase");
  refuses({{0, 2, 3, 4, 5, 6, 7, 8}, 4}, "never runs");
  refuses({{0, 1}, 2}, "is a view");
  refuses({{42}, 0}, "does not exist");
}

TEST(Dataflow, ChoicesSizesAndCollectivesAreNeverRedone) {
  const Graph graph = parse_graph(R"(lowtide 1
symbol n = 1 dynamic
input %x: float32[4]
%a: int64[] = aten.argmax.default(%x)
%b: int64[n] = aten.nonzero.default(%x)
%c: float32[4] = _c10d_functional.all_reduce.default(%x)
%d: float32[n] = aten.rand.default([n]) {random})");
  const Dataflow flow(graph);
  EXPECT_THAT(flow.repeatable, testing::ElementsAre(false, false, false, true));
  EXPECT_THAT(flow.after[3], testing::ElementsAre(1));
}

TEST(SelectBackward, RunsOnlyTheSeededHeadAndSparesTheOther) {
  const Graph graph = parse_graph(R"(lowtide 1
input %p: uint8[4]
input %q: uint8[4]
%a: uint8[4] = f.a(%p)
%b: uint8[4] = f.b(%q)
backward
%ta: uint8[4] = lowtide.tangent(0, None)
%tb: uint8[4] = lowtide.tangent(1, None)
%gq: uint8[4] = f.gb(%tb, %b)
lowtide.gradient(1, %gq)
%gp: uint8[4] = f.ga(%ta, %a)
lowtide.gradient(0, %gp)
output %a
output %b)");
  const Program program = lower(graph, captured_schedule(graph));
  const BackwardSelection selection = select_backward(graph, program, {true, false});
  EXPECT_THAT(selection.runs,
              testing::ElementsAre(false, false, true, false, false, false, true, true));
  EXPECT_FALSE(selection.spared[program.outputs[0]]);
  EXPECT_TRUE(selection.spared[program.outputs[1]]);
}

// At each run, adds up the storages that it touches or that a later run reads before they are made.
Bytes naive_peak(const Graph& graph, const std::vector<NodeId>& runs) {
  const Dataflow flow(graph);
  const auto has = [](const std::vector<int>& ids, int id) {
    return std::ranges::count(ids, id) > 0;
  };
  Bytes peak = 0;
  for (std::size_t now = 0; now < runs.size(); ++now) {
    Bytes held = 0;
    for (ValueId v = 1; std::cmp_less(v, graph.values.size()); ++v) {
      bool live = has(flow.writes[runs[now]], v);
      for (std::size_t at = now; at < runs.size() && !has(flow.writes[runs[at]], v); ++at) {
        live = live || has(flow.reads[runs[at]], v);
      }
      held += live ? graph.values[v].bytes.evaluate_integer({}) : 0;
    }
    peak = std::max(peak, held);
  }
  return peak;
}

TEST(Simulate, AgreesWithANaiveCountOnRandomSchedules) {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    std::string text = "lowtide 1\ninput %v0: uint8[1]\n";
    Schedule schedule;
    for (unsigned n = 1; n <= 12; ++n) {
      text += concat("%v", n, ": uint8[", 1 + (random() % 100), "] = f.g(%v", random() % n, ", %v",
                     random() % n, ")\n");
      schedule.runs.push_back(static_cast<NodeId>(n - 1));
      while (random() % 2 == 0) schedule.runs.push_back(static_cast<NodeId>(random() % n));
    }
    schedule.backward_begin = schedule.runs.size();
    const Graph graph = parse_graph(text);
    EXPECT_EQ(forecast(graph, schedule).peak, naive_peak(graph, schedule.runs)) << text;
  }
}

}  // namespace
}  // namespace lowtide
