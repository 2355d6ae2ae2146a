#include "recompute/select/rule_match.h"

#include <fnmatch.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <string>
#include <utility>

#include "core/ops/op_traits.h"

namespace lowtide {
namespace {

bool glob_matches(const std::string& pattern, const std::string& text) {
  return fnmatch(pattern.c_str(), text.c_str(), 0) == 0;
}

// Containers such as ModuleList are never called, and have no scope. So a pattern also matches
// whatever lies below the path that it names.
bool path_matches(const std::string& pattern, const std::string& path) {
  return glob_matches(pattern, path) || glob_matches(pattern + ".*", path);
}

// Leading parts of the qualified name may be left out.
bool function_matches(const std::string& pattern, const std::string& qualified_name) {
  return glob_matches(pattern, qualified_name) || glob_matches("*." + pattern, qualified_name);
}

bool aten_name_matches(std::string_view name, std::string_view op) {
  const std::string_view base = base_name(op);
  const std::string_view qualified = without_overload(op);
  const std::size_t base_begin = qualified.find('.') + 1;
  return name == op || name == qualified || name == qualified.substr(base_begin) || name == base ||
         name == qualified.substr(0, base_begin + base.size());
}

class RuleMatcher {
 public:
  RuleMatcher(const Activations& activations, const Rule& rule)
      : activations_(activations), graph_(activations.graph), rule_(rule) {
    for (const Scope& scope : graph_.scopes) {
      ScopeId call = scope.parent == kNone ? kNone : calls_[scope.parent];
      const auto matches = [&](const std::string& glob) { return path_matches(glob, scope.path); };
      if (call == kNone && std::ranges::any_of(rule.modules, matches)) {
        call = static_cast<ScopeId>(calls_.size());
      }
      calls_.push_back(call);
    }
  }

  [[nodiscard]] bool in_modules(NodeId n) const {
    return rule_.modules.empty() || module_call(n) != kNone;
  }

  [[nodiscard]] std::vector<Match> run() const {
    std::vector<Match> matches;
    std::map<Group, std::size_t> places;
    for (std::size_t at = 0; at < activations_.captured.backward_begin; ++at) {
      const NodeId n = activations_.captured.runs[at];
      if (!in_modules(n)) continue;
      const Group group = group_of(n);
      if (group.first == Unit::kNothing) continue;
      const auto [place, is_new] = places.try_emplace(group, matches.size());
      if (is_new) matches.push_back({.call = group.first == Unit::kModule ? group.second : kNone});
      matches[place->second].nodes.push_back(n);
    }
    return matches;
  }

 private:
  enum class Unit : std::uint8_t { kNothing, kModule, kCall, kOperation, kNode };
  using Group = std::pair<Unit, int>;  // The nodes of one match have the same.

  [[nodiscard]] ScopeId module_call(NodeId n) const {
    return graph_.nodes[n].scope == kNone ? kNone : calls_[graph_.nodes[n].scope];
  }

  [[nodiscard]] Group group_of(NodeId n) const {
    if (rule_.ops.empty() && rule_.python_ops.empty()) return {Unit::kModule, module_call(n)};
    const Node& node = graph_.nodes[n];
    const auto any_op = [&](const auto& test) { return std::ranges::any_of(rule_.ops, test); };
    if (any_op([&](const std::string& name) { return name == node.origin; })) {
      return node.call == kNone ? Group{Unit::kNode, n} : Group{Unit::kCall, node.call};
    }
    if (any_op(
            [&](const std::string& name) { return is_named(activations_.operation(n), name); })) {
      return {Unit::kOperation, activations_.operation_of[n]};
    }
    const auto names_function = [&](const std::string& name) {
      return node.op == ops::kPython && function_matches(name, node.origin);
    };
    if (any_op([&](const std::string& name) { return aten_name_matches(name, node.op); }) ||
        std::ranges::any_of(rule_.python_ops, names_function)) {
      return {Unit::kNode, n};
    }
    return {Unit::kNothing, kNone};
  }

  const Activations& activations_;
  const Graph& graph_;
  const Rule& rule_;
  std::vector<ScopeId> calls_;  // By scope: the outermost call around it that the rule names.
};

}  // namespace

std::vector<Match> match_rule(const Activations& activations, std::span<const Candidate> candidates,
                              const Rule& rule) {
  const RuleMatcher matcher(activations, rule);
  if (rule.id.empty()) return matcher.run();
  std::vector<Match> matches =
      match_cluster(activations, candidates, rule.id, Strategy::kRecompute);
  std::erase_if(matches, [&](const Match& match) { return !matcher.in_modules(match.nodes[0]); });
  return matches;
}

std::vector<Match> select_occurrences(std::vector<Match> matches, const Occurrences& occurrences) {
  const std::int64_t size = std::ssize(matches);
  if (const auto* first = std::get_if<occurrence::First>(&occurrences)) {
    matches.erase(matches.begin() + std::min(first->count, size), matches.end());
  } else if (const auto* last = std::get_if<occurrence::Last>(&occurrences)) {
    matches.erase(matches.begin(), matches.end() - std::min(last->count, size));
  } else if (const auto* indices = std::get_if<occurrence::Indices>(&occurrences)) {
    std::vector<bool> listed(matches.size());
    for (const std::int64_t index : *indices) {
      if (index >= -size && index < size) listed[index < 0 ? index + size : index] = true;
    }
    std::vector<Match> selected;
    for (std::size_t i = 0; i < matches.size(); ++i) {
      if (listed[i]) selected.push_back(std::move(matches[i]));
    }
    return selected;
  }
  return matches;
}

}  // namespace lowtide
