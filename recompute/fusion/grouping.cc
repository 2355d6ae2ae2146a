#include "recompute/fusion/grouping.h"

#include <algorithm>
#include <functional>
#include <optional>
#include <set>
#include <utility>

#include "core/fusion/node_groups.h"
#include "recompute/cost/roofline.h"
#include "recompute/fusion/kernel_cost.h"

namespace lowtide::fusion {
namespace {

constexpr std::size_t kMaxMembers = 64;
// A tensor with this many times fewer elements than another is small beside it.
constexpr double kSmallFactor = 8;

class Grouping {
 public:
  using Rule = std::function<bool(const Group&)>;

  Grouping(const Graph& graph, Phase phase)
      : graph_(graph), groups_(graph), kernels_(graph, groups_), costs_(graph.nodes.size()) {
    for (auto n = static_cast<NodeId>(graph.nodes.size()); n-- > 0;) {
      if (graph.nodes[n].phase != phase || !groups_.may_fuse(n)) continue;
      if (const std::optional<double> cost = kernels_.of({n})) {
        costs_[n] = std::min(*cost, library_cost(graph, groups_, n));
        last_first_.push_back(n);
      }
    }
  }

  [[nodiscard]] const Dataflow& flow() const { return groups_.flow(); }
  [[nodiscard]] double elements(ValueId value) const {
    return element_count(graph_.values[value], groups_.sizes());
  }

  // Each node joins all of its readers, or else as many as it can.
  void join_readers(const Rule& allows) {
    for (const NodeId n : last_first_) {
      std::vector<NodeId> readers;
      for (const ValueId storage : flow().writes[n]) {
        std::ranges::copy_if(flow().readers[storage], std::back_inserter(readers),
                             [&](NodeId reader) { return costs_[reader].has_value(); });
      }
      if (try_merge(n, readers, allows) || readers.size() < 2) continue;
      for (const NodeId reader : readers) try_merge(n, {reader}, allows);
    }
  }

  void join_siblings() {
    for (const NodeId n : last_first_) {
      for (const ValueId storage : flow().reads[n]) {
        if (elements(storage) * kSmallFactor <= largest_in(groups_.group_of(n))) continue;
        const std::vector<NodeId>& readers = flow().readers[storage];
        const auto next = std::find_if(std::ranges::upper_bound(readers, n), readers.end(),
                                       [&](NodeId reader) { return costs_[reader].has_value(); });
        if (next != readers.end()) try_merge(n, {*next}, [](const Group&) { return true; });
      }
    }
  }

  [[nodiscard]] double largest_in(const Group& group) const {
    double largest = 0;
    for (const NodeId n : group) {
      for (const ValueId value : operands(graph_.nodes[n])) {
        largest = std::max(largest, elements(value));
      }
      for (const ValueId value : flow().writes[n]) largest = std::max(largest, elements(value));
    }
    return largest;
  }

  [[nodiscard]] std::vector<Group> result() const {
    std::vector<Group> found;
    for (auto n = last_first_.rbegin(); n != last_first_.rend(); ++n) {
      if (groups_.group_of(*n).back() == *n) found.push_back(groups_.group_of(*n));
    }
    return found;
  }

 private:
  bool try_merge(NodeId node, const std::vector<NodeId>& others, const Rule& allows) {
    std::set<NodeId> leaders{groups_.group_of(node).back()};
    for (const NodeId other : others) leaders.insert(groups_.group_of(other).back());
    if (leaders.size() < 2) return false;
    Group merged;
    double apart = 0;
    for (const NodeId leader : leaders) {
      std::ranges::copy(groups_.group_of(leader), std::back_inserter(merged));
      apart += *costs_[leader];
    }
    std::ranges::sort(merged);
    if (merged.size() > kMaxMembers || !allows(merged) || !groups_.may_merge(merged)) return false;
    const std::optional<double> together = kernels_.of(merged);
    if (!together || *together >= apart) return false;
    groups_.merge(merged);
    costs_[merged.back()] = together;
    return true;
  }

  const Graph& graph_;
  NodeGroups groups_;
  KernelCosts kernels_;
  std::vector<std::optional<double>> costs_;  // By fusable node; of a group, at its last one.
  std::vector<NodeId> last_first_;            // The fusable nodes.
};

}  // namespace

std::vector<Group> group_freely(const Graph& graph, Phase phase) {
  Grouping grouping(graph, phase);
  grouping.join_readers([](const Group&) { return true; });
  grouping.join_siblings();
  return grouping.result();
}

std::vector<Group> group_forward(const Graph& graph, const std::vector<bool>& repeated,
                                 bool stashing) {
  Grouping grouping(graph, Phase::kForward);
  const Dataflow& flow = grouping.flow();
  grouping.join_readers([&](const Group& group) {
    const auto is_inside = [&](NodeId n) { return std::ranges::binary_search(group, n); };
    const auto is_outside = [&](NodeId n) {
      return !is_inside(n) && (stashing || graph.nodes[n].phase == Phase::kForward);
    };
    const double largest = grouping.largest_in(group);
    for (const NodeId n : group) {
      if (repeated[n] != repeated[group.back()]) return false;
      for (const ValueId storage : flow.writes[n]) {
        const std::vector<NodeId>& readers = flow.readers[storage];
        if (grouping.elements(storage) * kSmallFactor > largest &&
            std::ranges::any_of(readers, is_inside) &&
            (flow.returned[storage] || std::ranges::any_of(readers, is_outside))) {
          return false;
        }
      }
    }
    return true;
  });
  return grouping.result();
}

}  // namespace lowtide::fusion
