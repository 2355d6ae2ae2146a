#pragma once

// What the emulator shares with a kernel that was compiled for the host. It includes nothing.
namespace simgpu {

inline constexpr unsigned kMaxBlockThreads = 1024;
inline constexpr unsigned kMaxSharedBytes = 227 << 10;

struct Extent {
  unsigned x = 1, y = 1;
};

struct ThreadState {
  Extent thread, block, grid;  // threadIdx, blockIdx and gridDim.
  unsigned rank = 0;           // Of the running thread, within its block.
  unsigned barriers_passed = 0;
  bool has_failed = false;  // An assertion did not hold.
  void (*barrier)() = nullptr;
  char* memory = nullptr;  // The shared memory that the launch asked for.
};

}  // namespace simgpu
