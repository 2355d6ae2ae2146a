#include "core/memory/offsets.h"

#include <algorithm>
#include <functional>
#include <numeric>
#include <random>
#include <utility>

#include "core/error.h"

namespace lowtide {
namespace {

constexpr Bytes kMaxTotalBytes = Bytes{1} << 62;
// A buffer that sticks out gains up to this share of its priority.
constexpr double kPromotion = 0.25;

std::vector<BufferRequest> aligned(std::span<const BufferRequest> requests, Bytes alignment) {
  const auto require = [](bool condition, const auto&... fault) {
    if (!condition) throw Error(concat("cannot plan offsets: ", fault...));
  };
  require(alignment > 0 && alignment <= kMaxTotalBytes / 2, "the alignment is out of range");
  require(requests.size() <= kMaxPlacedBuffers, "there are over ", kMaxPlacedBuffers, " buffers");
  std::vector<BufferRequest> buffers;
  Bytes total = 0;
  for (const auto& [begin, end, bytes] : requests) {
    require(bytes >= 0, "buffer ", buffers.size(), " has a negative size");
    require(begin < end, "buffer ", buffers.size(), " is never live");
    require(bytes <= kMaxTotalBytes - total, "the buffers are too large");
    buffers.push_back({begin, end, (bytes + alignment - 1) / alignment * alignment});
    total += buffers.back().bytes;
  }
  return buffers;
}

Bytes live_bound(const std::vector<BufferRequest>& buffers) {
  std::vector<std::pair<std::int64_t, Bytes>> changes;
  for (const auto& [begin, end, bytes] : buffers) {
    changes.emplace_back(begin, bytes);
    changes.emplace_back(end, -bytes);
  }
  std::ranges::sort(changes);
  Bytes live = 0;
  Bytes bound = 0;
  for (const auto& [time, change] : changes) {
    live += change;
    bound = std::max(bound, live);
  }
  return bound;
}

// Gives each buffer in turn the lowest offset that is free for its life. Some order is optimal.
Bytes first_fit(const std::vector<BufferRequest>& buffers, const std::vector<int>& order,
                std::vector<Bytes>& offsets) {
  struct Placed {
    std::int64_t begin, end;
    Bytes bottom, top;
  };
  std::vector<Placed> placed;  // By bottom.
  placed.reserve(buffers.size());
  Bytes height = 0;
  for (const int b : order) {
    const auto& [begin, end, bytes] = buffers[b];
    Bytes offset = 0;
    for (const Placed& other : placed) {
      if (other.bottom >= offset + bytes) break;
      if (other.begin < end && begin < other.end) offset = std::max(offset, other.top);
    }
    placed.insert(std::ranges::upper_bound(placed, offset, {}, &Placed::bottom),
                  {begin, end, offset, offset + bytes});
    offsets[b] = offset;
    height = std::max(height, offset + bytes);
  }
  return height;
}

}  // namespace

// Largest first, to begin with. After each pass, the buffers that lie above the goal move forward
// in the order, so that the ones that are hard to place come to be placed first.
BlockLayout plan_offsets(std::span<const BufferRequest> requests, const OffsetOptions& options) {
  const std::vector<BufferRequest> buffers = aligned(requests, options.alignment);
  BlockLayout best{.bound = live_bound(buffers)};
  std::vector<double> priority;
  for (const BufferRequest& buffer : buffers) {
    best.offsets.push_back(best.bytes);
    best.bytes += buffer.bytes;
    priority.push_back(static_cast<double>(buffer.bytes));
  }
  const auto is_close = [&] {
    return static_cast<double>(best.bytes - best.bound) <=
           options.tolerance * static_cast<double>(best.bound);
  };

  std::vector<int> order(buffers.size());
  std::iota(order.begin(), order.end(), 0);
  std::vector<Bytes> offsets(buffers.size());
  std::mt19937 dice;
  // Sorting and inserting dominate a pass over few buffers.
  const std::int64_t pass = std::ssize(buffers) * (64 + (std::ssize(buffers) / 2));
  for (std::int64_t spent = 0; spent <= options.effort && !is_close(); spent += pass) {
    std::ranges::stable_sort(order, std::greater<>(), [&](int b) { return priority[b]; });
    if (const Bytes height = first_fit(buffers, order, offsets); height < best.bytes) {
      best.offsets = offsets;
      best.bytes = height;
    }
    const Bytes goal = best.bytes - ((best.bytes - best.bound + 3) / 4);
    const double highest = priority[order.front()];
    for (std::size_t b = 0; b < buffers.size(); ++b) {
      priority[b] /= highest;
      if (offsets[b] + buffers[b].bytes <= goal) continue;
      priority[b] *= 1 + (kPromotion * static_cast<double>(dice()) / std::mt19937::max());
    }
  }
  return best;
}

}  // namespace lowtide
