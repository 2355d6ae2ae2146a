#include "orttraining/kernels/cuda_function.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <optional>

#include "core/fusion/cuda_source.h"
#include "orttraining/kernels/nvrtc.h"
#include "orttraining/kernels/shared_library.h"

namespace lowtide::cuda {
namespace {

// CUdevice_attribute, from cuda.h.
constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;

const SharedLibrary& driver() {
  static const SharedLibrary library({"libcuda.so.1"});
  return library;
}

void check(int status, const char* name) {
  if (status == 0) return;
  const char* text = nullptr;
  driver().call("cuGetErrorString", status, &text);
  throw Error(concat(name, ": ", text != nullptr ? text : "unknown error"));
}

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  check(driver().call(name, arguments...), name);
}

struct Gpu {
  void* context = nullptr;  // The primary one, which PyTorch uses too.
  int capability = 0;
  int multiprocessors = 0;
  std::map<std::string, void*> functions;  // By source.
};

Gpu open_gpu(int ordinal) {
  int device = 0;
  call("cuInit", 0U);
  call("cuDeviceGet", &device, ordinal);
  const auto attribute = [&](int which) {
    int value = 0;
    call("cuDeviceGetAttribute", &value, which, device);
    return value;
  };
  Gpu gpu{.capability = 10 * attribute(kCapabilityMajor) + attribute(kCapabilityMinor),
          .multiprocessors = attribute(kMultiprocessorCount)};
  call("cuDevicePrimaryCtxRetain", &gpu.context, device);
  return gpu;
}

// One of autograd's threads may not have called into CUDA yet, and then has no context.
void enter(void* context) {
  static const auto set_current = driver().function<int, void*>("cuCtxSetCurrent");
  check(set_current(context), "cuCtxSetCurrent");
}

void* load(const std::string& source, int capability, const DiskCache* cache) {
  const std::string key = concat(compiler_version(), " sm_", capability, '\n', source);
  std::optional<std::string> code = cache != nullptr ? cache->get("kernel", key) : std::nullopt;
  if (!code) {
    code = compile(source, capability);
    if (cache != nullptr) cache->put("kernel", key, *code);
  }
  void* module = nullptr;
  void* function = nullptr;
  call("cuModuleLoadData", &module, static_cast<const void*>(code->data()));
  call("cuModuleGetFunction", &function, module, fusion::kCudaKernelName);
  return function;
}

std::mutex gpus_mutex;

// Call it under the lock.
Gpu& gpu_of(c10::Device device) {
  static std::map<int, Gpu> gpus;
  if (!gpus.contains(device.index())) gpus.emplace(device.index(), open_gpu(device.index()));
  return gpus.at(device.index());
}

}  // namespace

Function::Function(const std::string& source, c10::Device device, const DiskCache* cache)
    : device_(device) {
  const std::scoped_lock lock(gpus_mutex);
  Gpu& gpu = gpu_of(device);
  context_ = gpu.context;
  enter(context_);
  void*& function = gpu.functions[source];
  if (function == nullptr) function = load(source, gpu.capability, cache);
  function_ = function;
}

void Function::launch(Extent grid, Extent block, std::span<const std::int64_t> words) const {
  static const auto launch_kernel =
      driver()
          .function<int, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                    unsigned, void*, const void**, void**>("cuLaunchKernel");
  void* stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
  enter(context_);
  const void* parameter = words.data();
  check(launch_kernel(function_, grid[0], grid[1], 1, block[0], block[1], 1, 0, stream, &parameter,
                      nullptr),
        "cuLaunchKernel");
}

int multiprocessors(c10::Device device) {
  const std::scoped_lock lock(gpus_mutex);
  return gpu_of(device).multiprocessors;
}

}  // namespace lowtide::cuda
