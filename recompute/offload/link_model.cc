#include "recompute/offload/link_model.h"

#include <algorithm>
#include <array>
#include <tuple>
#include <vector>

namespace lowtide {
namespace {

// Kernels are this much slower while a copy runs.
constexpr double kInterference = 0.02;

}  // namespace

double link_seconds(const Link& link, std::span<const double> times,
                    std::span<const LinkTask> tasks) {
  // At each position: stores start, are awaited, and then the same for fetches.
  using Event = std::tuple<std::size_t, bool, bool, std::size_t, std::size_t>;
  std::vector<Event> events;
  events.reserve(2 * tasks.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    events.emplace_back(tasks[i].start, tasks[i].is_fetch, false, tasks[i].awaited, i);
    events.emplace_back(tasks[i].awaited, tasks[i].is_fetch, true, 0, i);
  }
  std::ranges::sort(events);
  std::vector<double> ends(tasks.size());
  std::array<double, 2> free_from{};  // By direction.
  double waited = 0;
  double busy = 0;
  for (const auto& [position, is_fetch, waits, order, i] : events) {
    const double now = times[position] + waited;
    if (waits) {
      waited += std::max(ends[i] - now, 0.0);
      continue;
    }
    const double copy =
        static_cast<double>(tasks[i].bytes) / (is_fetch ? link.fetch_rate : link.store_rate);
    double& queue = free_from[static_cast<std::size_t>(is_fetch)];
    ends[i] = queue = std::max(queue, now) + copy;
    busy += copy;
  }
  return waited + (kInterference * busy);
}

}  // namespace lowtide
