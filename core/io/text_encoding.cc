#include "core/io/text_encoding.h"

#include <iconv.h>

#include <cstdint>

namespace lowtide {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// The text starts with an ASCII character, so UTF-16 shows in its first two bytes, marked or not.
const char* encoding_of(std::string_view bytes) {
  if (bytes.size() < 2) return "UTF-8";
  if (bytes.starts_with("\xFF\xFE") || bytes[1] == '\0') return "UTF-16LE";
  if (bytes.starts_with("\xFE\xFF") || bytes[0] == '\0') return "UTF-16BE";
  return "UTF-8";
}

// Fills `text` up to the first invalid character. Returns whether that was all of `bytes`.
bool decode(std::string_view bytes, const char* encoding, std::string& text) {
  iconv_t converter = iconv_open("UTF-8", encoding);
  if (reinterpret_cast<std::intptr_t>(converter) == -1) return false;
  text.resize(2 * bytes.size());
  char* in = const_cast<char*>(bytes.data());  // iconv only reads it.
  char* out = text.data();
  std::size_t in_left = bytes.size();
  std::size_t out_left = text.size();
  if (in_left != 0) iconv(converter, &in, &in_left, &out, &out_left);
  iconv_close(converter);
  text.resize(text.size() - out_left);
  return in_left == 0;
}

}  // namespace

DecodedText decode_text(std::string_view bytes) {
  DecodedText result{.encoding = encoding_of(bytes)};
  result.valid = decode(bytes, result.encoding, result.text);
  if (result.text.starts_with(kByteOrderMark)) result.text.erase(0, kByteOrderMark.size());
  return result;
}

}  // namespace lowtide
