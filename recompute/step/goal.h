#pragma once

#include <algorithm>
#include <cstdint>

#include "core/ir/expr.h"

namespace lowtide {

inline constexpr Bytes kUnlimitedBytes = INT64_MAX;

// What a step is planned for. The default is the fastest one, whatever its peak.
class Goal {
 public:
  Goal() = default;
  // The fastest step whose peak is at most `bytes`, or the smallest if there is none.
  static Goal fit(Bytes bytes) { return {Kind::kFit, std::max<Bytes>(bytes, 0)}; }
  static Goal smallest() { return {Kind::kSmallest, 0}; }

  [[nodiscard]] bool is_unlimited() const { return kind_ == Kind::kUnlimited; }
  [[nodiscard]] bool is_fit() const { return kind_ == Kind::kFit; }
  [[nodiscard]] bool is_smallest() const { return kind_ == Kind::kSmallest; }
  // The memory that may be spent on speed.
  [[nodiscard]] Bytes allowance() const { return bytes_; }
  [[nodiscard]] bool is_met_by(Bytes peak) const { return !is_fit() || peak <= bytes_; }
  // What is left for the schedule when `bytes` are taken beside it.
  [[nodiscard]] Goal less(Bytes bytes) const { return is_fit() ? fit(bytes_ - bytes) : *this; }
  bool operator==(const Goal&) const = default;

 private:
  enum class Kind : std::uint8_t { kUnlimited, kFit, kSmallest };
  Goal(Kind kind, Bytes bytes) : kind_(kind), bytes_(bytes) {}

  Kind kind_ = Kind::kUnlimited;
  Bytes bytes_ = kUnlimitedBytes;
};

}  // namespace lowtide
