#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lowtide {

// How a model's own code hid attention scores, before a rewrite replaced that code. A fused kernel
// agrees with it only for finite scores of moderate size, so the runtime keeps it for the others.
struct AttentionFormula {
  enum class Hiding : std::uint8_t {
    kNothing,
    kFill,        // `level` takes the place of a hidden score.
    kAdd,         // It is added to it.
    kAddInKernel  // The same, by a fused kernel, to which the size of scores then does not matter.
  };

  Hiding hiding = Hiding::kNothing;
  double level = -HUGE_VAL;

  // Such as "fill -1e+09".
  [[nodiscard]] std::string text() const;
  static std::optional<AttentionFormula> parse(std::string_view text);
};

}  // namespace lowtide
