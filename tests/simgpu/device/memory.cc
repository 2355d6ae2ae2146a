#include "tests/simgpu/device/memory.h"

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>

#include "tests/simgpu/device/stream.h"

namespace simgpu {
namespace {

// In a dry run, a larger copy or fill is only timed.
constexpr std::size_t kLargestDryCopy = std::size_t{8} << 20;
// New device memory up to this size starts as NaN, so that reading it unwritten shows.
constexpr std::size_t kLargestPoisoned = std::size_t{20} << 20;
constexpr int kMapping = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;

struct Range {
  std::size_t bytes = 0;
  Place place = Place::kDevice;
};
using Ranges = std::map<std::uintptr_t, Range>;  // By their first address.

struct Memory {
  Ranges mapped, blocks;
  std::int64_t committed = 0;
};

Memory& memory() {
  static auto* const state = new Memory;  // PyTorch frees memory as the process exits.
  return *state;
}

std::uintptr_t number(const void* address) {
  return reinterpret_cast<std::uintptr_t>(address);
}

const Ranges::value_type* containing(const Ranges& ranges, std::uintptr_t address) {
  auto after = ranges.upper_bound(address);
  if (after == ranges.begin()) return nullptr;
  const auto& entry = *--after;
  return address - entry.first < entry.second.bytes ? &entry : nullptr;
}

bool has_values(std::size_t bytes) {
  return !settings().is_dry || bytes <= kLargestDryCopy;
}

}  // namespace

Place place_of(const void* address) {
  const auto* entry = containing(memory().mapped, number(address));
  return entry == nullptr ? Place::kPageable : entry->second.place;
}

std::int64_t free_device_bytes() {
  return settings().capacity - memory().committed;
}

bool commit_device_bytes(std::int64_t bytes) {
  if (bytes > 0 && bytes > free_device_bytes()) return false;
  memory().committed += bytes;
  return true;
}

void* map_memory(void* address, std::size_t bytes, Place place) {
  void* data = mmap(address, bytes, PROT_READ | PROT_WRITE,
                    kMapping | (address != nullptr ? MAP_FIXED : 0), -1, 0);
  if (data == MAP_FAILED) return nullptr;
  if (place == Place::kDevice && !settings().is_dry && bytes <= kLargestPoisoned) {
    std::memset(data, 0xff, bytes);
  }
  memory().mapped[number(data)] = {bytes, place};
  return data;
}

void unmap_memory(void* address, std::size_t bytes) {
  Stream::run_all();
  Ranges& mapped = memory().mapped;
  mapped.erase(mapped.lower_bound(number(address)), mapped.lower_bound(number(address) + bytes));
  if (mmap(address, bytes, PROT_NONE, kMapping | MAP_FIXED, -1, 0) == MAP_FAILED) std::abort();
}

cudaError_t allocate_memory(void** address, std::size_t bytes, Place place) {
  const auto size = static_cast<std::int64_t>(bytes);
  *address = nullptr;
  if (bytes == 0) return cudaSuccess;
  if (place == Place::kDevice ? commit_device_bytes(size) : size <= settings().pinnable) {
    *address = map_memory(nullptr, bytes, place);
  }
  return *address != nullptr ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}

cudaError_t free_memory(void* address) {
  if (address == nullptr) return cudaSuccess;
  const auto found = memory().mapped.find(number(address));
  if (found == memory().mapped.end()) return fail(cudaErrorInvalidValue);
  const auto [bytes, place] = found->second;
  const cudaError_t status = Stream::synchronize_all();
  memory().mapped.erase(found);
  munmap(address, bytes);
  if (place == Place::kDevice) commit_device_bytes(-static_cast<std::int64_t>(bytes));
  return status;
}

void register_host_memory(void* address, std::size_t bytes) {
  memory().mapped[number(address)] = {bytes, Place::kPinned};
}

void unregister_host_memory(void* address) {
  Stream::run_all();
  memory().mapped.erase(number(address));
}

cudaError_t copy_memory(void* to, const void* from, std::size_t bytes, cudaStream_t handle) {
  const Place source = place_of(from);
  const Place target = place_of(to);
  if (HostOnly* host_only = HostOnly::active()) {
    if (target == Place::kDevice) return cudaSuccess;
    host_only->has_read_device = true;
    std::memset(to, 0, bytes);
    return cudaSuccess;
  }
  Work copy;
  if (has_values(bytes) && source == Place::kPageable) {
    // CUDA has staged pageable memory by the time that the call returns.
    copy.run = [to, staged = std::string(static_cast<const char*>(from), bytes)] {
      staged.copy(static_cast<char*>(to), staged.size());
    };
  } else if (has_values(bytes)) {
    copy.run = [=] { std::memmove(to, from, bytes); };
  }
  Stream& stream = Stream::of(handle);
  const auto size = static_cast<double>(bytes);
  if (source == Place::kDevice && target == Place::kDevice) {
    copy.seconds = kKernelLatency + (2 * size / kMemoryBytesPerSecond);
    stream.launch(std::move(copy));
  } else {
    copy.seconds = kKernelLatency + (size / settings().link_bytes_per_second);
    stream.transfer(std::move(copy), target == Place::kDevice);
  }
  return target == Place::kPageable ? stream.synchronize() : cudaSuccess;
}

cudaError_t fill_memory(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  if (HostOnly::active() != nullptr) return cudaSuccess;
  Work fill{kKernelLatency + (static_cast<double>(bytes) / kMemoryBytesPerSecond)};
  if (has_values(bytes)) fill.run = [=] { std::memset(to, value, bytes); };
  Stream::of(stream).launch(std::move(fill));
  return cudaSuccess;
}

void note_block(std::uintptr_t address, std::size_t bytes) {
  if (bytes == 0) {
    memory().blocks.erase(address);
  } else {
    memory().blocks[address] = {bytes};
  }
}

std::size_t bytes_in_block_from(std::uintptr_t address) {
  const auto* entry = containing(memory().blocks, address);
  return entry == nullptr ? 0 : entry->first + entry->second.bytes - address;
}

}  // namespace simgpu
