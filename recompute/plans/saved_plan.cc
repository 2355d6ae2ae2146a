#include "recompute/plans/saved_plan.h"

#include <algorithm>
#include <map>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/ops/op_traits.h"
#include "recompute/plans/pinned_schedule.h"
#include "recompute/plans/plan_source.h"
#include "recompute/select/activations.h"
#include "recompute/select/constraints.h"
#include "recompute/select/rule_match.h"
#include "recompute/select/scheduler.h"

namespace lowtide {
namespace {

// Past this many kinds of module and op, rules name only ops.
constexpr std::size_t kMaxGroups = 64;

// "layers.*.mlp" for "layers.3.mlp". Characters that a glob would interpret become "?".
std::string generalize(const std::string& path) {
  std::string pattern;
  for (std::string_view name : split(path, ".")) {
    if (!pattern.empty()) pattern += '.';
    if (!name.empty() && name.find_first_not_of("0123456789") == std::string_view::npos) {
      pattern += '*';
      continue;
    }
    for (const char c : name) pattern += c == '*' || c == '[' || c == '\\' ? '?' : c;
  }
  return pattern;
}

// Writes the rules that lead from a level to a given schedule, as nearly as rules can.
class RuleWriter {
 public:
  RuleWriter(const Activations& activations, const Schedule& schedule)
      : activations_(activations),
        held_(held_storages(activations, schedule)),
        rebuilt_(held_.size()),
        offloaded_(held_.size()) {
    for (const Transfer& transfer : schedule.transfers) offloaded_[transfer.storage] = true;
    for (std::size_t at = schedule.backward_begin; at < schedule.runs.size(); ++at) {
      for (const ValueId storage : activations.flow.reads[schedule.runs[at]]) {
        if (!held_[storage]) rebuilt_[storage] = true;
      }
    }
  }

  [[nodiscard]] Plan plan_from(int level) const {
    Plan plan{.layerwise = level};
    // Keeping a PythonOp or attention keeps its arguments too, which then need no rules.
    for (const bool opaque : {true, false}) {
      const std::vector<Demand> base = resolve_constraints(activations_, {}, plan).demands;
      Groups groups = find_groups(base, opaque, /*by_module=*/true);
      if (groups.size() > kMaxGroups) groups = find_groups(base, opaque, /*by_module=*/false);
      add_rules(groups, plan);
    }
    const Groups offloads = find_offloads(/*by_module=*/true);
    add_rules(offloads.size() > kMaxGroups ? find_offloads(/*by_module=*/false) : offloads, plan);
    return plan;
  }

 private:
  // The action, the module's pattern, whether the name is that of a PythonOp, and the name.
  using Selector = std::tuple<Action, std::string, bool, std::string>;
  using Groups = std::map<Selector, std::vector<NodeId>>;

  static bool names_all_of_an_op(const Rule& rule) {
    return !rule.ops.empty() && std::holds_alternative<occurrence::All>(rule.occurrences);
  }

  void add_rules(const Groups& groups, Plan& plan) const {
    for (const auto& [selector, nodes] : groups) {
      Rule rule = rule_for(selector, nodes);
      Rule* last = plan.rules.empty() ? nullptr : &plan.rules.back();
      if (last != nullptr && names_all_of_an_op(*last) && names_all_of_an_op(rule) &&
          last->action == rule.action && last->modules == rule.modules) {
        last->ops.push_back(rule.ops.front());
      } else {
        plan.rules.push_back(std::move(rule));
      }
    }
  }

  // The opaque nodes, or else the others, that `base` treats differently from the schedule.
  [[nodiscard]] Groups find_groups(const std::vector<Demand>& base, bool opaque,
                                   bool by_module) const {
    const Graph& graph = activations_.graph;
    const auto lacks_keep = [&](ValueId v) {
      return held_[v] && is_dropped(activations_, base, v);
    };
    const auto lacks_drop = [&](ValueId v) {
      return rebuilt_[v] && !is_dropped(activations_, base, v);
    };
    const auto is_rebuilt = [&](ValueId v) { return rebuilt_[v] && !lacks_drop(v); };
    Groups groups;
    for (const NodeId n : activations_.captured.runs) {
      const Node& node = graph.nodes[n];
      const bool python = node.op == ops::kPython;
      if (!activations_.flow.repeatable[n] || opaque != (python || is_attention_kernel(node.op)))
        continue;
      const std::vector<ValueId>& results = activations_.flow.writes[n];
      // A result that the node rebuilds along with a dropped one needs no rule of its own.
      const bool keep = std::ranges::any_of(results, lacks_keep);
      const bool drop =
          std::ranges::any_of(results, lacks_drop) && std::ranges::none_of(results, is_rebuilt);
      if (!keep && !drop) continue;
      groups[selector_of(n, keep ? Action::kKeep : Action::kRecompute, by_module)].push_back(n);
    }
    return groups;
  }

