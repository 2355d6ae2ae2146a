#include "tests/simgpu/device/device.h"

#include <cstdlib>
#include <utility>

namespace simgpu {
namespace {

constexpr double kDefaultGibibytes = 79;  // What an 80 GB H100 offers.

struct Failure {
  cudaError_t last = cudaSuccess;
  cudaError_t described = cudaSuccess;  // It outlasts cudaGetLastError(), as callers expect.
  std::string cause;
};

thread_local Failure failure;
thread_local HostOnly* host_only = nullptr;
thread_local int uncounted = 0;

}  // namespace

Settings* simgpu_settings() {
  static Settings all = [] {
    const char* size = std::getenv("SIMGPU_GIB");
    const double gibibytes = size != nullptr ? std::stod(size) : kDefaultGibibytes;
    return Settings{.capacity = static_cast<std::int64_t>(gibibytes * 0x1p30),
                    .is_dry = std::getenv("SIMGPU_DRY") != nullptr};
  }();
  return &all;
}

Counts* simgpu_counts() {
  static Counts all;
  return &all;
}

Uncounted::Uncounted() {
  ++uncounted;
}

Uncounted::~Uncounted() {
  --uncounted;
}

void count(std::int64_t Counts::* what) {
  if (uncounted == 0 && host_only == nullptr) ++(simgpu_counts()->*what);
}

std::unique_lock<std::recursive_mutex> lock_device() {
  static auto* const mutex =
      new std::recursive_mutex;  // PyTorch frees memory as the process exits.
  return std::unique_lock(*mutex);
}

cudaError_t fail(cudaError_t error, std::string cause) {
  failure = {error, error, std::move(cause)};
  return error;
}

cudaError_t& last_error() {
  return failure.last;
}

const char* describe(int error) {
  if (error == failure.described && !failure.cause.empty()) return failure.cause.c_str();
  return error == cudaErrorMemoryAllocation ? "out of memory" : "the simulated GPU refused a call";
}

cudaError_t lack_values(const std::string& kernel) {
  if (settings().is_dry) return cudaSuccess;
  return fail(cudaErrorNotSupported, "the simulated GPU has no values for " + kernel);
}

HostOnly::HostOnly() : outer_(std::exchange(host_only, this)) {}

HostOnly::~HostOnly() {
  host_only = outer_;
}

HostOnly* HostOnly::active() {
  return host_only;
}

}  // namespace simgpu
