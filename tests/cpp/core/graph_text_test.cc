#include "core/text/graph_text.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <random>
#include <sstream>

#include "core/error.h"
#include "core/ir/simplify.h"
#include "core/ir/verifier.h"

namespace lowtide {
namespace {

using testing::HasSubstr;
using testing::Not;
using testing::ThrowsMessage;

std::string sample(const std::string& name = "graph_v1.txt") {
  std::ostringstream text;
  text << std::ifstream(LOWTIDE_SOURCE_DIR "/tests/samples/" + name).rdbuf();
  return text.str();
}

void expect_refusal(const std::string& body, const std::string& cause) {
  EXPECT_THAT([&] { parse_graph("lowtide 1\ninput %x: float32[4]\n" + body); },
              ThrowsMessage<GraphError>(HasSubstr(cause)));
}

TEST(GraphText, TheVersionOneSampleRoundTrips) {
  const Graph graph = parse_graph(sample());
  EXPECT_EQ(to_text(graph), sample());
  EXPECT_EQ(graph.module_path(1), "fc");
  EXPECT_EQ(labelled_text(graph, graph.values[graph.outputs[0].value].bytes), "16*x_dim0");
}

TEST(GraphText, EveryKindOfItemRoundTrips) {
  const std::string text = R"(lowtide 1
symbol n = 5 dynamic max 8
symbol t = 0.5 dynamic
scope 0 "a \"b\" # \\ \n" "Net"
input %x: bfloat16[8] on "cuda:0" buffer "x"
forward
  %s: bfloat16[8] on "cuda:0" = lowtide.snapshot(%x)
  %i: int64[n, 1] strides[1, n] bytes 64 = aten.nonzero.default(%s)
  %t: scalar = aten._local_scalar_dense.default(%s)
  %c: context on "cuda:0" bytes 4*n, _, %s => %u: bfloat16[8] on "cuda:0" = lowtide.python(0, [%s, t, None]) {scratch=n, random, effect}
  my.op.default([true, false, [-inf, 1e-06]], "float32", floordiv(n, 2) + -1) {effect}
backward
output %u updates 0
)";
  EXPECT_EQ(to_text(parse_graph(text)), text);
}

TEST(GraphText, BodiesRoundTripAndInheritDeclarations) {
  const std::string text = sample("graph_bodies_v1.txt");
  const Graph graph = parse_graph(text);
  EXPECT_EQ(to_text(graph), text);
  EXPECT_EQ(graph.nodes[0].annotation, "head");
  EXPECT_EQ(graph.nodes[0].provider, "cpu");
  const Body& outer = *graph.nodes[0].body;
  EXPECT_EQ(outer.graph.symbols.size(), 2);
  const Body& inner = *outer.graph.nodes[0].body;
  EXPECT_EQ(inner.reusable, std::vector{0});
  EXPECT_EQ(inner.recomputed_from, std::vector{1});
  EXPECT_EQ(inner.graph.symbols.size(), 2);
  EXPECT_EQ(inner.graph.module_path(0), "fc");
}

TEST(GraphText, RefusesBrokenBodies) {
  const std::string node = "%y: float32[4] = lowtide.fused([%x])\n";
  const std::string opening = node + "body\ninput %x: float32[4]\n";
  expect_refusal("body\nend", "must follow its node");
  expect_refusal("end", "no body is open");
  expect_refusal(opening, "ends inside a body");
  expect_refusal(opening + "end", "needs a body with its operands and results");
  expect_refusal(node + "body reusable[1]\ninput %x: float32[4]\nend", "no operand 1");
  expect_refusal(opening + "backward\nf.g()", "a body has no backward");
  std::string nested;
  for (int depth = 0; depth < 9; ++depth) nested += opening;
  expect_refusal(nested, "nested more than 8 deep");
}

TEST(GraphText, FaultsNameTheirPlace) {
  expect_refusal("%y: float32[4] = aten.neg.default(%z)", "line 3, column 37: %z is not defined");
  expect_refusal("%x: float32[4] = aten.neg.default(%x)", "defined twice");
  expect_refusal("%y: float33[4] = aten.neg.default(%x)", "unknown dtype");
  expect_refusal("f.g(" + std::string(100, '['), "nested more than 64");
  EXPECT_THAT([] { parse_graph("lowtide 2"); }, ThrowsMessage<GraphError>(HasSubstr("version 2")));
  EXPECT_THAT([] { parse_graph("{}"); }, ThrowsMessage<GraphError>(HasSubstr("not a Lowtide")));
}

TEST(Verifier, RefusesBrokenGraphs) {
  expect_refusal("%y: float32[k] = aten.neg.default(%x)", "symbol k has no value");
  expect_refusal("%y: float32[4] = aten.neg.default(%y)", "read before it is defined");
  expect_refusal("%y: float32[4] strides[1, 1] = aten.neg.default(%x)", "one stride per size");
  expect_refusal("%y: float32[4] view %x = aten.ones.default([4])", "share the storage");
  expect_refusal("%x => %y: float32[5] = aten.neg_.default(%x)", "must have the type of %x");
  expect_refusal("backward\nlowtide.gradient(3, %x)", "no input 3");
  expect_refusal("backward\n%y: float32[4] = aten.neg.default(%x)\noutput %y", "made in backward");
  expect_refusal("%y: float32[4] = aten.neg.default(%x)\noutput %y updates 0", "only be read by a");
}

TEST(GraphText, DamagedTextIsReadOrRefusedButNeverCrashes) {
  std::mt19937 random(2);
  const std::string text = sample();
  int refused = 0;
  for (int trial = 0; trial < 3000; ++trial) {
    std::string damaged = text;
    damaged[random() % text.size()] = text[random() % text.size()];
    damaged.erase(random() % text.size(), random() % 4);
    try {
      const std::string printed = to_text(parse_graph(damaged));
      EXPECT_EQ(to_text(parse_graph(printed)), printed);
    } catch (const GraphError&) {
      ++refused;
    }
  }
  EXPECT_GT(refused, 1000);
}

TEST(Simplify, RemovesDeadNodesButNotDrawsOrSizes) {
  Graph graph = parse_graph(R"(lowtide 1
symbol n = 1 dynamic
input %x: float32[4]
%dead: float32[4] = aten.neg.default(%x)
%noise: float32[4] = aten.rand.default([4]) {random}
%n: scalar = aten._local_scalar_dense.default(%x)
%y: float32[n] = aten.ones.default([n])
output %y)");
  remove_dead_nodes(graph);
  verify(graph);
  EXPECT_EQ(graph.nodes.size(), 3);
  EXPECT_THAT(to_text(graph), Not(HasSubstr("%dead")));
}

}  // namespace
}  // namespace lowtide
