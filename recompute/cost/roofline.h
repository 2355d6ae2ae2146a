#pragma once

#include <span>

#include "core/ir/graph.h"

namespace lowtide {

struct Work {
  double flops = 0;  // Of matrix products, convolutions and attention; other ops count none.
  double bytes = 0;  // Read and written.
};

double element_count(const Value& value, const Bindings& sizes);
Work work_of(const Graph& graph, NodeId node, const Bindings& sizes);

struct TimedWork {
  Work work;
  double seconds = 0;
};

// An op takes a launch, and then the longer of its arithmetic and its memory traffic.
struct Roofline {
  double launch_seconds = 0;
  double flops_per_second = 0;
  double bytes_per_second = 0;

  // Round figures, for use where nothing has been timed.
  static Roofline assumed(bool on_cpu);
  // With the median rates of those samples that are large enough to show one.
  [[nodiscard]] Roofline calibrated(std::span<const TimedWork> samples) const;
  [[nodiscard]] double seconds(Work work) const;
};

// Timing an op that moves less than this measures only noise.
inline constexpr double kSmallestTimedBytes = 256 << 10;

}  // namespace lowtide
