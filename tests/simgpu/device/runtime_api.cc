// The functions of the CUDA runtime that PyTorch's behaviour depends on.
#include <dlfcn.h>

#include <map>
#include <utility>

#include "core/error.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/stream.h"

using namespace simgpu;

namespace {

constexpr int kCudaVersion = 13020;

// An H100's or H200's.
const cudaDeviceProp& properties() {
  static const cudaDeviceProp hopper = [] {
    cudaDeviceProp made{.name = "Simulated Hopper"};
    made.major = 9;
    made.multiProcessorCount = 132;
    made.warpSize = 32;
    made.maxThreadsPerBlock = made.maxThreadsDim[0] = made.maxThreadsDim[1] = 1024;
    made.maxThreadsDim[2] = 64;
    made.maxThreadsPerMultiProcessor = 2048;
    made.maxBlocksPerMultiProcessor = 32;
    made.maxGridSize[0] = INT32_MAX;
    made.maxGridSize[1] = made.maxGridSize[2] = UINT16_MAX;
    made.sharedMemPerBlock = 48 << 10;
    made.sharedMemPerBlockOptin = 227 << 10;
    made.sharedMemPerMultiprocessor = 228 << 10;
    made.regsPerBlock = made.regsPerMultiprocessor = 64 << 10;
    made.l2CacheSize = 50 << 20;
    made.memoryBusWidth = 5120;
    made.asyncEngineCount = 3;
    made.unifiedAddressing = made.cooperativeLaunch = made.canMapHostMemory = 1;
    return made;
  }();
  return hopper;
}

// PyTorch counts the devices before its first CUDA op, and by then its own kernels are registered.
void wrap_aten_kernels() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (dlopen(SIMGPU_ATEN_LIBRARY, RTLD_NOW) == nullptr) throw std::runtime_error(dlerror());
  });
}

// For a kernel that was compiled into a library, and launched outside every op of ATen.
cudaError_t launch_compiled(const void* function) {
  if (HostOnly::active() != nullptr) return cudaSuccess;
  Dl_info info{};
  dladdr(function, &info);
  return lack_values(lowtide::concat("a kernel of ",
                                     info.dli_fname != nullptr ? info.dli_fname : "?", ' ',
                                     info.dli_sname != nullptr ? info.dli_sname : ""));
}

Event& event_of(cudaEvent_t handle) {
  return *reinterpret_cast<Event*>(handle);
}

Graph& graph_of(cudaGraph_t handle) {
  return *reinterpret_cast<Graph*>(handle);
}

