#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/schedule/simulate.h"
#include "recompute/cost/cost_table.h"
#include "recompute/offload/levels.h"

namespace lowtide {

// When an activation may leave the device.
enum class Home : std::uint8_t {
  kDevice,
  kBetweenPasses,  // It must wait for backward on the host, and stays otherwise.
  kHost,           // Between any two runs that use it.
};
using Homes = std::vector<Home>;  // By value. If it is empty, all stay on the device.

// A stretch of a schedule in which the device has no use for a storage. Positions are as in a
// Transfer.
struct Gap {
  enum class Kind : std::uint8_t { kActivation, kWeight, kGradient };

  Kind kind = Kind::kActivation;
  ValueId storage = kNone;  // For a gradient, its weight.
  Bytes copied = 0;         // What crosses the link.
  Bytes bytes = 0;          // What it takes on the device.
  // From before `idle` until before `needed`. A gradient may stay until then.
  std::size_t idle = 0, needed = 0;
  std::size_t end = 0;      // The moment from which it is back on the device, or dead.
  bool is_fetched = true;   // Otherwise no step that runs reads it again.
  bool is_optional = true;  // The storage may also stay where it is.
};

// A schedule without transfers, as the link sees it. Moments are its runs, with one more where the
// forward call returns.
struct Gaps {
  // `allocated` are the storage_bytes(), and `copied` the same without rounding.
  Gaps(const Graph& graph, const Program& program, const Usage& usage, const CostTable& costs,
       const std::vector<Bytes>& allocated, const std::vector<Bytes>& copied, const Homes& homes);

  // The first moment without a storage that is released there, and with one that is fetched there.
  [[nodiscard]] std::size_t after_release(std::size_t at) const { return at > turn ? at + 1 : at; }
  [[nodiscard]] std::size_t after_fetch(std::size_t at) const { return at < turn ? at : at + 1; }
  [[nodiscard]] bool spans_turn(const Gap& gap) const {
    return gap.idle <= turn && turn <= gap.needed;
  }

  std::size_t turn = 0;
  std::vector<double> times;  // By run: when it starts if none waits. The last is the end.
  std::vector<Gap> all;       // In the order of `idle`.
  Levels levels;              // With each storage away for all of its gaps.
};

}  // namespace lowtide
