#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <string>

// The state of the simulated card that all of its parts share.
namespace simgpu {

// An H200's, measured: 80% of the rate of a copy on the device, and the link in each direction.
inline constexpr double kMemoryBytesPerSecond = 3.4e12;
inline constexpr double kLinkBytesPerSecond = 54e9;
inline constexpr double kKernelLatency = 2e-6;

// Tests change these through ctypes, so tests/python/simulator.py repeats the layout.
struct Settings {
  std::int64_t capacity = 0;          // Bytes.
  std::int64_t pinnable = INT64_MAX;  // A larger request for pinned memory fails.
  double link_bytes_per_second = kLinkBytesPerSecond;
  bool is_dry = false;             // Large tensors get no values, and so no pages.
  bool checks_with_nvrtc = false;  // Generated kernels also go through the real NVRTC.
  bool refuses_capture = false;    // The next one only.
  bool drops_last_graph_node = false;
};
extern "C" Settings* simgpu_settings();
inline Settings& settings() {
  return *simgpu_settings();
}

// Since the process began. benchmarks/simulator.py repeats the layout.
struct Counts {
  std::int64_t launches =
      0;                   // An ATen op, a generated kernel, a copy or a whole CUDA graph is one.
  std::int64_t waits = 0;  // Of the host, for the device. Two with no launch between are one.
};
extern "C" Counts* simgpu_counts();

// While one lives, this thread's launches and waits are the simulator's own, and are not counted.
class Uncounted {
 public:
  Uncounted();
  Uncounted(const Uncounted&) = delete;
  Uncounted& operator=(const Uncounted&) = delete;
  ~Uncounted();
};
void count(std::int64_t Counts::* what);

// Guards every part of the device. Queued work runs with it held.
std::unique_lock<std::recursive_mutex> lock_device();

// Makes `error` this thread's last one, and returns it. A `cause` replaces its usual description.
cudaError_t fail(cudaError_t error, std::string cause = {});
cudaError_t& last_error();
const char* describe(int error);

// The answer to a launch whose results nothing computes: an error, unless the run is dry.
cudaError_t lack_values(const std::string& kernel);

// While one lives, this thread's kernels and copies are dropped, and it reads zeros from the
// device. That lets one of PyTorch's CUDA ops do all that it does on the host, and nothing else.
class HostOnly {
 public:
  HostOnly();
  HostOnly(const HostOnly&) = delete;
  HostOnly& operator=(const HostOnly&) = delete;
  ~HostOnly();

  static HostOnly* active();

  bool has_read_device = false;

 private:
  HostOnly* outer_;
};

}  // namespace simgpu
