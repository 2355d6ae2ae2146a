#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "core/ir/expr.h"

namespace lowtide {

// Without the white space at either end. The result points into `text`.
std::string_view trim(std::string_view text);
// The trimmed pieces between any of `separators`, empty ones included. They point into `text`.
std::vector<std::string_view> split(std::string_view text, std::string_view separators);

// "512 bytes", "1.18 MiB"
std::string size_text(Bytes bytes);

// The text of each item, with `separator` between them.
template <typename Items, typename Text = std::identity>
std::string joined(const Items& items, std::string_view separator, const Text& text = {}) {
  std::string result;
  std::string_view before;
  for (const auto& item : items) {
    result.append(before).append(std::invoke(text, item));
    before = separator;
  }
  return result;
}

}  // namespace lowtide
