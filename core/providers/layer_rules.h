#pragma once

#include <cstddef>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

inline constexpr std::size_t kMaxRuleBytes = std::size_t{1} << 20;

// One item of a rule. "gpu(encoder, =head)" has two.
struct LayerRule {
  std::string device;
  std::string text;
  bool exact = false;

  // As it would be written alone: "gpu(=head)".
  [[nodiscard]] std::string spelling() const;
};

// ONNX Runtime's `session.layer_assignment_settings`.
class LayerRules {
 public:
  LayerRules() = default;
  // Throws SettingError.
  explicit LayerRules(std::string_view text);

  [[nodiscard]] const std::vector<LayerRule>& rules() const { return rules_; }
  // The index of the leftmost prefix that matches, else of the exact match, else kNone.
  [[nodiscard]] int match(std::string_view annotation) const;
  // About text that is ignored, and rules that others shadow.
  [[nodiscard]] const std::vector<std::string>& warnings() const { return warnings_; }

 private:
  void add_rule(std::string_view text, std::string_view rule);

  std::vector<LayerRule> rules_;
  std::map<std::string, int, std::less<>> prefixes_, exact_;
  std::vector<std::string> warnings_;
};

}  // namespace lowtide
