#include "core/actions/attention/attention_formula.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "core/error.h"
#include "core/ir/expr.h"

namespace lowtide {
namespace {

constexpr std::array<std::string_view, 4> kHidings{"nothing", "fill", "add", "add_in_kernel"};

}  // namespace

std::string AttentionFormula::text() const {
  return concat(kHidings[static_cast<int>(hiding)], ' ', real_text(level));
}

std::optional<AttentionFormula> AttentionFormula::parse(std::string_view text) {
  const std::size_t space = text.find(' ');
  const auto* name = std::ranges::find(kHidings, text.substr(0, space));
  AttentionFormula formula{static_cast<Hiding>(name - kHidings.begin())};
  if (space == std::string_view::npos || name == kHidings.end() ||
      std::from_chars(text.data() + space + 1, text.data() + text.size(), formula.level).ec !=
          std::errc()) {
    return std::nullopt;
  }
  return formula;
}

}  // namespace lowtide
