#include "recompute/rewrite/padding.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <random>

#include "core/actions/pad_product.h"
#include "core/actions/replay.h"
#include "core/error.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

using testing::IsEmpty;

// A linear layer with a bias, and the two products of its backward.
Graph unaligned_head(int rows, int width, int classes, const std::string& dtype,
                     const std::string& device) {
  const auto type = [&](int first, int second, bool turned = false) {
    return concat(dtype, '[', first, ", ", second, ']',
                  turned ? concat(" strides[1, ", first, ']') : "", " on \"", device, '"');
  };
  return parse_graph(
      concat("lowtide 1\ninput %x: ", type(rows, width), "\ninput %w: ", type(classes, width),
             "\ninput %b: ", dtype, '[', classes, "] on \"", device, "\"\n%wt: ",
             type(width, classes, true), " view %w = aten.t.default(%w)\n%y: ", type(rows, classes),
             " = aten.addmm.default(%b, %x, %wt, 1, 1)\nbackward\n%g: ", type(rows, classes),
             " = lowtide.tangent(0, None)\n%wtt: ", type(classes, width),
             " view %w = aten.t.default(%wt)\n%gx: ", type(rows, width),
             " = aten.mm.default(%g, %wtt)\n%gt: ", type(classes, rows, true),
             " view %g = aten.t.default(%g)\n%gw: ", type(classes, width),
             " = aten.mm.default(%gt, %x)\nlowtide.gradient(0, %gx)\nlowtide.gradient(1, "
             "%gw)\noutput %y"));
}

// Reads the graph's ops as matrices of integers, with no regard to layout.
using Matrix = std::vector<std::vector<int>>;

std::map<std::string, Matrix> evaluate(const Graph& graph) {
  std::map<std::string, Matrix> known;
  const auto make = [&](ValueId id, const auto& element) {
    const Value& value = graph.values[id];
    const auto rows = value.shape.size() == 2 ? *value.shape.front().as_integer() : 1;
    Matrix matrix(rows, std::vector<int>(*value.shape.back().as_integer()));
    for (std::size_t i = 0; i < matrix.size(); ++i) {
      for (std::size_t j = 0; j < matrix[i].size(); ++j) matrix[i][j] = element(i, j);
    }
    known[value.name] = matrix;
  };
  std::mt19937 random(1);
  const auto draw = [&](auto, auto) { return static_cast<int>(random() % 9) + 1; };
  for (const Input& input : graph.inputs) make(input.value, draw);
  for (const Node& node : graph.nodes) {
    if (node.results.empty()) continue;
    std::vector<Matrix> in;
    for (const ValueId id : operands(node)) in.push_back(known.at(graph.values[id].name));
    make(node.results[0], [&](std::size_t i, std::size_t j) {
      if (in.empty()) return draw(i, j);
      if (node.op.starts_with("aten.t")) return in[0].at(j).at(i);
      if (node.op.starts_with("aten.slice_backward")) {
        return i < in[0].size() && j < in[0][i].size() ? in[0][i][j] : 0;
      }
      if (in.size() == 1) return in[0].at(i).at(j);
      const Matrix& left = in[in.size() - 2];
      EXPECT_EQ(left[0].size(), in.back().size());
      int sum = in.size() == 3 ? in[0][0].at(j) : 0;
      for (std::size_t k = 0; k < left[0].size(); ++k) sum += left.at(i)[k] * in.back()[k].at(j);
      return sum;
    });
  }
  return known;
}

TEST(Padding, AlignsALargeVocabularyWithOneCopyOfEachOperand) {
  Graph graph = unaligned_head(8192, 768, 50257, "bfloat16", "cuda:0");
  const std::vector<Record> records = find_padding(graph);
  ASSERT_EQ(records.size(), 3U);
  EXPECT_THAT(replay(graph, records), IsEmpty());
  EXPECT_THAT(find_padding(graph), IsEmpty());
  EXPECT_EQ(std::ranges::count(graph.nodes, "aten.slice_backward.default", &Node::op), 3);
  EXPECT_THAT(to_text(graph),
              testing::HasSubstr("slice_backward.default(%w, [50264, 768], 0, 0, 50257"));
  EXPECT_THAT(to_text(graph),
              testing::HasSubstr("slice_backward.default(%g, [8192, 50264], 1, 0, 50257"));
}

TEST(Padding, LeavesWhatWouldGainNothing) {
  EXPECT_THAT(find_padding(unaligned_head(8192, 768, 50257, "bfloat16", "cpu")), IsEmpty());
  EXPECT_THAT(find_padding(unaligned_head(8192, 768, 50257, "float32", "cuda:0")), IsEmpty());
  EXPECT_THAT(find_padding(unaligned_head(8191, 768, 50264, "float16", "cuda:0")), IsEmpty());
  EXPECT_THAT(find_padding(unaligned_head(128, 768, 1001, "float16", "cuda:0")), IsEmpty());
  EXPECT_THAT(find_padding(unaligned_head(1 << 20, 63, 64, "float16", "cuda:0")), IsEmpty());
}

TEST(Padding, ChangesNoResultWhicheverSizesArePadded) {
  const Graph plain = unaligned_head(3, 5, 11, "bfloat16", "cpu");
  const auto expected = evaluate(plain);
  const std::array<std::string, 8> choices{"", "m", "k", "n", "mk", "mn", "kn", "mkn"};
  std::mt19937 random(2);
  for (int round = 0; round < 100; ++round) {
    Graph graph = plain;
    std::vector<Record> records;
    for (const char* node : {"y", "gx", "gw"}) {
      records.push_back(
          {std::string(kPadProductAction), {node}, {{"sizes", choices[random() % 8]}}});
    }
    std::ranges::shuffle(records, random);
    ASSERT_THAT(replay(graph, records), IsEmpty());
    const auto actual = evaluate(graph);
    for (const char* name : {"y", "gx", "gw"}) ASSERT_EQ(actual.at(name), expected.at(name));
  }
}

}  // namespace
}  // namespace lowtide
