#include "recompute/step/memory_budget.h"
#include "core/strings.h"

#include <algorithm>
#include <bit>
#include <cctype>
#include <charconv>
#include <cmath>
#include <string>

namespace lowtide {
namespace {

constexpr double kLargest = 0x1p62;
// "auto" leaves this share of free memory to fragmentation. Free memory may fall by half of that,
// or rise by kGrowth, before the limit follows.
constexpr double kFreeMargin = 0.08;
constexpr double kGrowth = 1.15;
constexpr double kAfterFailure = 0.8;
constexpr double kNegligible = 0.05;
// Work that the planner cannot divide may take this fraction of a budget.
constexpr Bytes kPartDivisor = 3;
// Below this, work is not worth a loop.
constexpr Bytes kSmallestDivided = Bytes{512} << 10;
constexpr Bytes kWeightDivisor = 8;
constexpr std::int64_t kFewestRows = 8;

Bytes scaled(Bytes bytes, double factor) {
  return static_cast<Bytes>(std::min(static_cast<double>(bytes) * factor, kLargest));
}

std::optional<double> unit_bytes(std::string_view unit) {
  if (unit.empty() || unit == "b" || unit == "byte" || unit == "bytes") return 1;
  const std::size_t power = std::string_view("kmgt").find(unit.front());
  const std::string_view rest = unit.substr(1);
  const bool binary = rest == "i" || rest == "ib";
  if (power == std::string_view::npos || !(binary || rest.empty() || rest == "b")) return {};
  return std::pow(binary ? 1024 : 1000, power + 1);
}

}  // namespace

std::optional<MemoryBudget> parse_budget(std::string_view text) {
  using enum MemoryBudget::Kind;
  std::string lower(trim(text));
  for (char& c : lower) c = static_cast<char>(std::tolower(static_cast<unsigned char>(c)));
  if (lower == "auto") return MemoryBudget{kAuto};
  if (lower == "min") return MemoryBudget{kMin};

  double number = 0;
  const auto read = std::from_chars(lower.data(), lower.data() + lower.size(), number);
  if (read.ec != std::errc() || !std::isfinite(number) || number <= 0) return {};
  const std::string_view unit = trim(std::string_view(lower).substr(read.ptr - lower.data()));
  if (unit == "%") return MemoryBudget{kShare, number / 100};
  const std::optional<double> bytes = unit_bytes(unit);
  if (!bytes || number * *bytes < 1) return {};
  return MemoryBudget{kBytes, std::min(std::round(number * *bytes), kLargest)};
}

void BudgetState::set_free_memory(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  bytes = std::max<Bytes>(bytes, 0);
  if (bytes < scaled(free_, 1 - (kFreeMargin / 2)) || bytes > scaled(free_, kGrowth)) free_ = bytes;
  if (free_ > scaled(free_at_failure_, kGrowth) && free_at_failure_ != kUnlimitedBytes) {
    cap_ = free_at_failure_ = kUnlimitedBytes;
  }
}

void BudgetState::note_unoptimized_peak(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  largest_peak_ = std::max(largest_peak_, bytes);
}

Limit Limit::within(Bytes room) const {
  room = std::max<Bytes>(room, 0);
  return {goal.is_smallest() ? goal : Goal::fit(std::min(goal.allowance(), room)),
          std::min(hard, room)};
}

void BudgetState::set_total(Bytes room, Bytes reserved) {
  const std::scoped_lock lock(mutex_);
  if (room < room_ || room > scaled(room_, 1 + (kRoomMargin * 4)))
    room_ = scaled(room, 1 - kRoomMargin);
  most_reserved_ = reserved;
}

void BudgetState::clear_total() {
  const std::scoped_lock lock(mutex_);
  most_reserved_.reset();
}

std::optional<Bytes> BudgetState::most_reserved() const {
  const std::scoped_lock lock(mutex_);
  return most_reserved_;
}

Limit BudgetState::limit() const {
  const std::scoped_lock lock(mutex_);
  return most_reserved_ ? own_limit().within(room_) : own_limit();
}

Limit BudgetState::own_limit() const {
  const std::scoped_lock lock(mutex_);
  const auto capped = [&](Bytes bytes) { return Goal::fit(std::min(bytes, cap_)); };
  switch (budget_.kind) {
    case MemoryBudget::Kind::kBytes: {
      const auto bytes = static_cast<Bytes>(budget_.amount);
      return {capped(bytes - lasting_), bytes};
    }
    case MemoryBudget::Kind::kShare: {
      const Bytes fixed = largest_peak_ > passing_ ? passing_ : 0;
      const Bytes bytes = fixed + scaled(largest_peak_ - fixed, budget_.amount);
      return {capped(bytes), bytes};
    }
    case MemoryBudget::Kind::kMin:
      return {Goal::smallest()};
    case MemoryBudget::Kind::kAuto:
      return {capped(scaled(free_, 1 - kFreeMargin))};
    case MemoryBudget::Kind::kNone:
      break;
  }
  return {};
}

bool BudgetState::is_negligible(Bytes bytes) const {
  // A level or a plan without a budget asks for a saving, but does not say how large a one.
  return budget_.kind != MemoryBudget::Kind::kNone &&
         bytes <= scaled(limit().goal.allowance(), kNegligible);
}

// A share is one of what the step takes undivided, which the first graph shows.
bool BudgetState::is_unknown() const {
  return budget_.kind == MemoryBudget::Kind::kShare && largest_peak_ == 0;
}

Bytes BudgetState::room_for_parts() const {
  const std::scoped_lock lock(mutex_);
  if (prefers_smallest_parts_) return 0;
  if (is_unknown()) return kUnlimitedBytes;
  return limit().goal.allowance() / kPartDivisor;
}

bool BudgetState::is_pressed_by(Bytes bytes) const {
  return bytes > std::max(room_for_parts(), kSmallestDivided);
}

// Fewer rows than take a small part of the weight, which each chunk reads, or half of the fixed
// bytes, would cost much time and save little.
std::int64_t BudgetState::rows_at_once(Bytes row, Bytes fixed, Bytes weight) const {
  const Bytes room =
      std::max({room_for_parts() - fixed, fixed / 2, weight / kWeightDivisor, kSmallestDivided});
  const auto rows = static_cast<std::uint64_t>(room / std::max<Bytes>(row, 1));
  return std::max(static_cast<std::int64_t>(std::bit_floor(rows)), kFewestRows);
}

bool BudgetState::prefer_smallest_parts() {
  const std::scoped_lock lock(mutex_);
  const bool had_room = room_for_parts() > 0;
  prefers_smallest_parts_ = true;
  return had_room;
}

bool BudgetState::has_room_without_gradients(Bytes bytes) const {
  const Bytes held = open_calls_.held();
  const std::scoped_lock lock(mutex_);
  const Goal goal = limit().goal;
  return is_unknown() ||
         bytes <= std::max((goal.is_smallest() ? training_peak_ : goal.allowance()) - held,
                           kSmallestDivided);
}

void BudgetState::note_training_peak(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  training_peak_ = bytes;
}

void BudgetState::note_out_of_memory(Bytes predicted_peak) {
  const std::scoped_lock lock(mutex_);
  note_available(scaled(std::min(cap_, predicted_peak), kAfterFailure));
}

void BudgetState::note_available(Bytes bytes) {
  const std::scoped_lock lock(mutex_);
  cap_ = std::min(cap_, bytes);
  free_at_failure_ = free_;
}

void BudgetState::set_workspaces(Bytes lasting, Bytes passing) {
  const std::scoped_lock lock(mutex_);
  lasting_ = lasting;
  passing_ = passing;
}

Bytes BudgetState::passing_workspace() const {
  const std::scoped_lock lock(mutex_);
  return passing_;
}

}  // namespace lowtide
