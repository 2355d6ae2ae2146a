#pragma once

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <vector>

#include "core/error.h"

// What the readers of rule strings and statistics files share.
namespace lowtide {

// A fault at a known byte of a setting's text.
class SettingError : public Error {
 public:
  // `part` points into `text`.
  SettingError(std::string_view text, std::string_view part, const std::string& cause)
      : Error(cause), offset_(part.data() - text.data()) {}
  [[nodiscard]] std::size_t offset() const { return offset_; }

 private:
  std::size_t offset_;
};

// Without the white space at either end. The result points into `text`.
inline std::string_view stripped(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n\v\f";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

// The stripped pieces between any of `separators`, empty ones included.
inline std::vector<std::string_view> fields(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  for (std::size_t begin = 0; begin <= text.size();) {
    const std::size_t end = std::min(text.find_first_of(separators, begin), text.size());
    pieces.push_back(stripped(text.substr(begin, end - begin)));
    begin = end + 1;
  }
  return pieces;
}

}  // namespace lowtide
