#include "recompute/plans/plan_source.h"

#include <algorithm>
#include <utility>

#include "core/io/text_encoding.h"
#include "recompute/plans/plan.h"

namespace lowtide {
namespace {

bool continues_character(char byte) {
  return (static_cast<unsigned char>(byte) & 0xC0) == 0x80;
}

}  // namespace

PlanSource::PlanSource(std::string_view bytes, std::string name) : name_(std::move(name)) {
  if (bytes.size() > kMaxPlanBytes) {
    throw PlanError(name_, 0, 0, concat("the plan is larger than ", kMaxPlanBytes >> 20, " MiB"));
  }
  auto [text, encoding, valid] = decode_text(bytes);
  text_ = std::move(text);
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

std::string in_quotes(std::string_view text) {
  std::size_t length = 160;
  if (text.size() <= length) return concat('"', text, '"');
  while (length > 0 && continues_character(text[length])) --length;
  return concat('"', text.substr(0, length), "...\"");
}

}  // namespace lowtide
