#include "core/providers/layer_rules.h"

#include <algorithm>
#include <utility>

#include "core/ir/graph.h"
#include "core/providers/setting.h"

namespace lowtide {

std::string LayerRule::spelling() const {
  return concat(device, exact ? "(=" : "(", text, ")");
}

LayerRules::LayerRules(std::string_view text) {
  if (text.size() > kMaxRuleBytes) {
    throw SettingError(text, text, concat("it is longer than ", kMaxRuleBytes >> 20, " MiB"));
  }
  for (const std::string_view rule : split(text, ";")) {
    if (!rule.empty()) add_rule(text, rule);
  }
  for (int i = 0; std::cmp_less(i, rules_.size()); ++i) {
    const int winner = match(rules_[i].text);
    if (winner == i) continue;
    warnings_.push_back(
        concat("layer_assignment: ", rules_[i].spelling(), " never applies, since ",
               rules_[winner].spelling(),
               " matches first. A prefix beats an exact match and later prefixes."));
  }
}

void LayerRules::add_rule(std::string_view text, std::string_view rule) {
  const std::size_t open = rule.find('(');
  const std::size_t close = rule.find(')');
  if (close < open) throw SettingError(text, rule.substr(close), "this ) has no ( before it");
  if (open == std::string_view::npos) {
    throw SettingError(text, rule.substr(rule.size()), "a ( must follow the device: gpu(encoder)");
  }
  if (close == std::string_view::npos) {
    throw SettingError(text, rule.substr(open), "this ( is never closed");
  }
  const std::string_view device = trim(rule.substr(0, open));
  if (device.empty()) throw SettingError(text, rule, "a device must come before the (");
  if (const std::string_view rest = trim(rule.substr(close + 1)); !rest.empty()) {
    warnings_.push_back(concat("layer_assignment: \"", rest,
                               "\" is ignored, since it follows a rule's ). Is a ; missing?"));
  }
  for (const std::string_view item : split(rule.substr(open + 1, close - open - 1), ",")) {
    const bool exact = item.starts_with('=');
    const std::string name(exact ? trim(item.substr(1)) : item);
    if (name.empty()) continue;
    if (!(exact ? exact_ : prefixes_).emplace(name, static_cast<int>(rules_.size())).second) {
      throw SettingError(text, item, concat('"', item, "\" is listed twice"));
    }
    rules_.push_back({std::string(device), name, exact});
  }
}

int LayerRules::match(std::string_view annotation) const {
  int leftmost = kNone;
  // Each step goes to the greatest prefix rule that can still match.
  for (std::string_view rest = annotation; !rest.empty();) {
    auto nearest = prefixes_.upper_bound(rest);
    if (nearest == prefixes_.begin()) break;
    const auto& [prefix, index] = *--nearest;
    const std::size_t shared = std::ranges::mismatch(rest, prefix).in1 - rest.begin();
    const bool matches = shared == prefix.size();
    if (matches && (leftmost == kNone || index < leftmost)) leftmost = index;
    rest = rest.substr(0, matches ? shared - 1 : shared);
  }
  if (leftmost != kNone) return leftmost;
  const auto found = exact_.find(annotation);
  return found == exact_.end() ? kNone : found->second;
}

}  // namespace lowtide
