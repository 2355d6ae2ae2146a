#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "core/strings.h"

namespace lowtide {

// A plan's text with its name, so that a fault can be reported where it is.
class PlanSource {
 public:
  // Throws PlanError for what decode_text() refuses, or for more than kMaxPlanBytes.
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

// In double quotes, and cut short if it is too long for a message.
std::string in_quotes(std::string_view text);

}  // namespace lowtide
