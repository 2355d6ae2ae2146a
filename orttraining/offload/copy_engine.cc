#include "orttraining/offload/copy_engine.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <utility>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/stopwatch.h"
#include "orttraining/executor/tensors.h"

namespace lowtide {
namespace {

// PyTorch's pinned allocator rounds up to a power of two, so exact sizes come from NVIDIA's driver,
// which PyTorch has loaded. Both calls need a current context, and return 0 on success.
struct Driver {
  static constexpr unsigned kPortable = 1;  // CU_MEMHOSTALLOC_PORTABLE

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return;
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(library, "cuMemHostAlloc"));
    release = reinterpret_cast<decltype(release)>(dlsym(library, "cuMemFreeHost"));
  }

  int (*allocate)(void** data, std::size_t bytes, unsigned flags) = nullptr;
  int (*release)(void* data) = nullptr;
};

c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

// For cleanup. These calls fail only once the device has failed or is shutting down, and then no
// kernel runs any more.
template <typename Action>
void unless_device_is_lost(const Action& action) noexcept {
  try {
    action();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

const Driver& pinning_driver() {
  static const Driver functions;
  return functions;
}

// On the current stream.
void copy_bytes(CopyEngine::Direction direction, const c10::Storage& storage, void* host) {
  const KernelScope scope;
  const at::Tensor near = bytes_of(storage);
  const at::Tensor far = at::from_blob(host, near.sizes(), at::kByte);
  const bool stores = direction == CopyEngine::Direction::kStore;
  (stores ? far : near).copy_(stores ? near : far, /*non_blocking=*/true);
}

}  // namespace

// The caching allocator reuses a freed block for later work on the stream that allocated it. That
// stream waits here before the block is freed, so the block needs no record_stream(), which would
// put off its reuse for a time that no plan can know.
CopyEngine::Copy::~Copy() {
  unless_device_is_lost([&] {
    ended_.block(kernels_);
    if (const c10::Stream now = current_stream(kernels_.device()); now != kernels_) {
      ended_.block(now);
    }
  });
}

CopyEngine::CopyEngine(c10::Device device)
    : copies_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

void* CopyEngine::allocate(Bytes bytes) {
  const Driver& calls = pinning_driver();
  if (!copies_.device().is_cuda() || calls.allocate == nullptr || calls.release == nullptr) {
    throw AllocationError("pinning needs NVIDIA's driver");
  }
  const c10::StreamGuard on_device(copies_);
  copies_.synchronize();  // Any call of the CUDA runtime gives this thread its context.
  void* data = nullptr;
  if (const int status = calls.allocate(&data, bytes, Driver::kPortable); status != 0) {
    throw AllocationError(concat("pinning ", bytes, " bytes failed with CUDA error ", status));
  }
  return data;
}

void CopyEngine::release(void* data) noexcept {
  unless_device_is_lost([&] {
    const c10::StreamGuard on_device(copies_);
    copies_.synchronize();
    pinning_driver().release(data);
  });
}

std::unique_ptr<CopyEngine::Copy> CopyEngine::start(Direction direction, c10::Storage storage,
                                                    void* host) {
  // A store must see the kernels' results. A fetch must not overwrite a block that earlier kernels
  // are still using under its last owner.
  const c10::Stream kernels = current_stream(copies_.device());
  c10::Event launched(copies_.device_type());
  launched.record(kernels);
  launched.block(copies_);
  c10::Event ended(copies_.device_type());
  const c10::StreamGuard on_copies(copies_);
  copy_bytes(direction, storage, host);
  ended.record(copies_);
  return std::make_unique<Copy>(std::move(storage), kernels, std::move(ended));
}

double CopyEngine::seconds_to_copy(Direction direction, const c10::Storage& storage, void* host) {
  current_stream(copies_.device()).synchronize();
  const c10::StreamGuard on_copies(copies_);
  const Stopwatch watch(copies_.device());
  copy_bytes(direction, storage, host);
  return watch.seconds();
}

}  // namespace lowtide
