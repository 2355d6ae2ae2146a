#include "core/fusion/partition_keys.h"

#include <gtest/gtest.h>

#include "core/fusion/node_groups.h"
#include "core/text/graph_text.h"

namespace lowtide::fusion {
namespace {

// Each pair of nodes differs from the first pair in one respect, but for the second pair.
constexpr const char* kPairs = R"(lowtide 1
input %x: float32[8, 8]
input %y: float32[8, 8]
input %turned: float32[8, 8] strides[1, 8]
forward
  %a0: float32[8, 8] = aten.mul.Tensor(%x, 2)
  %b0: float32[8, 8] = aten.div.Tensor(%a0, %x)
  %a1: float32[8, 8] = aten.mul.Tensor(%y, 2)
  %b1: float32[8, 8] = aten.div.Tensor(%a1, %y)
  %a2: float32[8, 8] = aten.mul.Tensor(%x, 3)
  %b2: float32[8, 8] = aten.div.Tensor(%a2, %x)
  %a3: float32[8, 8] = aten.mul.Tensor(%x, 2)
  %b3: float32[8, 8] = aten.div.Tensor(%x, %a3)
  %a4: float32[8, 8] = aten.mul.Tensor(%x, 2)
  %b4: float32[8, 8] = aten.div.Tensor(%a4, %y)
  %a5: float32[8, 8] = aten.mul.Tensor(%turned, 2)
  %b5: float32[8, 8] = aten.div.Tensor(%a5, %turned)
  %a6: float32[8, 8] = aten.mul.Tensor(%x, 2)
  %b6: float32[8, 8] = aten.mul.Tensor(%a6, %x)
  %a7: float32[8, 8] = aten.mul.Tensor(%x, 2)
  %b7: float32[8, 8] = aten.div.Tensor(%a7, %x)
output %b0
output %b1
output %b2
output %b3
output %b4
output %b5
output %b6
output %b7
output %a7
)";

TEST(PartitionKeys, AreEqualOnlyWhereTheNodesComputeTheSame) {
  const Graph graph = parse_graph(kPairs);
  const NodeGroups groups(graph);
  PartitionKeys keys(graph);
  const auto key = [&](int pair) { return keys(groups.partition({2 * pair, (2 * pair) + 1})); };
  EXPECT_EQ(key(0), key(1));
  for (int pair = 2; pair < 8; ++pair) EXPECT_NE(key(0), key(pair)) << pair;
}

}  // namespace
}  // namespace lowtide::fusion
