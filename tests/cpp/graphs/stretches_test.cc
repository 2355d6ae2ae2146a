#include "orttraining/cuda_graphs/stretches.h"

#include <gtest/gtest.h>

#include "core/error.h"
#include "core/text/graph_text.h"

namespace lowtide {
namespace {

// Two chains of nine kernels on a GPU. `middle` makes %b0 from %a9.
std::size_t stretches_around(std::string_view middle) {
  const auto chain = [](char name) {
    std::string text;
    for (int i = 1; i <= 9; ++i) {
      text += concat('%', name, i, ": float32[4] on \"cuda:0\" = aten.sin.default(%", name, i - 1,
                     ")\n");
    }
    return text;
  };
  const Graph graph = parse_graph(concat(R"(lowtide 1
symbol u = 1 dynamic
input %a0: float32[4] on "cuda:0"
input %host: float32[]
input %mask: bool[4] on "cuda:0"
input %indices: int64[4] on "cuda:0"
input %number: float32[] on "cuda:0"
%u: scalar = aten._local_scalar_dense.default(%host)
)",
                                         chain('a'), "%b0: float32[4] on \"cuda:0\" ", middle, '\n',
                                         chain('b'), "output %b9"));
  return find_stretches(graph, lower(graph, captured_schedule(graph)), "cuda:0").all.size();
}

TEST(Stretches, GoOnThroughPlainLaunches) {
  for (const char* middle :
       {"= aten.mul.Tensor(%a9, %number)", "= aten.index.Tensor(%a9, [%indices])",
        "= aten.native_dropout.default(%a9, 0.5, true) {random}",
        "view %a9 = aten.t.default(%a9)"}) {
    EXPECT_EQ(stretches_around(middle), 1U) << middle;
  }
}

TEST(Stretches, EndWhereTheHostHasAPart) {
  for (const char* middle :
       {"= aten.mul.Tensor(%a9, %host)", "= aten.mul.Tensor(%a9, u)",
        "= aten.index.Tensor(%a9, [%mask])", "= aten.masked_fill.Tensor(%a9, %mask, %number)",
        "= aten._scaled_dot_product_efficient_attention.default(%a9)",
        "= custom.op.default(%a9)"}) {
    EXPECT_EQ(stretches_around(middle), 2U) << middle;
  }
}

}  // namespace
}  // namespace lowtide
