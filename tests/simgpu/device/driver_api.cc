// The functions of NVIDIA's driver that Lowtide, Triton and PyTorch's expandable segments call.
#include <cuda.h>
#include <sys/mman.h>

#include <fstream>
#include <iterator>

#include "tests/simgpu/device/kernels.h"
#include "tests/simgpu/device/memory.h"

using namespace simgpu;

namespace {

constexpr std::size_t kPageBytes = std::size_t{2} << 20;

// The two APIs give the same number to each error that the simulator reports.
CUresult result_of(cudaError_t error) {
  if (error != cudaSuccess) last_error() = cudaSuccess;  // Only the runtime keeps one.
  return static_cast<CUresult>(error);
}

void* pointer(CUdeviceptr address) {
  return reinterpret_cast<void*>(address);  // NOLINT(performance-no-int-to-ptr)
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA chose these names.
extern "C" {

CUresult cuDriverGetVersion(int* version) {
  return result_of(cudaDriverGetVersion(version));
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = describe(error);
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = 1;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return result_of(cudaSetDevice(ordinal));
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return result_of(cudaDeviceGetAttribute(value, static_cast<cudaDeviceAttr>(attribute), device));
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = reinterpret_cast<CUcontext>(&settings());
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return cuDeviceGet(device, 0);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice /*device*/) {
  return cuCtxGetCurrent(context);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice /*device*/, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return result_of(cudaMallocHost(address, bytes));
}

CUresult cuMemFreeHost(void* address) {
  return result_of(cudaFreeHost(address));
}

CUresult cuMemHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  return result_of(cudaHostRegister(address, bytes, 0));
}

CUresult cuMemHostUnregister(void* address) {
  return result_of(cudaHostUnregister(address));
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr address) {
  const auto lock = lock_device();
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *static_cast<CUdeviceptr*>(value) = address;
  return place_of(pointer(address)) == Place::kPageable ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemGetAllocationGranularity(std::size_t* bytes, const CUmemAllocationProp* /*kind*/,
                                       CUmemAllocationGranularity_flags /*flags*/) {
  *bytes = kPageBytes;
  return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr* address, std::size_t bytes, std::size_t /*alignment*/,
                             CUdeviceptr /*hint*/, unsigned long long /*flags*/) {
  void* range = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  *address = reinterpret_cast<CUdeviceptr>(range);
  return range == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr address, std::size_t bytes) {
  return munmap(pointer(address), bytes) == 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// A handle is the size of its memory. Its contents do not outlast a mapping, which PyTorch never
// needs.
CUresult cuMemCreate(CUmemGenericAllocationHandle* handle, std::size_t bytes,
                     const CUmemAllocationProp* /*kind*/, unsigned long long /*flags*/) {
  const auto lock = lock_device();
  *handle = bytes;
  return commit_device_bytes(static_cast<std::int64_t>(bytes)) ? CUDA_SUCCESS
                                                               : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  const auto lock = lock_device();
  commit_device_bytes(-static_cast<std::int64_t>(handle));
  return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr address, std::size_t bytes, std::size_t /*offset*/,
                  CUmemGenericAllocationHandle /*handle*/, unsigned long long /*flags*/) {
  const auto lock = lock_device();
  return map_memory(pointer(address), bytes, Place::kDevice) != nullptr ? CUDA_SUCCESS
                                                                        : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemUnmap(CUdeviceptr address, std::size_t bytes) {
  const auto lock = lock_device();
  unmap_memory(pointer(address), bytes);
  return CUDA_SUCCESS;
}

// Modules and functions are never freed, since queued work may refer to them.
CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  *module = reinterpret_cast<CUmodule>(new std::string(module_image(image)));
  return CUDA_SUCCESS;
}

CUresult cuModuleLoad(CUmodule* module, const char* path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) return CUDA_ERROR_FILE_NOT_FOUND;
  return cuModuleLoadData(module, std::string(std::istreambuf_iterator(file), {}).c_str());
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  *function = reinterpret_cast<CUfunction>(
      load_kernel(*reinterpret_cast<const std::string*>(module), name).release());
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction /*function*/) {
  cudaFuncAttributes all{};
  cudaFuncGetAttributes(&all, nullptr);
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? all.maxThreadsPerBlock
           : attribute == CU_FUNC_ATTRIBUTE_NUM_REGS            ? all.numRegs
                                                                : 0;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned /*grid_z*/,
                        unsigned block_x, unsigned block_y, unsigned /*block_z*/,
                        unsigned /*shared*/, CUstream stream, void** parameters, void** /*extra*/) {
  if (HostOnly::active() != nullptr) return CUDA_SUCCESS;
  const auto lock = lock_device();
  return result_of(reinterpret_cast<Kernel*>(function)->launch({grid_x, grid_y}, {block_x, block_y},
                                                               parameters, stream));
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters,
                          void** extra) {
  return cuLaunchKernel(function, launch->gridDimX, launch->gridDimY, launch->gridDimZ,
                        launch->blockDimX, launch->blockDimY, launch->blockDimZ,
                        launch->sharedMemBytes, launch->hStream, parameters, extra);
}

CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
  cudaStreamCaptureStatus found{};
  const cudaError_t error = cudaStreamIsCapturing(stream, &found);
  *status = static_cast<CUstreamCaptureStatus>(found);
  return result_of(error);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
