#pragma once

#include <array>
#include <optional>
#include <string_view>
#include <utility>

namespace lowtide {

// The part of a training step that an allocation is charged to.
enum class RunPhase { kForward, kRecompute, kBackward, kOptimizer };

// By RunPhase.
inline constexpr std::array<std::string_view, 4> kRunPhaseNames = {"forward", "recompute",
                                                                   "backward", "optimizer"};

// Declares the phase of this thread's work until the scope ends. Scopes nest. Opening one is two
// accesses to a thread-local, whether or not anything is being profiled.
class PhaseScope {
 public:
  explicit PhaseScope(RunPhase phase) : outer_(std::exchange(innermost(), phase)) {}
  ~PhaseScope() { innermost() = outer_; }
  PhaseScope(const PhaseScope&) = delete;
  PhaseScope& operator=(const PhaseScope&) = delete;

  // The phase of this thread's innermost open scope.
  static std::optional<RunPhase> current() { return innermost(); }

 private:
  static std::optional<RunPhase>& innermost() {
    thread_local std::optional<RunPhase> phase;
    return phase;
  }

  std::optional<RunPhase> outer_;
};

}  // namespace lowtide