using Executable = std::shared_ptr<const Graph>;  // A launch may outlive its handle.

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): NVIDIA chose these names.
extern "C" {

cudaError_t cudaGetDeviceCount(int* count) {
  wrap_aten_kernels();
  *count = 1;
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  return device == 0 ? cudaSuccess : fail(cudaErrorInvalidDevice, "invalid device ordinal");
}

cudaError_t cudaDriverGetVersion(int* version) {
  *version = kCudaVersion;
  return cudaSuccess;
}

cudaError_t cudaRuntimeGetVersion(int* version) {
  return cudaDriverGetVersion(version);
}

cudaError_t cudaGetLastError() {
  return std::exchange(last_error(), cudaSuccess);
}

cudaError_t cudaPeekAtLastError() {
  return last_error();
}

const char* cudaGetErrorString(cudaError_t error) {
  return describe(error);
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* result, int /*device*/) {
  *result = properties();
  result->totalGlobalMem = settings().capacity;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int /*device*/) {
  const cudaDeviceProp& card = properties();
  static const std::map<cudaDeviceAttr, std::size_t> known{
      {cudaDevAttrComputeCapabilityMajor, card.major},
      {cudaDevAttrMultiProcessorCount, card.multiProcessorCount},
      {cudaDevAttrWarpSize, card.warpSize},
      {cudaDevAttrMaxThreadsPerBlock, card.maxThreadsPerBlock},
      {cudaDevAttrMaxThreadsPerMultiProcessor, card.maxThreadsPerMultiProcessor},
      {cudaDevAttrMaxGridDimX, card.maxGridSize[0]},
      {cudaDevAttrMaxGridDimY, card.maxGridSize[1]},
      {cudaDevAttrMaxGridDimZ, card.maxGridSize[2]},
      {cudaDevAttrMaxSharedMemoryPerBlock, card.sharedMemPerBlock},
      {cudaDevAttrMaxSharedMemoryPerBlockOptin, card.sharedMemPerBlockOptin},
      {cudaDevAttrMaxSharedMemoryPerMultiprocessor, card.sharedMemPerMultiprocessor},
      {cudaDevAttrMaxRegistersPerBlock, card.regsPerBlock},
      {cudaDevAttrL2CacheSize, card.l2CacheSize},
      {cudaDevAttrGlobalMemoryBusWidth, card.memoryBusWidth},
      {cudaDevAttrClockRate, 1'980'000},
      {cudaDevAttrMemoryClockRate, 3'201'000}};
  *value = known.contains(attribute) ? static_cast<int>(known.at(attribute)) : 0;
  return cudaSuccess;
}

// PyTorch looks up far more of the driver's functions than it calls.
cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function,
                                             unsigned /*version*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (*function == nullptr) {
    *function = reinterpret_cast<void*>(+[] { return cudaErrorNotSupported; });
  }
  if (status != nullptr) *status = cudaDriverEntryPointSuccess;
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, std::size_t bytes) {
  const auto lock = lock_device();
  return allocate_memory(address, bytes, Place::kDevice);
}

cudaError_t cudaMallocHost(void** address, std::size_t bytes) {
  const auto lock = lock_device();
  return allocate_memory(address, bytes, Place::kPinned);
}

cudaError_t cudaHostAlloc(void** address, std::size_t bytes, unsigned /*flags*/) {
  return cudaMallocHost(address, bytes);
}

cudaError_t cudaFree(void* address) {
  const auto lock = lock_device();
  return free_memory(address);
}

cudaError_t cudaFreeHost(void* address) {
  return cudaFree(address);
}

