#pragma once

#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

namespace lowtide {

// A plan's text with its name, so that a fault can be reported where it is.
class PlanSource {
 public:
  // Decodes UTF-8 or UTF-16. Throws PlanError for anything else, or for more than kMaxPlanBytes.
  PlanSource(std::string_view bytes, std::string name);

  // UTF-8, without a byte-order mark. Offsets count its bytes.
  [[nodiscard]] const std::string& text() const { return text_; }
  [[nodiscard]] const std::string& name() const { return name_; }

  // Throws PlanError.
  [[noreturn]] void fail(std::size_t offset, std::string cause) const;

 private:
  std::string name_;
  std::string text_;
};

// Without the white space at either end. The result points into `text`.
std::string_view trim(std::string_view text);
// The trimmed pieces between any of `separators`, empty ones included. They point into `text`.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);
// In double quotes, and cut short if it is too long for a message.
std::string in_quotes(std::string_view text);

}  // namespace lowtide
