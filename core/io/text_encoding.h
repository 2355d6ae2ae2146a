#pragma once

#include <string>
#include <string_view>

namespace lowtide {

struct DecodedText {
  std::string text;  // UTF-8 without a byte-order mark, up to the first invalid character.
  const char* encoding = "";
  bool valid = false;
};

// Every file of the user's becomes text here, also for Python. It reads UTF-8, UTF-16 or UTF-32
// whose first character is ASCII, with or without a byte-order mark.
DecodedText decode_text(std::string_view bytes);

}  // namespace lowtide