  [[nodiscard]] Groups find_offloads(bool by_module) const {
    Groups groups;
    for (const NodeId n : activations_.captured.runs) {
      if (std::ranges::any_of(activations_.flow.writes[n],
                              [&](ValueId v) { return offloaded_[v]; })) {
        groups[selector_of(n, Action::kOffload, by_module)].push_back(n);
      }
    }
    return groups;
  }

  [[nodiscard]] Selector selector_of(NodeId n, Action action, bool by_module) const {
    const Node& node = activations_.graph.nodes[n];
    const bool python = node.op == ops::kPython;
    return {action, by_module ? generalize(activations_.graph.module_path(n)) : "", python,
            python ? node.origin : std::string(without_overload(node.op))};
  }

  [[nodiscard]] Rule rule_for(const Selector& selector, const std::vector<NodeId>& nodes) const {
    const auto& [action, module, python, name] = selector;
    Rule rule{.action = action};
    if (!module.empty()) rule.modules = {module};
    (python ? rule.python_ops : rule.ops) = {name};

    const std::vector<Match> matches = match_rule(activations_, {}, rule);
    occurrence::Indices indices;
    for (std::int64_t i = 0; i < std::ssize(matches); ++i) {
      if (std::ranges::binary_search(nodes, matches[i].nodes.front())) indices.push_back(i);
    }
    const std::int64_t count = std::ssize(indices);
    if (count == 0 || count == std::ssize(matches)) return rule;
    if (indices.back() == count - 1) {
      rule.occurrences = occurrence::First{count};
    } else if (indices.front() == std::ssize(matches) - count) {
      rule.occurrences = occurrence::Last{count};
    } else {
      rule.occurrences = std::move(indices);
    }
    return rule;
  }

  const Activations& activations_;
  // By value. Backward reads it from the forward pass, or else only from a run in backward.
  std::vector<bool> held_, rebuilt_;
  std::vector<bool> offloaded_;  // By value.
};

// The shortest first. Level 2 is no base, since whether it compromises depends on the call's sizes.
std::vector<Plan> approximations(const Activations& activations, const Schedule& schedule) {
  const RuleWriter writer(activations, schedule);
  std::vector<Plan> plans = {writer.plan_from(0), writer.plan_from(1)};
  std::ranges::stable_sort(plans, {}, [](const Plan& plan) { return plan.rules.size(); });
  return plans;
}

Plan with_schedule(Plan plan, const Activations& activations, const Schedule& schedule) {
  plan.description =
      "The schedule holds for one graph; the rules apply to any other. Delete the schedule to edit "
      "the rules.";
  plan.schedule = pin(activations, schedule);
  return plan;
}

}  // namespace

Plan plan_for(const Graph& graph, const Schedule& schedule) {
  verify(graph, schedule);
  const Activations activations(graph);
  std::vector<Plan> plans = approximations(activations, schedule);
  for (const Plan& plan : plans) {
    const Constraints constraints = resolve_constraints(activations, {}, plan);
    if (schedule_recomputation(activations, constraints.demands) == schedule) return plan;
  }
  return with_schedule(std::move(plans.front()), activations, schedule);
}

Plan plan_for(const Graph& graph, const Schedule& schedule, std::vector<Record> records,
              const Graph& plain, const Schedule& plain_schedule) {
  verify(graph, schedule);
  Plan plan = with_schedule(approximations(Activations(plain), plain_schedule).front(),
                            Activations(graph), schedule);
  plan.schedule->records = std::move(records);
  return plan;
}

}  // namespace lowtide
