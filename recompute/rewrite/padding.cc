#include "recompute/rewrite/padding.h"

#include <utility>

#include "core/actions/pad_product.h"

namespace lowtide {
namespace {

// Estimates. Below the first, the launches of the copies take longer than the product. The second
// supposes that a GPU does about 200 flops in the time of one byte, and that an unaligned kernel
// takes three times as long as an aligned one.
constexpr double kMinFlops = 4e9;
constexpr double kMinFlopsPerCopiedByte = 100;

std::string sizes_to_pad(const Graph& graph, const MatrixProduct& product, const Bindings& sizes) {
  // Only a size that lies along memory in some matrix sets the alignment of that one's rows.
  const bool left_turned = is_column_major(graph.values[product.left]);
  const std::array<bool, 3> along_memory{
      left_turned, !left_turned || is_column_major(graph.values[product.right]), true};
  std::string letters;
  std::array<bool, 3> padded{};
  std::array<double, 3> extent{};
  for (std::size_t d = 0; d < 3; ++d) {
    padded[d] =
        along_memory[d] && product.sizes[d].as_integer().value_or(0) % kProductAlignment != 0;
    extent[d] = as_double(product.sizes[d].evaluate(sizes));
    if (padded[d]) letters += "mkn"[d];
  }
  double copied = 0;
  for (std::size_t d = 0; d < 3; ++d) {
    const std::size_t next = (d + 1) % 3;
    if (padded[d] || padded[next]) copied += 4 * extent[d] * extent[next];  // Read and written.
  }
  const double flops = 2 * extent[0] * extent[1] * extent[2];
  return flops >= kMinFlops && flops >= kMinFlopsPerCopiedByte * copied ? letters : "";
}

}  // namespace

std::vector<Record> find_padding(const Graph& graph) {
  const Bindings sizes = complete_bindings(graph);
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const std::optional<MatrixProduct> product = as_matrix_product(graph, n);
    if (!product) continue;
    const Value& left = graph.values[product->left];
    if (!left.device.starts_with("cuda") || (left.dtype != "bfloat16" && left.dtype != "float16")) {
      continue;
    }
    if (std::string letters = sizes_to_pad(graph, *product, sizes); !letters.empty()) {
      records.push_back(
          {std::string(kPadProductAction), {node_name(graph, n)}, {{"sizes", std::move(letters)}}});
    }
  }
  return records;
}

}  // namespace lowtide
