#include "recompute/cluster_match.h"

#include <algorithm>
#include <optional>
#include <ranges>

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
    std::vector<Match> matches;
    for (const auto test :
         {&ClusterMatcher::same_id, &ClusterMatcher::same_meaning, &ClusterMatcher::same_end}) {
      for (const Candidate& candidate : candidates) {
        if (candidate.strategy != strategy) continue;
        if (const Found found = (this->*test)(candidate)) {
          matches.push_back({.nodes = stashing_nodes(*found), .narrow = candidate.narrow});
        }
      }
      if (!matches.empty()) break;
    }
    return matches;
  }

 private:
  [[nodiscard]] Found same_id(const Candidate& candidate) const {
    if (candidate.id != id_) return std::nullopt;
    return std::vector{candidate.operations.back()};
  }

  [[nodiscard]] Found same_meaning(const Candidate& candidate) const {
    if (find_end(candidate) == kNone) return std::nullopt;
    Parts wanted = parts_;
    for (const int o : candidate.operations) {
      if (!operations_[o].part.empty() && !take(wanted, operations_[o].part)) return std::nullopt;
    }
    for (const int o : candidate.operations) take_extras(wanted, operations_[o]);
    if (!wanted.empty()) return std::nullopt;
    return std::vector{candidate.operations.back()};
  }

  // Searches upstream, nearest first, for the rest of the id. The search goes through the ops that
  // the id names, through copies, and through whatever the candidate recomputes anyway.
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
        if (is_wanted || operation.part.empty() ||
            std::ranges::binary_search(candidate.operations, o)) {
          reached.push_back(o);
        }
      }
    }
    if (!wanted.empty()) return std::nullopt;
    return named;
  }

  // The candidate's last operation that is not a copy, if the id ends in it too. An id of nothing
  // but views names the copies that views make necessary.
  [[nodiscard]] int find_end(const Candidate& candidate) const {
    for (const int o : candidate.operations | std::views::reverse) {
      const Operation& operation = operations_[o];
      if (parts_.empty()) return operation.part.empty() ? o : kNone;
      if (operation.part.empty()) continue;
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

  [[nodiscard]] std::vector<NodeId> stashing_nodes(const std::vector<int>& operations) const {
    const auto stashed = [&](ValueId storage) { return activations_.stashed[storage]; };
    std::vector<NodeId> nodes;
    for (const int o : operations) {
      for (const NodeId n : operations_[o].nodes) {
        if (std::ranges::any_of(activations_.flow.writes[n], stashed)) nodes.push_back(n);
      }
    }
    return nodes;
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
