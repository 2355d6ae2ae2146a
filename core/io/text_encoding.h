#pragma once

#include <string>
#include <string_view>

namespace lowtide {

struct DecodedText {
  std::string text;  // UTF-8 without a byte-order mark, up to the first invalid character.
  const char* encoding = "";
  bool valid = false;
};

// Reads UTF-8 or UTF-16 text whose first character is ASCII, with or without a byte-order mark.
DecodedText decode_text(std::string_view bytes);

}  // namespace lowtide
