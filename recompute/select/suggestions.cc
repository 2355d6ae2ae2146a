#include "recompute/select/suggestions.h"

#include <algorithm>
#include <cctype>
#include <numeric>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "recompute/select/rule_match.h"

namespace lowtide {
namespace {

constexpr std::size_t kSuggestions = 3;
constexpr std::size_t kComparedCharacters = 256;

// The fewest edits that turn `wanted` into some stretch of `text`, ignoring case.
std::size_t distance_within(std::string_view wanted, std::string_view text) {
  wanted = wanted.substr(0, kComparedCharacters);
  const auto lower = [](unsigned char c) { return std::tolower(c); };
  std::vector<std::size_t> edits(wanted.size() + 1);  // By prefix of `wanted`.
  std::iota(edits.begin(), edits.end(), 0);
  std::size_t fewest = wanted.size();
  for (const char c : text) {
    std::size_t diagonal = 0;
    for (std::size_t i = 1; i <= wanted.size(); ++i) {
      const std::size_t replaced = diagonal + (lower(wanted[i - 1]) == lower(c) ? 0 : 1);
      diagonal = std::exchange(edits[i], std::min({replaced, edits[i] + 1, edits[i - 1] + 1}));
    }
    fewest = std::min(fewest, edits.back());
  }
  return fewest;
}

std::string nearest(std::string_view what, std::string_view wanted,
                    const std::set<std::string>& choices) {
  if (choices.empty()) return concat("; the model has no ", what);
  std::vector<std::tuple<std::size_t, std::size_t, std::string_view>> ranked;
  ranked.reserve(choices.size());
  for (const std::string& choice : choices) {
    ranked.emplace_back(distance_within(wanted, choice), choice.size(), choice);
  }
  std::ranges::sort(ranked);
  std::string text = concat("; the nearest ", what, " are ");
  for (std::size_t i = 0; i < std::min(kSuggestions, ranked.size()); ++i) {
    text += concat(i == 0 ? "" : ", ", '"', std::get<std::string_view>(ranked[i]), '"');
  }
  return text;
}

}  // namespace

std::string suggest_ids(std::span<const Candidate> candidates, std::string_view id) {
  if (candidates.empty()) return "; the model stashes nothing that can be recomputed";
  std::set<std::string> configs;
  for (const Candidate& candidate : candidates) {
    configs.insert(ClusterRequest{candidate.id, candidate.strategy}.text());
  }
  return nearest("ids", id, configs);
}

std::string suggest_names(const Activations& activations, std::span<const Candidate> candidates,
                          const Rule& rule) {
  const Graph& graph = activations.graph;
  std::set<std::string> choices;
  const std::vector<Match> calls = match_rule(activations, candidates, {.modules = rule.modules});
  if (calls.empty() && !rule.modules.empty()) {
    for (const Operation& operation : activations.operations) {
      ScopeId s = graph.nodes[operation.nodes.back()].scope;
      while (s != kNone && choices.insert(graph.scopes[s].path).second) s = graph.scopes[s].parent;
    }
    choices.erase("");
    return nearest("submodules", rule.modules.front(), choices);
  }
  if (!rule.id.empty()) return suggest_ids(candidates, rule.id);

  for (const Match& call : calls) {
    for (const NodeId n : call.nodes) {
      const Node& node = graph.nodes[n];
      if (!rule.ops.empty()) {
        choices.insert(
            {node.origin, activations.operation(n).name, std::string(base_name(node.op))});
      } else if (node.op == ops::kPython) {
        choices.insert(node.origin);
      }
    }
  }
  choices.erase("");
  if (choices.empty() && !rule.modules.empty()) return " in those modules";
  return rule.ops.empty() ? nearest("PythonOps", rule.python_ops.front(), choices)
                          : nearest("ops", rule.ops.front(), choices);
}

}  // namespace lowtide
