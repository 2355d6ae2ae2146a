#include "recompute/ort/cluster_match.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <utility>

namespace lowtide {
namespace {

using Parts = std::vector<std::string_view>;

// The operations to recompute for one occurrence.
using Found = std::optional<std::vector<int>>;

bool take(Parts& wanted, std::string_view part) {
  const auto found = std::ranges::find(wanted, part);
  if (found == wanted.end()) return false;
  wanted.erase(found);
  return true;
}

bool take_extras(Parts& wanted, const Operation& operation) {
  bool any = false;
  for (std::string_view extra : operation.extras) any = take(wanted, extra) || any;
  return any;
}

class ClusterMatcher {
 public:
  ClusterMatcher(const Activations& activations, std::string_view id)
      : activations_(activations),
        operations_(activations.operations),
        id_(id),
        parts_(parts_of(id)) {}

  [[nodiscard]] std::vector<Match> run(std::span<const Candidate> candidates,
                                       Strategy strategy) const {
    // By the operation that the id ends in. Several copies of one result are one occurrence.
    std::map<int, Match> by_end;
    for (const auto test :
         {&ClusterMatcher::same_id, &ClusterMatcher::same_meaning, &ClusterMatcher::same_end}) {
      for (const Candidate& candidate : candidates) {
        if (candidate.strategy != strategy) continue;
        const Found found = (this->*test)(candidate);
        if (!found) continue;
        const bool exact = test == &ClusterMatcher::same_id;
        Match& match = by_end[exact ? candidate.operations.back() : find_end(candidate)];
        add_stashing_nodes(*found, match.nodes);
        match.narrow.insert(match.narrow.end(), candidate.narrow.begin(), candidate.narrow.end());
      }
      if (!by_end.empty()) break;
    }
    std::vector<Match> matches;
    matches.reserve(by_end.size());
    for (auto& [end, match] : by_end) matches.push_back(std::move(match));
    return matches;
  }

 private:
  // A copy, or a cast where the id has none: one plan serves with autocast and without.
  [[nodiscard]] bool is_incidental(const Operation& operation) const {
    return operation.part.empty() ||
           (operation.part == names::kCast && std::ranges::count(parts_, names::kCast) == 0);
  }

  [[nodiscard]] Found same_id(const Candidate& candidate) const {
    if (candidate.id != id_) return std::nullopt;
    return std::vector{candidate.operations.back()};
  }

  [[nodiscard]] Found same_meaning(const Candidate& candidate) const {
    if (find_end(candidate) == kNone) return std::nullopt;
    Parts wanted = parts_;
    for (const int o : candidate.operations) {
      if (!is_incidental(operations_[o]) && !take(wanted, operations_[o].part)) return std::nullopt;
    }
    for (const int o : candidate.operations) take_extras(wanted, operations_[o]);
    if (!wanted.empty()) return std::nullopt;
    return std::vector{candidate.operations.back()};
  }

  // Searches upstream, nearest first, for the rest of the id. The search goes through the ops that
  // the id names, through incidental ones, and through light ones that are recomputed anyway.
  [[nodiscard]] Found same_end(const Candidate& candidate) const {
    const int end = find_end(candidate);
    if (end == kNone) return std::nullopt;
    Parts wanted = parts_;
    if (!parts_.empty() && !take(wanted, operations_[end].part)) return std::nullopt;
    take_extras(wanted, operations_[end]);

    std::vector<int> named = {candidate.operations.back()};
    std::vector<int> reached = {end};
    for (std::size_t i = 0; i < reached.size() && i < kMaxCandidateOperations; ++i) {
      if (wanted.empty()) break;
      for (const int o : upstream(reached[i])) {
        if (std::ranges::count(reached, o) != 0) continue;
        const Operation& operation = operations_[o];
        const bool has_part = take(wanted, operation.part);
        const bool is_wanted = take_extras(wanted, operation) || has_part;
        if (is_wanted) named.push_back(o);
        const bool is_passed = operation.kind != OpClass::kHeavy &&
                               std::ranges::binary_search(candidate.operations, o);
        if (is_wanted || is_passed || is_incidental(operation)) reached.push_back(o);
      }
    }
    if (!wanted.empty()) return std::nullopt;
    return named;
  }

  // The candidate's last operation that is not incidental, if the id ends in it too. An id of
  // nothing but views names the copies that views make necessary.
  [[nodiscard]] int find_end(const Candidate& candidate) const {
    for (const int o : candidate.operations | std::views::reverse) {
      const Operation& operation = operations_[o];
      if (parts_.empty()) return operation.part.empty() ? o : kNone;
      if (is_incidental(operation)) continue;
      const bool ends_alike = operation.part == parts_.back() ||
                              std::ranges::count(operation.extras, parts_.back()) != 0;
      return ends_alike ? o : kNone;
    }
    return kNone;
  }

  [[nodiscard]] std::vector<int> upstream(int operation) const {
    std::vector<int> found;
    for (const NodeId n : operations_[operation].nodes) {
      for (const ValueId storage : activations_.flow.reads[n]) {
        if (!activations_.recomputable(storage)) continue;
        found.push_back(activations_.operation_of[activations_.producer(storage)]);
      }
    }
    return found;
  }

  void add_stashing_nodes(const std::vector<int>& operations, std::vector<NodeId>& nodes) const {
    const auto stashed = [&](ValueId storage) { return activations_.stashed[storage]; };
    for (const int o : operations) {
      for (const NodeId n : operations_[o].nodes) {
        if (std::ranges::any_of(activations_.flow.writes[n], stashed)) nodes.push_back(n);
      }
    }
  }

  const Activations& activations_;
  const std::vector<Operation>& operations_;
  std::string_view id_;
  Parts parts_;
};

}  // namespace

std::vector<Match> match_cluster(const Activations& activations,
                                 std::span<const Candidate> candidates, std::string_view id,
                                 Strategy strategy) {
  const ClusterMatcher matcher(activations, id);
  std::vector<Match> matches = matcher.run(candidates, strategy);
  if (matches.empty() && strategy == Strategy::kCompromise) {
    return matcher.run(candidates, Strategy::kRecompute);
  }
  return matches;
}

bool is_named(const Operation& operation, std::string_view name) {
  if (operation.name == name) return true;
  Parts wanted = parts_of(name);
  if (!take(wanted, operation.part)) return false;
  take_extras(wanted, operation);
  return wanted.empty();
}

}  // namespace lowtide
