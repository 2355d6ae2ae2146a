#include "orttraining/profiler/cuda_blocks.h"

#ifdef LOWTIDE_CUDA_HEADERS
#include <c10/cuda/CUDACachingAllocator.h>

#include <atomic>

#include "core/schedule/simulate.h"
#include "orttraining/profiler/placeholders.h"
#include "orttraining/profiler/tracer.h"

namespace lowtide::profiler {
namespace {

// Only its virtual methods are called, so nothing of CUDA is linked.
using c10::CachingDeviceAllocator::TraceEntry;
using c10::cuda::CUDACachingAllocator::CUDAAllocator;

enum class State : std::uint8_t { kUnwanted, kWanted, kAttached, kRefused };
std::atomic<State> state = State::kUnwanted;

void pass_on(const TraceEntry& entry) {
  if (!tracing::is_on()) return;
  const c10::Device device(c10::kCUDA, entry.device_);
  // NOLINTNEXTLINE(performance-no-int-to-ptr): it is only compared.
  const auto* block = reinterpret_cast<const void*>(entry.addr_);
  const auto bytes = static_cast<Bytes>(entry.size_);
  switch (entry.action_) {
    case TraceEntry::ALLOC:  // A large block may get up to 1 MiB more, which the event does not
                             // show.
      if (Placeholder::is_changing()) return;
      return tracing::allocate(device, block, cuda_block_bytes(bytes));
    case TraceEntry::FREE_REQUESTED:  // This, not its completion, lowers memory_allocated().
      if (Placeholder::is_changing()) return;
      return tracing::free(device, block, cuda_block_bytes(bytes));
    case TraceEntry::SEGMENT_ALLOC:
    case TraceEntry::SEGMENT_MAP:
      return tracing::reserve(device, bytes);
    case TraceEntry::SEGMENT_FREE:
    case TraceEntry::SEGMENT_UNMAP:
      return tracing::reserve(device, -bytes);
    default:
      return;
  }
}

}  // namespace

void want_cuda_blocks() {
  State expected = State::kUnwanted;
  state.compare_exchange_strong(expected, State::kWanted);
  poll_cuda_blocks();
}

void poll_cuda_blocks() {
  if (state.load(std::memory_order_relaxed) != State::kWanted) return;
  // Trackers go to the allocators of the devices, which initialization makes.
  auto* allocator = static_cast<CUDAAllocator*>(c10::GetAllocator(c10::kCUDA));
  State expected = State::kWanted;
  if (!allocator->initialized() || !state.compare_exchange_strong(expected, State::kAttached)) {
    return;
  }
  try {
    allocator->attachAllocatorTraceTracker(&pass_on);
  } catch (const c10::Error&) {
    state = State::kRefused;
  }
}

std::string why_no_cuda_blocks() {
  return state == State::kRefused ? "only PyTorch's native CUDA allocator reports its blocks" : "";
}

}  // namespace lowtide::profiler

#else

namespace lowtide::profiler {

void want_cuda_blocks() {}
void poll_cuda_blocks() {}

std::string why_no_cuda_blocks() {
  return "Lowtide was built without CUDA's headers";
}

}  // namespace lowtide::profiler

#endif
