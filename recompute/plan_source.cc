#include "recompute/plan_source.h"

#include <iconv.h>

#include <algorithm>
#include <cstdint>
#include <utility>

#include "recompute/plan.h"

namespace lowtide {
namespace {

constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

bool continues_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

// A plan starts with an ASCII character, so UTF-16 shows in its first two bytes, marked or not.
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

PlanSource::PlanSource(std::string_view bytes, std::string name) : name_(std::move(name)) {
  if (bytes.size() > kMaxPlanBytes) {
    throw PlanError(name_, 0, 0, concat("the plan is larger than ", kMaxPlanBytes >> 20, " MiB"));
  }
  const char* encoding = encoding_of(bytes);
  const bool valid = decode(bytes, encoding, text_);
  if (text_.starts_with(kByteOrderMark)) text_.erase(0, kByteOrderMark.size());
  const std::size_t null = text_.find('\0');
  if (!valid || null != std::string::npos) {
    fail(std::min(null, text_.size()),
         concat("this is not ", encoding, " text; save the plan as UTF-8"));
  }
}

void PlanSource::fail(std::size_t offset, std::string cause) const {
  int line = 1;
  int column = 1;
  for (std::size_t i = 0; i < std::min(offset, text_.size()); ++i) {
    if (text_[i] == '\n' || (text_[i] == '\r' && text_[i + 1] != '\n')) {
      ++line;
      column = 1;
    } else if (!continues_character(text_[i])) {
      ++column;
    }
  }
  throw PlanError(name_, line, column, std::move(cause));
}

std::string_view trim(std::string_view text) {
  // The no-break space comes along when an id is copied from a web page.
  constexpr std::string_view kSpaces[] = {" ", "\t", "\r", "\n", "\xC2\xA0"};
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

std::string in_quotes(std::string_view text) {
  std::size_t length = 160;
  if (text.size() <= length) return concat('"', text, '"');
  while (length > 0 && continues_character(text[length])) --length;
  return concat('"', text.substr(0, length), "...\"");
}

}  // namespace lowtide
