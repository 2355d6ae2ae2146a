#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/actions/replay.h"
#include "core/schedule/simulate.h"
#include "core/text/graph_text.h"
#include "recompute/step/pipeline.h"

namespace lowtide {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

// y = (silu(a) * b) @ w, with a = x @ w and b = a @ w.
constexpr const char* kGate = R"(lowtide 1
symbol n = 512
scope 0 "" "Net"
input %n: scalar
input %x: float32[n, 256]
input %w: float32[256, 256] parameter "w"
forward
  %a: float32[n, 256] = aten.mm.default(%x, %w) {scope=0, origin="matmul", call=0}
  %b: float32[n, 256] = aten.mm.default(%a, %w) {scope=0, origin="matmul", call=1}
  %s: float32[n, 256] = aten.silu.default(%a) {scope=0, origin="silu", call=2}
  %m: float32[n, 256] = aten.mul.Tensor(%s, %b) {scope=0, origin="mul", call=3}
  %y: float32[n, 256] = aten.mm.default(%m, %w) {scope=0, origin="matmul", call=4}
backward
  %gy: float32[n, 256] = lowtide.tangent(0, None)
  %gm: float32[n, 256] = aten.mm.default(%gy, %w)
  %gb: float32[n, 256] = aten.mul.Tensor(%gm, %s)
  %gs: float32[n, 256] = aten.mul.Tensor(%gm, %b)
  %back: float32[n, 256] = aten.mm.default(%gb, %w)
  %ga: float32[n, 256] = aten.silu_backward.default(%gs, %a)
  %mt: float32[256, n] strides[1, 256] view %m = aten.t.default(%m)
  %gw: float32[256, 256] = aten.mm.default(%mt, %ga)
  lowtide.gradient(2, %gw)
  lowtide.gradient(1, %back)
output %y
)";

Optimized optimized(const std::string& text, const PipelineOptions& options) {
  return optimize(simplified(parse_graph(text)), options);
}

// The values that each kernel computes, as "a b c".
std::vector<std::string> kernels(const Graph& graph) {
  std::vector<std::string> found;
  for (const Node& node : graph.nodes) {
    if (node.op != ops::kFused) continue;
    std::string& names = found.emplace_back();
    for (NodeId n = 0; n < std::ssize(node.body->graph.nodes); ++n) {
      names += (n == 0 ? "" : " ") + node_name(node.body->graph, n);
    }
  }
  return found;
}

Bytes stashed(const Optimized& result) {
  const Graph& graph = result.graph;
  return simulate(graph, lower(graph, result.preferred), {{"n", 512}}, default_usage(graph))
      .stashed;
}

std::string replaced(std::string text, const std::string& old, const std::string& with) {
  return text.replace(text.find(old), old.size(), with);
}

TEST(Fuser, RecomputesInsideBackwardKernelsAndNeverCountsTheTemporary) {
  const Optimized result = optimized(kGate, {.has_budget = true});
  EXPECT_THAT(kernels(result.graph), ElementsAre("s m", "s gb gs ga"));
  EXPECT_EQ(stashed(result), stashed(optimized(kGate, {.exact = true})) - Bytes{512} * 256 * 4);
  EXPECT_NO_THROW(verify(result.plain, result.unfused(result.preferred)));
}

TEST(Fuser, WithoutABudgetRecomputesOnlyWhatThePlanAsks) {
  EXPECT_THAT(kernels(optimized(kGate, {}).graph), ElementsAre("gb gs ga"));
  const Plan plan =
      parse_plan(R"({"version": 1, "rules": [{"action": "recompute", "op": "silu"}]})", "plan");
  EXPECT_THAT(kernels(optimized(kGate, {.recompute = {plan}}).graph), ElementsAre("s gb gs ga"));
}

TEST(Fuser, KeepsWhatThePlanKeeps) {
  const Plan plan =
      parse_plan(R"({"version": 1, "rules": [{"action": "keep", "op": "silu"}]})", "plan");
  EXPECT_THAT(kernels(optimized(kGate, {.recompute = {plan}, .has_budget = true}).graph),
              ElementsAre("gb gs ga"));
}

TEST(Fuser, ExactFusesNothing) {
  EXPECT_THAT(kernels(optimized(kGate, {.has_budget = true, .exact = true}).graph), ElementsAre());
}

TEST(Fuser, NoKernelSpansAnOpThatItDependsOn) {
  const std::string text =
      replaced(kGate, "silu_backward.default(%gs", "silu_backward.default(%back");
  EXPECT_THAT(kernels(optimized(text, {}).graph), ElementsAre());
}

TEST(Fuser, GradientsThatMayBeAbsentApartStayApart) {
  std::string text =
      replaced(kGate, "  %gb:", "  %gother: float32[n, 256] = lowtide.tangent(1, None)\n  %gb:");
  text = replaced(text, "mul.Tensor(%gm, %b)", "mul.Tensor(%gother, %b)") + "output %b\n";
  EXPECT_THAT(kernels(optimized(text, {}).graph), ElementsAre("gs ga"));
}

