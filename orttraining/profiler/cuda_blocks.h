#pragma once

#include <string>

// Passes the events of CUDA's caching allocator on to the tracers.
namespace lowtide::profiler {

// From now on, events are passed on as soon as CUDA has been initialized. This cannot be undone:
// PyTorch has no way to take a tracker back. While no tracer lives, it returns at once.
void want_cuda_blocks();
// Attaches the tracker if that is wanted and has become possible. Cheap enough for every operator.
void poll_cuda_blocks();
// Why there will be no events; empty if no reason is known.
std::string why_no_cuda_blocks();

}  // namespace lowtide::profiler
