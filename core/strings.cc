#include "core/strings.h"

#include <array>
#include <iomanip>

#include "core/error.h"

namespace lowtide {

std::string_view trim(std::string_view text) {
  // The no-break space comes along when a setting is copied from a web page.
  constexpr std::string_view kSpaces[] = {" ", "\t", "\r", "\n", "\v", "\f", "\xC2\xA0"};
  for (std::size_t before = 0; before != text.size();) {
    before = text.size();
    for (std::string_view space : kSpaces) {
      if (text.starts_with(space)) text.remove_prefix(space.size());
      if (text.ends_with(space)) text.remove_suffix(space.size());
    }
  }
  return text;
}

std::vector<std::string_view> split(std::string_view text, std::string_view separators) {
  std::vector<std::string_view> pieces;
  while (true) {
    const std::size_t end = text.find_first_of(separators);
    pieces.push_back(trim(text.substr(0, end)));
    if (end == std::string_view::npos) return pieces;
    text.remove_prefix(end + 1);
  }
}

std::string size_text(Bytes bytes) {
  if (bytes < 1024) return concat(bytes, " bytes");
  constexpr std::array kUnits = {"KiB", "MiB", "GiB", "TiB"};
  double size = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; size >= 1024 && unit + 1 < kUnits.size(); ++unit) size /= 1024;
  return concat(std::fixed, std::setprecision(2), size, ' ', kUnits[unit]);
}

}  // namespace lowtide
