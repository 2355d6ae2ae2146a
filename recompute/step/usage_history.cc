#include "recompute/step/usage_history.h"

#include <algorithm>
#include <utility>

namespace lowtide {

Request UsageHistory::request(Bindings sizes, bool accumulating) const {
  Request request{std::move(sizes), usage_, built_};
  request.sizes.insert(largest_.begin(), largest_.end());
  request.usage.accumulating = accumulating;
  return request;
}

void UsageHistory::note_sizes(const Graph& graph, const Bindings& actual) {
  for (const Symbol& symbol : graph.symbols) {
    if (!symbol.data_dependent || symbol.upper_bound) continue;
    const Number seen = actual.at(symbol.name);
    Number& largest = largest_.try_emplace(symbol.name, seen).first->second;
    largest = std::max(largest, seen);
  }
}

bool UsageHistory::note_backward(const Variant& variant, ObservedUsage observed) {
  const Usage expected = usage_;
  usage_.seeded = variant.for_caller(std::move(observed.seeded), true);
  usage_.held = variant.for_caller(std::move(observed.held), false);
  bool is_unexpected = usage_ != expected;
  for (const auto& [output, is_built] : observed.built) {
    is_unexpected = is_unexpected || (is_built && !built_[output]);
    built_[output] = is_built;
  }
  has_seen_backward_ = true;
  return is_unexpected;
}

}  // namespace lowtide
