#include "flash_attn/attention_patterns.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "core/actions/replay.h"
#include "core/error.h"
#include "core/text/graph_text.h"
#include "flash_attn/mask_analysis.h"

namespace lowtide {
namespace {

using testing::HasSubstr;
using testing::IsEmpty;
using testing::Not;

// `mask` makes %m from %s and %visible; `unmask` makes %gs from %gm.
Graph attention_on_cuda(std::string_view mask, std::string_view unmask) {
  Graph graph = parse_graph(concat(R"(lowtide 1
symbol n = 12
input %q: bfloat16[6, n, 16]
input %kt: bfloat16[6, 16, n] strides[16*n, 1, 16]
input %v: bfloat16[6, n, 16]
input %visible: bool[6, 1, n]
%s: bfloat16[6, n, n] = aten.bmm.default(%q, %kt)
)",
                                   mask, R"(
%p: bfloat16[6, n, n] = aten._softmax.default(%m, -1, false)
%o: bfloat16[6, n, 16] = aten.bmm.default(%p, %v)
backward
%go: bfloat16[6, n, 16] = lowtide.tangent(0, None)
%pt: bfloat16[6, n, n] strides[n*n, 1, n] view %p = aten.transpose.int(%p, 1, 2)
%gv: bfloat16[6, n, 16] = aten.bmm.default(%pt, %go)
%vt: bfloat16[6, 16, n] strides[16*n, 1, 16] view %v = aten.transpose.int(%v, 1, 2)
%gp: bfloat16[6, n, n] = aten.bmm.default(%go, %vt)
%gm: bfloat16[6, n, n] = aten._softmax_backward_data.default(%gp, %p, -1, "bfloat16")
)",
                                   unmask, R"(
%k: bfloat16[6, n, 16] view %kt = aten.transpose.int(%kt, 1, 2)
%gq: bfloat16[6, n, 16] = aten.bmm.default(%gs, %k)
lowtide.gradient(0, %gq)
lowtide.gradient(2, %gv)
output %o)"));
  for (Value& value : graph.values) value.device = "cuda:0";
  for (Node& node : graph.nodes) node.provider = "Mine";
  return graph;
}

Graph scaled() {
  return attention_on_cuda("%m: bfloat16[6, n, n] = aten.div.Tensor(%s, 4)",
                           "%gs: bfloat16[6, n, n] = aten.div.Tensor(%gm, 4)");
}

std::string rewritten(Graph graph, const KernelProbe& probe) {
  EXPECT_THAT(replay(graph, find_attention(graph, probe)), IsEmpty());
  for (const Node& node : graph.nodes) EXPECT_EQ(node.provider, "Mine");
  return to_text(graph);
}

const KernelProbe any_kernel = [](AttentionKernel, const Value&) { return true; };

TEST(Attention, TakesTheBestKernelThatTheGpuHas) {
  const std::string flash = rewritten(scaled(), any_kernel);
  EXPECT_THAT(flash, HasSubstr("flash_attention_backward"));
  EXPECT_THAT(flash, HasSubstr("0.0, false, false, 0.25)"));
  EXPECT_THAT(flash, Not(HasSubstr("softmax")));
  const auto only_efficient = [](AttentionKernel kernel, const Value&) {
    return kernel == AttentionKernel::kCudaEfficient;
  };
  EXPECT_THAT(rewritten(scaled(), only_efficient), HasSubstr("efficient_attention_backward"));
  EXPECT_THAT(find_attention(scaled(), {}), IsEmpty());
}

TEST(Attention, GivesTheEfficientKernelAMaskWithAlignedRows) {
  const std::string text = rewritten(
      attention_on_cuda("%m: bfloat16[6, n, n] = aten.where.ScalarOther(%visible, %s, -1e9)",
                        "%gs: bfloat16[6, n, n] = aten.where.ScalarOther(%visible, %gm, 0)"),
      any_kernel);
  EXPECT_THAT(text, HasSubstr("efficient_attention.default"));
  EXPECT_THAT(text, HasSubstr("bfloat16[6, 1, 1, 8*floordiv("));
}

TEST(Attention, IsLeftWhereTwoProvidersShareIt) {
  Graph graph = scaled();
  graph.nodes[2].provider = "Another";
  EXPECT_THAT(find_attention(graph, any_kernel), IsEmpty());
}

TEST(Attention, SkipsARecordThatDoesNotFitItsNodes) {
  const Record good = find_attention(scaled(), any_kernel).at(0);
  for (const auto& [key, value] : std::map<std::string, std::string>{
           {"kernel", "cpu_flash"}, {"mask", "added"}, {"nodes", "SPOqpv"}, {"scale", "nan"}}) {
    Graph graph = scaled();
    Record record = good;
    record.parameters[key] = value;
    EXPECT_EQ(replay(graph, {&record, 1}).size(), 1U) << key;
    EXPECT_EQ(graph.nodes.size(), scaled().nodes.size());
  }
  Graph graph = scaled();
  EXPECT_EQ(replay(graph, std::vector{good, good}).size(), 1U);
}

std::string sides(std::string_view nodes) {
  const Graph graph = parse_graph(concat(R"(lowtide 1
symbol n = 4
input %given: bool[n, n]
%i: int64[n] = aten.arange.default(n)
%row: int64[n, 1] view %i = aten.unsqueeze.default(%i, 1)
%next: int64[n] = aten.add.Tensor(%i, 1, 1)
%ones: bool[n, n] = aten.ones.default([n, n])
%lower: bool[n, n] = aten.tril.default(%ones, 0)
)",
                                         nodes, "\noutput %m"));
  const auto triangle = as_triangle(graph, graph.outputs[0].value);
  return triangle ? concat(triangle->lower, ' ', triangle->upper) : "unknown";
}

