#include "core/providers/assignment.h"

#include <algorithm>
#include <set>
#include <unordered_map>
#include <utility>

#include "core/actions/assign.h"
#include "core/error.h"
#include "core/ops/op_traits.h"
#include "core/providers/accountant.h"
#include "core/providers/portability.h"

namespace lowtide {
namespace {

class Assigner {
 public:
  Assigner(const Graph& graph, const PlacementOptions& options, std::vector<std::string>& warnings)
      : graph_(graph),
        options_(options),
        warnings_(warnings),
        portability_(graph),
        flow_(graph),
        accountant_(graph, options.statistics),
        home_(provider_on(options.home)),
        last_(static_cast<int>(options.providers.size()) - 1),
        count_(static_cast<NodeId>(graph.nodes.size())) {}

  std::vector<Record> run() {
    for (NodeId n = 0; n < count_; ++n) {
      const std::string device = device_of(graph_, n);
      captured_.push_back(provider_on(device));
      const bool moves = device == options_.home && portability_.can_move(n);
      claimed_.push_back(moves ? kNone : captured_[n]);
    }
    find_leaders();
    reserve();
    warn_of_fixed_nodes();
    if (!options_.statistics.empty() && accountant_.basis() != Accountant::Basis::kStatistics) {
      warnings_.emplace_back("the statistics file names no node of this model, and is ignored");
    }
    for (int provider = 0; provider <= last_; ++provider) claim(provider);
    const Placement placement = complete(claimed_);
    warn_of_excess(placement);
    warn_of_shared_weights(placement);
    return records(placement);
  }

 private:
  [[nodiscard]] const std::string& name(int provider) const {
    return options_.providers[provider].name;
  }

  [[nodiscard]] int provider_on(const std::string& device) const {
    const auto found = std::ranges::find(options_.providers, device, &Provider::device);
    if (found == options_.providers.end()) throw GraphError("no provider runs on " + device);
    return static_cast<int>(found - options_.providers.begin());
  }

  [[nodiscard]] bool is_free_weight(int index) const {
    const Input& input = graph_.inputs[index];
    return options_.weights.contains(input.label) && portability_.can_move_input(index) &&
           graph_.values[input.value].device == options_.home;
  }

  [[nodiscard]] int settled_provider(int index) const {
    if (!is_free_weight(index))
      return provider_on(graph_.values[graph_.inputs[index].value].device);
    const std::string& settled = options_.weights.at(graph_.inputs[index].label);
    return settled.empty() ? kNone : find_provider(options_.providers, settled);
  }

  // The nodes of one call in the user's code, forward and backward, fit a provider or not together.
  void find_leaders() {
    std::unordered_map<int, NodeId> by_call;
    for (NodeId n = 0; n < count_; ++n) {
      const Node& node = graph_.nodes[n];
      NodeId leader = n;
      if (node.phase == Phase::kBackward) {
        // Without a call, it follows the latest forward node that its operands stand for.
        leader = kNone;
        for (const ValueId value : operands(node)) {
          if (graph_.is_input(value)) continue;
          leader = std::max(leader, leaders_[graph_.values[value].producer]);
        }
      }
      if (node.call != kNone) leader = by_call.try_emplace(node.call, leader).first->second;
      leaders_.push_back(leader);
    }
  }

  // A rule comes first, and then the provider that a call's weights are on already.
  void reserve() {
    std::vector<int> by_weight(graph_.nodes.size(), kNone);
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      if (!is_free_weight(i)) continue;
      for (const NodeId reader : flow_.readers[graph_.inputs[i].value]) {
        if (leaders_[reader] != kNone) by_weight[leaders_[reader]] = settled_provider(i);
      }
    }
    const std::vector<LayerRule>& rules = options_.rules.rules();
    std::vector<int> providers;
    providers.reserve(rules.size());
    for (const LayerRule& rule : rules) {
      providers.push_back(find_provider(options_.providers, rule.device));
    }
    std::vector<bool> used(rules.size());
    const std::vector<std::string> annotations = inherited_annotations(graph_);
    for (NodeId n = 0; n < count_; ++n) {
      const int rule =
          options_.rules.match(annotations[n].empty() ? graph_.module_path(n) : annotations[n]);
      if (rule != kNone) used[rule] = true;
      ruled_.push_back(rule == kNone ? kNone : providers[rule]);
      const bool follows_weight = ruled_[n] == kNone && leaders_[n] != kNone;
      reserved_.push_back(follows_weight ? by_weight[leaders_[n]] : ruled_[n]);
    }

    std::ranges::copy(options_.rules.warnings(), std::back_inserter(warnings_));
    std::set<std::string> unknown;
    for (int r = 0; std::cmp_less(r, rules.size()); ++r) {
      if (providers[r] == kNone && unknown.insert(rules[r].device).second) {
        warnings_.push_back(concat("layer_assignment: there is no device \"", rules[r].device,
                                   "\" here, so its nodes are placed as if they had no rule"));
      }
      if (!used[r] && options_.rules.match(rules[r].text) == r) {
        warnings_.push_back(concat("layer_assignment: ", rules[r].spelling(),
                                   " matches no node. Rules name paths, as in named_modules()."));
      }
    }
  }

