#include "recompute/rewrite/adapters.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "core/actions/fold_products.h"
#include "core/actions/narrow_product.h"
#include "core/actions/pad_product.h"
#include "core/ops/op_traits.h"
#include "recompute/cost/roofline.h"

namespace lowtide {
namespace {

// An adapter's layer is at least this many times as wide as its rank.
constexpr std::int64_t kWidthPerRank = 4;
// An estimate. With fewer elements, the launches that split the factors cost what is saved.
constexpr double kFewestWideElements = 1 << 20;

bool is_rank_for(const Expr& rank, const Expr& width) {
  const std::optional<std::int64_t> thin = rank.as_integer();
  return thin && *thin * kWidthPerRank <= width.as_integer().value_or(0);
}

// It widens what an earlier product has narrowed, perhaps with a scale between them, or the
// parts that narrow_product() has made of that.
bool ends_adapter(const Graph& graph, const ProductPatterns& patterns, NodeId n) {
  const std::optional<MatrixProduct> product = as_matrix_product(graph, n);
  if (!product || !is_rank_for(product->sizes[1], product->sizes[2])) return false;
  NodeId first = patterns.maker_of_all(product->left);
  if (first != kNone && graph.nodes[first].op == "aten.cat.default") return true;
  if (first != kNone && constant_scale(graph, first)) {
    first = patterns.maker_of_all(operands(graph.nodes[first]).front());
  }
  const auto narrowing = first == kNone ? std::nullopt : as_matrix_product(graph, first);
  return narrowing && narrowing->sizes[1].as_integer() > narrowing->sizes[2].as_integer();
}

// By value: it follows from a product or a multiplication that was rounded to bfloat16.
std::vector<bool> find_coarse_values(const Graph& graph) {
  std::vector<bool> coarse(graph.values.size());
  for (const Node& node : graph.nodes) {
    const std::vector<ValueId> read = operands(node);
    const bool inherits = std::ranges::any_of(read, [&](ValueId v) { return coarse[v]; });
    const bool rounds = op_info(node.op).contraction.products > 0 ||
                        (node.op == "aten.mul.Tensor" && read.size() == 2);
    for (const ValueId v : defined_values(node)) {
      const std::string& dtype = graph.values[v].dtype;
      coarse[v] =
          (inherits && dtype.find("float") != std::string::npos) || (rounds && dtype == "bfloat16");
    }
  }
  return coarse;
}

}  // namespace

std::vector<Record> find_cast_round_trips(const Graph& graph) {
  const ProductPatterns patterns(graph);
  std::vector<Record> records;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (patterns.cast_back(n) == kNone) continue;
    records.push_back({std::string(kDropCastAction), {node_name(graph, n)}});
  }
  return records;
}

std::vector<Record> find_adapter_scales(const Graph& graph) {
  const ProductPatterns patterns(graph);
  std::vector<Record> records;
  std::set<NodeId> taken;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const std::vector<NodeId> products = patterns.scaled_products(n);
    if (products.empty()) continue;
    const Value& scaled = graph.values[graph.nodes[n].results.front()];
    const auto is_thin = [&](NodeId reader) {
      const std::optional<MatrixProduct> product = as_matrix_product(graph, reader);
      return product && !taken.contains(reader) && !scaled.shape.empty() &&
             is_rank_for(product->sizes[graph.root(product->left) == scaled.root ? 2 : 0],
                         scaled.shape.back());
    };
    if (!std::ranges::all_of(products, is_thin)) continue;
    taken.insert(products.begin(), products.end());
    records.push_back({std::string(kScaleResultsAction), {node_name(graph, n)}});
  }
  return records;
}

std::vector<Record> find_full_adapters(const Graph& graph,
                                       const KernelProbe& has_attention_kernel) {
  const ProductPatterns patterns(graph);
  const Bindings sizes = complete_bindings(graph);
  const std::vector<bool> coarse = find_coarse_values(graph);
  // A GPU sums bfloat16 products into float32 if it is new enough for flash attention.
  std::map<std::string, bool> is_able;
  const auto pays = [&](ValueId id, const Expr& rank) {
    const Value& wide = graph.values[id];
    if (!wide.device.starts_with("cuda") || !is_rank_for(rank, wide.shape.back()) ||
        element_count(wide, sizes) < kFewestWideElements) {
      return false;
    }
    const auto [known, is_new] = is_able.emplace(wide.device, true);
    if (is_new && has_attention_kernel) {
      const Value query{.dtype = "bfloat16", .device = wide.device, .shape = {64}};
      known->second = has_attention_kernel(AttentionKernel::kCudaFlash, query);
    }
    return known->second;
  };
  std::vector<Record> records;
  std::set<NodeId> taken;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    const std::string action(kNarrowProductAction);
    if (const auto wide = widened_factor(graph, patterns, n)) {
      // Sixteen bits keep the bound only where eager's factor has the error of eight.
      const Value& result = graph.values[graph.nodes[n].results.front()];
      if (!coarse[wide->original] || !pays(wide->original, result.shape[1 - wide->position]))
        continue;
      taken.insert(n);
      records.push_back({action, {node_name(graph, n)}});
    } else if (const auto rounded = rounded_result(graph, patterns, n)) {
      const Value& left = graph.values[operands(graph.nodes[rounded->product]).front()];
      if (taken.contains(rounded->product) || is_column_major(left) ||
          !pays(graph.nodes[n].results.front(), left.shape[1])) {
        continue;
      }
      records.push_back({action, {node_name(graph, rounded->product), node_name(graph, n)}});
    }
  }
  return records;
}

std::vector<Record> find_adapter_sums(const Graph& graph) {
  const ProductPatterns patterns(graph);
  std::vector<Record> records;
  std::set<NodeId> folded;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    std::vector<Term> terms = patterns.terms(n);
    const auto has_adapter = [&](const Term& term) {
      return folded.contains(term.maker) || ends_adapter(graph, patterns, term.maker);
    };
    if (std::ranges::none_of(terms, has_adapter)) continue;
    // The layer's own product is bound by arithmetic, and so reads the other term at no cost.
    if (has_adapter(terms[0])) std::swap(terms[0], terms[1]);
    if (!patterns.can_add(terms[0], terms[1])) std::swap(terms[0], terms[1]);
    if (!patterns.can_add(terms[0], terms[1])) continue;
    folded.insert(n);
    records.push_back(
        {std::string(kFoldSumAction), {node_name(graph, n), node_name(graph, terms[0].maker)}});
  }
  return records;
}

std::vector<Pass> adapter_passes(const KernelProbe& has_attention_kernel) {
  const auto full = [=](const Graph& graph) {
    return find_full_adapters(graph, has_attention_kernel);
  };
  return {find_cast_round_trips, find_adapter_scales, full, find_adapter_sums};
}

}  // namespace lowtide