TEST(MaskAnalysis, ProvesOnlyWhatHoldsForEverySize) {
  const std::pair<std::string_view, std::string_view> cases[] = {
      {"%m: bool[n, n] = aten.le.Tensor(%i, %row)", "1 0"},
      {"%m: bool[n, n] = aten.gt.Tensor(%i, %row)", "0 1"},
      {"%m: bool[n, n] = aten.lt.Tensor(%i, %row)", "unknown"},
      {"%m: bool[n, n] = aten.ge.Tensor(%i, %row)", "unknown"},
      {"%m: bool[n, n] = aten.le.Tensor(%next, %row)", "unknown"},
      {"%m: bool[n, 1] = aten.ge.Scalar(%row, 0)", "1 1"},
      {"%m: bool[n, 1] = aten.ge.Scalar(%row, 1)", "unknown"},
      {"%m: bool[n, n] = aten.triu.default(%ones, 1)", "0 1"},
      {"%m: bool[n, n] = aten.triu.default(%ones, 0)", "unknown"},
      {"%m: bool[n, n] = aten.tril.default(%given, 0)", "unknown"},
      {"%m: bool[n, n] = aten.bitwise_and.Tensor(%lower, %given)", "unknown"},
      {"%m: bool[n, n] view %lower = aten.t.default(%lower)", "unknown"},
      {"%m: bool[1, n] view %lower = aten.slice.Tensor(%lower, 0, 0, 1, 1)", "unknown"},
      {"%m: bool[n - 1, n] view %lower = aten.slice.Tensor(%lower, 0, 1, n, 1)", "unknown"},
      {"%m: bool[2, 2] view %lower = aten.view.default(%lower, [2, 2])", "unknown"},
      {"%m: float32[n, n] = aten.where.Scalar(%lower, 0.0, -inf)", "0 -inf"},
      {"%m: float16[n, n] = aten.where.Scalar(%lower, 0.0, -1e9)", "unknown"}};
  for (const auto& [nodes, expected] : cases) EXPECT_EQ(sides(nodes), expected) << nodes;
}

}  // namespace
}  // namespace lowtide