TEST(Fuser, ARewriteAndARecomputationOfClaimedNodesEndUpInTheProvidersPartition) {
  const std::string text = R"(lowtide 1
input %x: bfloat16[8192, 768] on "cuda:0"
input %w: bfloat16[768, 50257] on "cuda:0" parameter "w"
forward
  %a: bfloat16[8192, 50257] on "cuda:0" = aten.mm.default(%x, %w)
  %t: bfloat16[8192, 50257] on "cuda:0" = aten.tanh.default(%a)
  %y: bfloat16[8192, 50257] on "cuda:0" = aten.mul.Scalar(%t, 30.0)
backward
  %gy: bfloat16[8192, 50257] on "cuda:0" = lowtide.tangent(0, None)
  %ga: bfloat16[8192, 50257] on "cuda:0" = aten.tanh_backward.default(%gy, %t)
  %xt: bfloat16[768, 8192] strides[1, 768] on "cuda:0" view %x = aten.t.default(%x)
  %gw: bfloat16[768, 50257] on "cuda:0" = aten.mm.default(%xt, %ga)
  lowtide.gradient(1, %gw)
output %y
)";
  const std::string gpu(kCudaProvider);
  PipelineOptions options{
      .recompute = {parse_plan(
          R"({"version": 1, "rules": [{"action": "recompute", "op": "aten.tanh"}]})", "plan")}};
  options.placement = {.providers = {{gpu, "cuda:0", true}, {std::string(kCpuProvider), "cpu"}},
                       .home = "cuda:0",
                       .limits = {{gpu, Bytes{1} << 40}},
                       .weights = {{"w", ""}}};
  const Optimized result = optimized(text, options);

  EXPECT_EQ(result.records.front().action, "assign");
  const auto partition = std::ranges::find_if(result.graph.nodes, [](const Node& node) {
    return node.op == ops::kFused && node.phase == Phase::kBackward;
  });
  ASSERT_NE(partition, result.graph.nodes.end());
  EXPECT_EQ(partition->provider, gpu);
  std::vector<std::string> inside;
  for (const Node& node : partition->body->graph.nodes) {
    EXPECT_EQ(node.provider, gpu);
    inside.push_back(node.op);
  }
  EXPECT_THAT(inside, ::testing::IsSupersetOf({"aten.tanh.default", "aten.tanh_backward.default",
                                               "aten.slice_backward.default"}));
}

TEST(Fuser, RecordsReplayToTheSameGraph) {
  const Optimized result = optimized(kGate, {.has_budget = true});
  Graph graph = simplified(parse_graph(kGate));
  EXPECT_TRUE(replay(graph, result.records).empty());
  EXPECT_EQ(to_text(graph), to_text(result.graph));
}

TEST(Fuser, RecordsThatCannotHoldAreSkippedWithTheReason) {
  const auto reason = [](std::vector<std::string> nodes, const std::string& text = kGate) {
    Graph graph = simplified(parse_graph(text));
    const std::vector<Record> records{{"fuse_backward", std::move(nodes)}};
    const std::vector<SkippedRecord> skipped = replay(graph, records);
    EXPECT_THAT(kernels(graph), ElementsAre());
    return skipped.at(0).reason;
  };
  EXPECT_THAT(reason({"gs", "nothing"}), HasSubstr("is gone"));
  EXPECT_THAT(reason({"gm", "gs"}), HasSubstr("cannot be in a kernel"));
  EXPECT_THAT(reason({"s", "m"}), HasSubstr("other pass"));
  EXPECT_THAT(reason({"gb", "ga"}, replaced(kGate, "default(%gs, %a)", "default(%back, %a)")),
              HasSubstr("cannot run at one time"));
}

constexpr const char* kCudnnNorm = R"(lowtide 1
input %x: float32[64, 16, 8] on "cuda:0"
input %w: float32[16] on "cuda:0"
forward
  %y: float32[64, 16, 8] on "cuda:0", %m: float32[16] on "cuda:0", %s: float32[16] on "cuda:0", %r: uint8[0] on "cuda:0" = aten.cudnn_batch_norm.default(%x, %w, %w, None, None, true, 0.1, 1e-05)
  %z: float32[64, 16, 8] on "cuda:0" = aten.relu.default(%y)
output %z
)";

TEST(Fuser, CudnnsBatchNormIsReplacedOnlyIfNothingElseNeedsItsBuffer) {
  const auto replayed = [](const std::string& text, const std::string& name) {
    Graph graph = parse_graph(text);
    const std::vector<Record> records{{"native_batch_norm", {name}}};
    const bool was_skipped = !replay(graph, records).empty();
    EXPECT_EQ(was_skipped, graph.nodes.front().op == "aten.cudnn_batch_norm.default");
    return !was_skipped;
  };
  const Graph graph = parse_graph(kCudnnNorm);
  EXPECT_TRUE(replayed(kCudnnNorm, node_name(graph, 0)));
  EXPECT_FALSE(replayed(kCudnnNorm, node_name(graph, 1)));
  EXPECT_FALSE(replayed(std::string(kCudnnNorm) + "output %r\n", node_name(graph, 0)));
}

}  // namespace
}  // namespace lowtide
