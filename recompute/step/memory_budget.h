#pragma once

#include <cstdint>
#include <mutex>
#include <optional>
#include <string_view>

#include "recompute/step/goal.h"
#include "recompute/step/open_calls.h"

namespace lowtide {

// What the user asked for.
struct MemoryBudget {
  enum class Kind : std::uint8_t {
    kNone,   // A plan or level decides alone.
    kBytes,  // `amount` bytes.
    kShare,  // `amount` times the unoptimized peak.
    kMin,
    kAuto,
  };
  Kind kind = Kind::kNone;
  double amount = 0;
};

// Reads "12GiB", "12 gb", "1.5G", "12e9", "40%", "min" or "auto". Units without an "i" are powers
// of 1000. Gives nothing for any other text, or for a size below one byte.
std::optional<MemoryBudget> parse_budget(std::string_view text);

// Under a limit on all of a model's memory, a step leaves this share of its room unplanned, so that
// a few more small tensors beside it call for no new plan.
inline constexpr double kRoomMargin = 0.01;

// What one call may use.
struct Limit {
  Goal goal;                     // If no schedule fits it, the smallest is taken.
  Bytes hard = kUnlimitedBytes;  // Unless it exceeds this, which is an error.

  // For a step that has only so much memory.
  [[nodiscard]] Limit within(Bytes room) const;
  bool operator==(const Limit&) const = default;
};

// Turns a budget into each call's limit. All the graphs of one wrapper share it, and their
// backward passes report from autograd's threads.
class BudgetState {
 public:
  explicit BudgetState(MemoryBudget budget) : budget_(budget) {}

  [[nodiscard]] MemoryBudget::Kind kind() const { return budget_.kind; }
  // Some step may be refused.
  [[nodiscard]] bool has_hard_limit() const {
    return kind() == MemoryBudget::Kind::kBytes || kind() == MemoryBudget::Kind::kShare;
  }
  // Small changes are ignored, so that a steady run keeps its plan.
  void set_free_memory(Bytes bytes);
  // A share is one of the largest unoptimized peak so far, so short batches recompute less.
  void note_unoptimized_peak(Bytes bytes);
  // Under a limit on all of a model's memory: what that leaves for a step now, and the most that
  // the device's allocator may reserve. Small gains are ignored here too.
  void set_total(Bytes room, Bytes reserved);
  void clear_total();
  [[nodiscard]] std::optional<Bytes> most_reserved() const;  // Nothing without such a limit.
  [[nodiscard]] Limit limit() const;
  // The same without what set_total() has said.
  [[nodiscard]] Limit own_limit() const;
  // Holding so much for nothing costs less than avoiding it would.
  [[nodiscard]] bool is_negligible(Bytes bytes) const;
  // Lowers later limits to well below the plan that failed, until more memory comes free.
  void note_out_of_memory(Bytes predicted_peak);
  // The same, where it is known how much the device has for a step.
  void note_available(Bytes bytes);
  // The workspaces of libraries, which no schedule changes. What a call has just allocated for good
  // comes out of a budget in bytes. What each product takes for a while comes on top of a share.
  void set_workspaces(Bytes lasting, Bytes passing);
  [[nodiscard]] Bytes passing_workspace() const;
  // Work that takes so much memory at once should be done in parts.
  [[nodiscard]] bool is_pressed_by(Bytes bytes) const;
  // How many rows to give at a time to a function that takes `row` bytes for each of them, and
  // `fixed` bytes in any case. It multiplies them by a weight of that many bytes.
  [[nodiscard]] std::int64_t rows_at_once(Bytes row, Bytes fixed, Bytes weight) const;
  // Both answer as for the smallest goal from now on. False if they did so already.
  bool prefer_smallest_parts();

  // A call without gradients may take this much. Under "min", that is as much as a training step.
  [[nodiscard]] bool has_room_without_gradients(Bytes bytes) const;
  void note_training_peak(Bytes bytes);

  [[nodiscard]] OpenCalls& open_calls() { return open_calls_; }

 private:
  [[nodiscard]] bool is_unknown() const;
  [[nodiscard]] Bytes room_for_parts() const;

  MemoryBudget budget_;
  mutable std::recursive_mutex mutex_;
  OpenCalls open_calls_;
  bool prefers_smallest_parts_ = false;
  Bytes largest_peak_ = 0, training_peak_ = 0;
  Bytes lasting_ = 0, passing_ = 0;
  Bytes free_ = kUnlimitedBytes;
  Bytes cap_ = kUnlimitedBytes;
  Bytes room_ = kUnlimitedBytes;
  std::optional<Bytes> most_reserved_;
  Bytes free_at_failure_ = kUnlimitedBytes;
};

}  // namespace lowtide