cudaError_t cudaHostRegister(void* address, std::size_t bytes, unsigned /*flags*/) {
  const auto lock = lock_device();
  if (std::cmp_greater(bytes, settings().pinnable)) return fail(cudaErrorMemoryAllocation);
  if (place_of(address) != Place::kPageable) return fail(cudaErrorHostMemoryAlreadyRegistered);
  register_host_memory(address, bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  const auto lock = lock_device();
  unregister_host_memory(address);
  return cudaSuccess;
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* /*handle*/, void* /*address*/) {
  return fail(cudaErrorNotSupported, "the simulated GPU shares no memory between processes");
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  const auto lock = lock_device();
  *free = std::max<std::int64_t>(free_device_bytes(), 0);
  *total = settings().capacity;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* result, const void* address) {
  const auto lock = lock_device();
  const Place place = place_of(address);
  result->type = place == Place::kDevice   ? cudaMemoryTypeDevice
                 : place == Place::kPinned ? cudaMemoryTypeHost
                                           : cudaMemoryTypeUnregistered;
  result->device = 0;
  result->devicePointer = result->hostPointer = const_cast<void*>(address);
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind /*kind*/,
                            cudaStream_t stream) {
  const auto lock = lock_device();
  return copy_memory(to, from, bytes, stream);
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind) {
  const cudaError_t status = cudaMemcpyAsync(to, from, bytes, kind, nullptr);
  return status != cudaSuccess ? status : cudaStreamSynchronize(nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, std::size_t bytes, cudaStream_t stream) {
  const auto lock = lock_device();
  return fill_memory(to, value, bytes, stream);
}

cudaError_t cudaMemset(void* to, int value, std::size_t bytes) {
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -5;
  return cudaSuccess;
}

// A handle is only a key, but PyTorch needs it to be an aligned address.
cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  *stream = reinterpret_cast<cudaStream_t>(new std::max_align_t);
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned /*flags*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int /*rank*/) {
  return cudaStreamCreate(stream);
}

cudaError_t cudaStreamGetPriority(cudaStream_t /*stream*/, int* priority) {
  *priority = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto lock = lock_device();
  return Stream::of(stream).synchronize();
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const auto lock = lock_device();
  Stream::reach(Stream::of(stream).record());
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  const auto lock = lock_device();
  Stream::of(stream).wait_for(event_of(event));
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize() {
  const auto lock = lock_device();
  return Stream::synchronize_all();
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  *event = reinterpret_cast<cudaEvent_t>(new Event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned /*flags*/) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete &event_of(event);
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto lock = lock_device();
  event_of(event) = Stream::of(stream).record();
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned /*flags*/) {
  return cudaEventRecord(event, stream);
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const auto lock = lock_device();
  Stream::reach(event_of(event));
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const auto lock = lock_device();
  return Stream::synchronize(event_of(event));
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  *milliseconds = static_cast<float>(1e3 * (event_of(end).time - event_of(start).time));
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto lock = lock_device();
  static unsigned long long captures = 0;
  const bool is_valid = !std::exchange(settings().refuses_capture, false);
  Stream::of(stream).capture =
      std::make_unique<Graph>(Graph{.id = ++captures, .is_valid = is_valid});
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  const auto lock = lock_device();
  std::unique_ptr<Graph> graph = std::move(Stream::of(stream).capture);
  *result = nullptr;
  if (!graph || !graph->is_valid) {
    return fail(cudaErrorStreamCaptureInvalidated, "the capture was invalidated");
  }
  if (settings().drops_last_graph_node && !graph->nodes.empty()) graph->nodes.pop_back();
  *result = reinterpret_cast<cudaGraph_t>(graph.release());
  return cudaSuccess;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** /*dependencies*/,
                                     const cudaGraphEdgeData** /*edges*/, std::size_t* count) {
  const auto lock = lock_device();
  Graph* capture = Stream::of(stream).capture.get();
  *status = capture != nullptr ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  if (id != nullptr) *id = capture != nullptr ? capture->id : 0;
  if (graph != nullptr) *graph = reinterpret_cast<cudaGraph_t>(capture);
  if (count != nullptr) *count = 0;
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* /*nodes*/, std::size_t* count) {
  *count = graph_of(graph).nodes.size();
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* result, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *result = reinterpret_cast<cudaGraphExec_t>(
      new Executable(std::make_shared<const Graph>(graph_of(graph))));
  return cudaSuccess;
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long flags) {
  return cudaGraphInstantiate(result, graph, flags);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete &graph_of(graph);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  delete reinterpret_cast<Executable*>(executable);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto lock = lock_device();
  const Executable graph = *reinterpret_cast<Executable*>(executable);
  Work all{.run = [graph] {
    for (const Work& node : graph->nodes) {
      if (node.run) node.run();
    }
  }};
  for (const Work& node : graph->nodes) all.seconds += node.seconds;
  Stream::of(stream).launch(std::move(all));
  return cudaSuccess;
}

// The code that nvcc writes around a kernel calls these. No kernel is ever loaded.
void** __cudaRegisterFatBinary(void* /*binary*/) {
  static void* handle = nullptr;
  return &handle;
}

cudaError_t __cudaGetKernel(cudaKernel_t* kernel, const void* function) {
  *kernel = static_cast<cudaKernel_t>(const_cast<void*>(function));
  return cudaSuccess;
}

cudaError_t __cudaLaunchKernel(cudaKernel_t kernel) {
  return launch_compiled(kernel);
}

cudaError_t cudaLaunchKernel(const void* function, dim3 /*grid*/, dim3 /*block*/,
                             void** /*parameters*/, std::size_t /*shared*/,
                             cudaStream_t /*stream*/) {
  return launch_compiled(function);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* /*configuration*/, const void* function,
                                void** /*parameters*/) {
  return launch_compiled(function);
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* result, const void* /*function*/) {
  *result = {.maxThreadsPerBlock = properties().maxThreadsPerBlock,
             .numRegs = 32,
             .ptxVersion = 90,
             .binaryVersion = 90};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* /*function*/,
                                                          int /*threads*/, std::size_t /*shared*/) {
  *blocks = 2;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks,
                                                                   const void* function,
                                                                   int threads, std::size_t shared,
                                                                   unsigned /*flags*/) {
  return cudaOccupancyMaxActiveBlocksPerMultiprocessor(blocks, function, threads, shared);
}

}  // extern "C"
// NOLINTEND(readability-identifier-naming)