  // Takes calls in forward order, up to the first that does not fit.
  void claim(int provider) {
    const auto limit = options_.limits.find(name(provider));
    const bool is_limited = limit != options_.limits.end();
    const bool takes_others = provider == 0 || provider == last_ || is_limited;
    const auto claims_before = [&](NodeId cut) {
      std::vector<int> claimed = claimed_;
      for (NodeId n = 0; n < count_; ++n) {
        const bool sees = reserved_[n] == provider || (takes_others && reserved_[n] < provider);
        const NodeId place = leaders_[n] == kNone ? count_ - 1 : leaders_[n];
        if (claimed[n] == kNone && sees && place < cut) claimed[n] = provider;
      }
      return claimed;
    };
    const auto fits = [&](NodeId cut) {
      return accountant_.need(complete(claims_before(cut)), provider) < limit->second;
    };
    NodeId cut = count_;
    if (is_limited && provider != last_ && !fits(cut)) {
      cut = 0;
      for (NodeId beyond = count_; beyond - cut > 1;) {
        const NodeId middle = (cut + beyond) / 2;
        (fits(middle) ? cut : beyond) = middle;
      }
    }
    claimed_ = claims_before(cut);
  }

  // What is unclaimed goes to the last provider, and weights and their gradients follow the nodes.
  [[nodiscard]] Placement complete(std::vector<int> claimed) const {
    std::ranges::replace(claimed, kNone, last_);
    Placement placement{.nodes = std::move(claimed)};
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      const std::vector<NodeId>& readers = flow_.readers[graph_.inputs[i].value];
      const int settled = settled_provider(i);
      const int reading = readers.empty() ? last_ : placement.nodes[readers.front()];
      placement.inputs.push_back(settled == kNone ? reading : settled);
    }
    for (NodeId n = 0; n < count_; ++n) {
      const Node& node = graph_.nodes[n];
      if (node.op == ops::kGradient) placement.nodes[n] = placement.inputs[index_argument(node)];
    }
    for (const Output& output : graph_.outputs) {
      placement.outputs.push_back(provider_on(graph_.values[output.value].device));
    }
    return placement;
  }

  void warn_of_fixed_nodes() {
    std::set<std::string_view> fixed;
    for (NodeId n = 0; n < count_; ++n) {
      const Node& node = graph_.nodes[n];
      // With the CPU as home, every node is on offer to the GPU.
      const int wanted = ruled_[n] == kNone && home_ == last_ ? 0 : ruled_[n];
      const bool computes = !graph_.is_view(n) && !defined_values(node).empty() &&
                            !hands_over(node) && node.op != ops::kSnapshot;
      if (computes && claimed_[n] == home_ && wanted != kNone && wanted != home_) {
        fixed.insert(without_overload(node.op));
      }
    }
    if (fixed.empty()) return;
    std::string list;
    for (const std::string_view op : fixed) list += concat(list.empty() ? "" : ", ", op);
    warnings_.push_back(concat("these ops stay with ", name(home_),
                               ", where the inputs are, since they draw random numbers or have no "
                               "equal kernel elsewhere: ",
                               list));
  }

  void warn_of_excess(const Placement& placement) {
    for (int provider = 0; provider <= last_; ++provider) {
      const auto limit = options_.limits.find(name(provider));
      if (limit == options_.limits.end()) continue;
      const Bytes need = accountant_.need(placement, provider);
      if (need < limit->second) continue;
      warnings_.push_back(concat(name(provider), " needs ", need, " bytes for what cannot go to ",
                                 "another provider, and its limit is ", limit->second));
    }
  }

  void warn_of_shared_weights(const Placement& placement) {
    std::vector<std::string> shared;
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      const auto is_elsewhere = [&](NodeId n) { return placement.nodes[n] != placement.inputs[i]; };
      const Input& input = graph_.inputs[i];
      if (is_free_weight(i) && std::ranges::any_of(flow_.readers[input.value], is_elsewhere)) {
        shared.push_back(input.label);
      }
    }
    if (shared.empty()) return;
    warnings_.push_back(concat(
        shared.front(), shared.size() > 1 ? concat(" and ", shared.size() - 1, " more") : "",
        ": read by a provider that does not hold it, so every step copies it and its gradient"));
  }

  [[nodiscard]] std::vector<Record> records(const Placement& placement) const {
    std::map<std::pair<int, bool>, std::vector<std::string>> groups;  // By provider and move.
    for (NodeId n = 0; n < count_; ++n) {
      std::string node = node_name(graph_, n);
      if (node.empty() || graph_.is_view(n)) continue;
      groups[{placement.nodes[n], placement.nodes[n] != captured_[n]}].push_back(std::move(node));
    }
    std::vector<Record> found;
    found.reserve(groups.size() + options_.weights.size());
    for (auto& [key, nodes] : groups) {
      found.push_back(claim_record(options_.providers[key.first], key.second, std::move(nodes)));
    }
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      const Input& input = graph_.inputs[i];
      if (!options_.weights.contains(input.label)) continue;
      const int provider = placement.inputs[i];
      const bool moves = provider != provider_on(graph_.values[input.value].device);
      found.push_back(weight_record(options_.providers[provider], moves, input.label));
    }
    return found;
  }

  const Graph& graph_;
  const PlacementOptions& options_;
  std::vector<std::string>& warnings_;
  Portability portability_;
  Dataflow flow_;
  Accountant accountant_;
  int home_, last_;
  NodeId count_;
  // By node. Providers, or kNone.
  std::vector<int> captured_, ruled_, reserved_, claimed_;
  std::vector<NodeId> leaders_;  // The first forward node of its call, or kNone.
};

}  // namespace

std::vector<Record> find_assignment(const Graph& graph, const PlacementOptions& options,
                                    std::vector<std::string>& warnings) {
  if (options.providers.empty()) return {};
  return Assigner(graph, options, warnings).run();
}

}  // namespace lowtide
