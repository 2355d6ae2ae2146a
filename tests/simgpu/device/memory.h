#pragma once

#include "tests/simgpu/device/device.h"

// Device memory is host memory whose pages come when they are first touched. Callers hold
// lock_device().
namespace simgpu {

enum class Place : std::uint8_t { kPageable, kPinned, kDevice };

Place place_of(const void* address);
std::int64_t free_device_bytes();

// Takes from the card's capacity, or with a negative amount gives back. False if it is too much.
bool commit_device_bytes(std::int64_t bytes);

// Makes memory at `address`, or anywhere if that is null. It is not charged to the capacity.
void* map_memory(void* address, std::size_t bytes, Place place);
// Each first runs all queued work, as CUDA waits for it. A later access faults.
void unmap_memory(void* address, std::size_t bytes);
cudaError_t free_memory(void* address);

cudaError_t allocate_memory(void** address, std::size_t bytes, Place place);
void register_host_memory(void* address, std::size_t bytes);
void unregister_host_memory(void* address);

cudaError_t copy_memory(void* to, const void* from, std::size_t bytes, cudaStream_t stream);
cudaError_t fill_memory(void* to, int value, std::size_t bytes, cudaStream_t stream);

// The blocks that PyTorch's allocator has handed out. A size of zero takes one back.
void note_block(std::uintptr_t address, std::size_t bytes);
// From `address` to the end of its block; zero outside any.
std::size_t bytes_in_block_from(std::uintptr_t address);

}  // namespace simgpu
