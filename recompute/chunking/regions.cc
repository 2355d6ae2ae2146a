#include "recompute/chunking/regions.h"

#include <algorithm>
#include <utility>

#include "core/actions/chunk/chunk_ops.h"
#include "core/actions/chunk/chunk_region.h"
#include "recompute/chunking/kernel_regions.h"
#include "recompute/chunking/row_stretches.h"
#include "recompute/chunking/score_regions.h"
#include "recompute/cost/roofline.h"

namespace lowtide {
namespace {

// A product starts a region if it makes rows more than this many times as wide.
constexpr double kWidening = 2;
// A long context has more positions than the first, and at least the second for each unit of width.
constexpr std::int64_t kLongestOrdinary = 4096, kLengthPerWidth = 4;

bool is_product(const Graph& graph, const Node& node) {
  return is_matrix_product(node) || is_product_by_groups(graph, node);
}

// Grows a region from one product.
class Growth {
 public:
  Growth(const Graph& graph, const Dataflow& flow, const Bindings& sizes, NodeId seed)
      : graph_(graph),
        flow_(flow),
        sizes_(sizes),
        rules_(graph, graph.values[graph.nodes[seed].results[0]].shape[0]),
        narrow_(element_count(graph.values[factors_of(graph.nodes[seed]).rows], sizes)),
        inside_(graph.values.size()),
        waiting_{seed} {}

  WideRegion run() {
    try {
      while (!waiting_.empty()) {
        while (!waiting_.empty()) add(waiting_.extract(waiting_.begin()).value());
        // Such as the maximum that a softmax subtracts from each row.
        for (const NodeId n : nodes_between(graph_, flow_, region_.nodes)) waiting_.insert(n);
      }
      const ChunkRegion checked(graph_, flow_, region_.nodes);
      const bool masks = checked.masking_loss != kNone;
      region_.skips = masks && checked.masks_forward;
      // Running both passes together must not cost backward its skipped rows.
      region_.early = checked.lead.has_value() && masks == region_.skips;
    } catch (const Unchunkable& error) {
      region_.refusal = error.what();
    }
    return std::move(region_);
  }

 private:
  [[nodiscard]] bool is_wide(ValueId root) const {
    return element_count(graph_.values[root], sizes_) > narrow_;
  }

  // Whether the nodes that make this storage could join.
  bool can_make(ValueId root) {
    const NodeId n = graph_.values[root].producer;
    if (n == kNone) return false;
    const std::optional<RowUse> use = rules_.use(n, inside_);
    return use && use->result >= 0 &&
           std::ranges::all_of(graph_.nodes[n].writes,
                               [&](const Write& w) { return can_make(graph_.root(w.target)); });
  }

  // The gradient of an output that no node reads is not reached from it.
  void await_tangents(ValueId root) {
    for (NodeId n = 0; std::cmp_less(n, graph_.nodes.size()); ++n) {
      const Node& node = graph_.nodes[n];
      if (node.op != ops::kTangent) continue;
      if (graph_.root(graph_.outputs[index_argument(node)].value) == root) waiting_.insert(n);
    }
  }

  void add(NodeId n) {
    if (!members_.insert(n).second) return;
    const Node& node = graph_.nodes[n];
    const std::optional<RowUse> use = rules_.use(n, inside_);
    if (!use) {
      throw Unchunkable(graph_.describe(n) + " is not known to treat rows independently");
    }
    region_.nodes.push_back(n);
    const std::vector<ValueId> read = operands(node);
    for (std::size_t i = 0; i < read.size(); ++i) {
      const ValueId root = graph_.root(read[i]);
      if (use->operands[i] == kShared || inside_[root] || !is_wide(root)) continue;
      if (can_make(root) && rules_.axis_of(read[i]) == use->operands[i]) {
        waiting_.insert(graph_.values[root].producer);
      }
    }
    if (use->result == kSummed) return;
    for (const ValueId root : flow_.writes[n]) {
      inside_[root] = true;
      if (is_wide(root)) {
        region_.wide.push_back(root);
        waiting_.insert(flow_.readers[root].begin(), flow_.readers[root].end());
        if (flow_.returned[root]) await_tangents(root);
      } else if (is_product(graph_, node) && node.phase == Phase::kForward) {
        region_.kind = WideRegion::Kind::kMlp;
      }
      if (node.op == kNllLoss) break;
    }
  }

  const Graph& graph_;
  const Dataflow& flow_;
  const Bindings& sizes_;
  RowRules rules_;
  double narrow_;  // The elements of the rows that the product widens.
  std::vector<bool> inside_;
  std::set<NodeId> waiting_, members_;
  WideRegion region_;
};

bool widens(const Graph& graph, const Node& node, const Bindings& sizes) {
  if (node.phase != Phase::kForward || !is_product(graph, node)) return false;
  const auto weight = std::span(graph.values[factors_of(node).weight].shape).last(2);
  return as_double(weight[1].evaluate(sizes)) > kWidening * as_double(weight[0].evaluate(sizes));
}

}  // namespace

bool Context::is_long(const Bindings& sizes) const {
  const std::int64_t positions = length.evaluate_integer(sizes);
  return positions > kLongestOrdinary &&
         positions >= kLengthPerWidth * width.evaluate_integer(sizes);
}

bool Context::may_be_long() const {
  const std::optional<std::int64_t> positions = length.as_integer();
  return !positions || Context{*positions, width.as_integer().value_or(0)}.is_long({});
}

std::vector<WideRegion> find_wide_regions(const Graph& graph, const std::set<std::string>& kept) {
  const Dataflow flow(graph);
  const Bindings sizes = complete_bindings(graph);
  std::vector<NodeId> seeds;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (widens(graph, graph.nodes[n], sizes)) seeds.push_back(n);
  }
  // Largest weight first: an adapter's product then joins its layer's region, and starts none.
  std::ranges::stable_sort(seeds, std::greater<>(), [&](NodeId n) {
    return element_count(graph.values[factors_of(graph.nodes[n]).weight], sizes);
  });

  std::vector<WideRegion> regions;
  std::set<NodeId> seen;
  for (const NodeId seed : seeds) {
    if (seen.contains(seed)) continue;
    WideRegion region = Growth(graph, flow, sizes, seed).run();
    const bool overlaps =
        std::ranges::any_of(region.nodes, [&](NodeId n) { return seen.contains(n); });
    seen.insert(region.nodes.begin(), region.nodes.end());
    if (!region.wide.empty() && !overlaps) regions.push_back(std::move(region));
  }
  std::ranges::move(find_score_regions(graph, flow), std::back_inserter(regions));
  for (WideRegion& region : regions) {
    for (const ValueId root : region.wide) {
      if (!region.refusal.empty() || !kept.contains(graph.values[root].name)) continue;
      region.is_kept = true;
      region.refusal = "the plan keeps " + graph.describe(graph.values[root].producer);
    }
  }
  std::ranges::sort(regions, {}, [](const WideRegion& region) { return region.nodes.front(); });

  // An early region holds its gradients until backward reaches it, which is soon only for the last.
  const auto last = std::find_if(regions.rbegin(), regions.rend(),
                                 [](const WideRegion& region) { return region.refusal.empty(); });
  for (auto at = regions.rbegin(); at != regions.rend(); ++at) at->early &= at == last;

  if (auto stretches = find_stretch_region(graph, kept)) regions.push_back(*std::move(stretches));
  std::ranges::move(find_kernel_regions(graph, regions), std::back_inserter(regions));
  return regions;
}

}  // namespace lowtide
