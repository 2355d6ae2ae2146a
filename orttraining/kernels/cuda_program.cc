#include "orttraining/kernels/cuda_program.h"

#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <utility>

#include "orttraining/kernels/nvrtc.h"
#include "orttraining/kernels/shared_library.h"

namespace lowtide::fusion {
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
  const std::string key = concat(cuda::compiler_version(), " sm_", capability, '\n', source);
  std::optional<std::string> code = cache != nullptr ? cache->get("kernel", key) : std::nullopt;
  if (!code) {
    code = cuda::compile(source, capability);
    if (cache != nullptr) cache->put("kernel", key, *code);
  }
  void* module = nullptr;
  void* function = nullptr;
  call("cuModuleLoadData", &module, static_cast<const void*>(code->data()));
  call("cuModuleGetFunction", &function, module, kCudaKernelName);
  return function;
}

}  // namespace

CudaProgram::CudaProgram(const LoopProgram& program, const std::vector<bool>& misaligned,
                         c10::Device device, const DiskCache* cache)
    : device_(device) {
  static std::mutex mutex;
  static std::map<int, Gpu> gpus;
  const std::scoped_lock lock(mutex);
  if (!gpus.contains(device.index())) gpus.emplace(device.index(), open_gpu(device.index()));
  Gpu& gpu = gpus.at(device.index());
  context_ = gpu.context;
  enter(context_);
  plan_ = plan_for_cuda(program, misaligned, gpu.multiprocessors);
  for (CudaLaunch& launch : plan_.launches) {
    void*& function = gpu.functions[launch.source];
    if (function == nullptr) function = load(launch.source, gpu.capability, cache);
    functions_.push_back(function);
    std::string().swap(launch.source);
  }
}

void CudaProgram::run(std::span<void* const> buffers) const {
  static const auto launch_kernel =
      driver()
          .function<int, void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                    unsigned, void*, void**, void**>("cuLaunchKernel");
  void* stream = c10::impl::VirtualGuardImpl(device_.type()).getStream(device_).native_handle();
  enter(context_);
  std::vector<std::int64_t> words;
  for (std::size_t i = 0; i < functions_.size(); ++i) {
    const CudaLaunch& launch = plan_.launches[i];
    words.clear();
    for (const auto& [buffer, value] : launch.words) {
      words.push_back(value + (buffer < 0 ? 0 : reinterpret_cast<std::intptr_t>(buffers[buffer])));
    }
    void* parameter = words.data();
    check(launch_kernel(functions_[i], launch.grid[0], launch.grid[1], 1, launch.block[0],
                        launch.block[1], 1, 0, stream, &parameter, nullptr),
          "cuLaunchKernel");
  }
}

}  // namespace lowtide::fusion
