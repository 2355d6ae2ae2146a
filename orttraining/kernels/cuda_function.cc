#include "orttraining/kernels/cuda_function.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "orttraining/kernels/nvrtc.h"
#include "orttraining/kernels/shared_library.h"

namespace lowtide::cuda {
namespace {

// CUdevice_attribute, from cuda.h.
constexpr int kMultiprocessorCount = 16, kCapabilityMajor = 75, kCapabilityMinor = 76;
constexpr int kMostSharedMemory = 97;
// CUfunction_attribute.
constexpr int kDeclaredSharedMemory = 1, kAllowedSharedMemory = 8;

// Each takes some hundred MB of the host's memory, and each GPU may have a process of its own.
constexpr unsigned kMaxCompilers = 8;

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
  fusion::CudaLimits limits;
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
          .limits = {attribute(kMultiprocessorCount), attribute(kMostSharedMemory)}};
  call("cuDevicePrimaryCtxRetain", &gpu.context, device);
  return gpu;
}

// One of autograd's threads may not have called into CUDA yet, and then has no context.
void enter(void* context) {
  static const auto set_current = driver().function<int, void*>("cuCtxSetCurrent");
  check(set_current(context), "cuCtxSetCurrent");
}

std::string code_of(const std::string& source, int capability, const DiskCache* cache) {
  const std::string key = concat(compiler_version(), " sm_", capability, '\n', source);
  std::optional<std::string> code = cache != nullptr ? cache->get("kernel", key) : std::nullopt;
  if (!code) {
    code = compile(source, capability);
    if (cache != nullptr) cache->put("kernel", key, *code);
  }
  return std::move(*code);
}

void* load(const std::string& code, const Gpu& gpu) {
  void* module = nullptr;
  void* function = nullptr;
  call("cuModuleLoadData", &module, static_cast<const void*>(code.data()));
  call("cuModuleGetFunction", &function, module, fusion::kCudaKernelName);
  // Without this, a launch may ask for no more than 48 KiB.
  int declared = 0;
  call("cuFuncGetAttribute", &declared, kDeclaredSharedMemory, function);
  call("cuFuncSetAttribute", function, kAllowedSharedMemory, gpu.limits.shared_bytes - declared);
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
  if (function == nullptr) function = load(code_of(source, gpu.capability, cache), gpu);
  function_ = function;
}

void Function::launch(Extent grid, Extent block, std::span<const std::int64_t> words,
                      unsigned shared_bytes) const {
  static const auto launch_kernel =
      driver()
          .function<int, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                    unsigned, void*, const void**, void**>("cuLaunchKernel");
  void* stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
  enter(context_);
  const void* parameter = words.data();
  check(launch_kernel(function_, grid[0], grid[1], 1, block[0], block[1], 1, shared_bytes, stream,
                      &parameter, nullptr),
        "cuLaunchKernel");
}

void load_all(const std::vector<std::string>& sources, c10::Device device, const DiskCache* cache) {
  const std::scoped_lock lock(gpus_mutex);
  Gpu& gpu = gpu_of(device);
  std::vector<std::string> missing = sources;
  std::erase_if(missing,
                [&](const std::string& source) { return gpu.functions[source] != nullptr; });
  std::vector<std::string> codes(missing.size());
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t i = next++; i < missing.size(); i = next++) {
      try {
        codes[i] = code_of(missing[i], gpu.capability, cache);
      } catch (const Error&) {
        continue;
      }
    }
  };
  const std::size_t threads = std::clamp(std::thread::hardware_concurrency(), 1U, kMaxCompilers);
  std::vector<std::future<void>> others;
  // Where no thread can be started, the work is deferred, and none is left by then.
  while (others.size() + 1 < std::min(threads, missing.size())) {
    others.push_back(std::async(std::launch::async | std::launch::deferred, work));
  }
  work();
  for (std::future<void>& other : others) other.get();
  enter(gpu.context);
  for (std::size_t i = 0; i < missing.size(); ++i) {
    if (!codes[i].empty()) gpu.functions[missing[i]] = load(codes[i], gpu);
  }
}

fusion::CudaLimits limits(c10::Device device) {
  const std::scoped_lock lock(gpus_mutex);
  return gpu_of(device).limits;
}

}  // namespace lowtide::cuda
