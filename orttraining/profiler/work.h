#pragma once

#include <string_view>

namespace lowtide::profiler {

// A copy of `text` that lasts as long as the process. It is for the program's names, not its data.
std::string_view intern(std::string_view text);

// Where in the user's program something happens. Either part may be empty.
struct Place {
  std::string_view module;  // The outermost module's class, then the path: "GPT.blocks.3.mlp".
  std::string_view source;  // "model.py:41"
  bool operator==(const Place&) const = default;
};

// What a plan does with a tensor.
namespace decisions {
inline constexpr std::string_view kKept = "kept";
inline constexpr std::string_view kDropped = "dropped";  // To be recomputed.
inline constexpr std::string_view kRecomputed = "recomputed";
inline constexpr std::string_view kOffloaded = "offloaded";
inline constexpr std::string_view kFetched = "fetched";    // Back from the host.
inline constexpr std::string_view kStreamed = "streamed";  // A copy of a weight on the host.
inline constexpr std::string_view kFused = "fused";
inline constexpr std::string_view kChunked = "chunked";
}  // namespace decisions

// What a thread is doing, and so what its allocations are charged to. All text is interned.
struct Work {
  Place place;
  std::string_view op;
  std::string_view decision;
  bool in_op = false;    // Nested operators are part of this one.
  bool planned = false;  // A node in Lowtide's runtime.
  // In an autograd node that builds no graph: there, an op with gradients on is a recomputation.
  bool in_plain_backward = false;
  bool in_backward = false;
};

// This thread's. It is kept up only while some Tracer lives.
Work& current_work();

}  // namespace lowtide::profiler
