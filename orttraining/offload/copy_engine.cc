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
// which PyTorch has loaded. All calls need a current context, and return 0 on success.
struct Driver {
  static constexpr unsigned kPortable =
      1;  // CU_MEMHOSTALLOC_PORTABLE, and the same for registering.

  Driver() {
    void* library = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    if (library == nullptr) return;
    allocate = reinterpret_cast<decltype(allocate)>(dlsym(library, "cuMemHostAlloc"));
    release = reinterpret_cast<decltype(release)>(dlsym(library, "cuMemFreeHost"));
    pin = reinterpret_cast<decltype(pin)>(dlsym(library, "cuMemHostRegister_v2"));
    unpin = reinterpret_cast<decltype(unpin)>(dlsym(library, "cuMemHostUnregister"));
  }

  int (*allocate)(void** data, std::size_t bytes, unsigned flags) = nullptr;
  int (*release)(void* data) = nullptr;
  int (*pin)(void* data, std::size_t bytes, unsigned flags) = nullptr;
  int (*unpin)(void* data) = nullptr;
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
    ended_->block(kernels_);
    if (const c10::Stream now = current_stream(kernels_.device()); now != kernels_) {
      ended_->block(now);
    }
  });
}

// Takes the place of a storage's own deleter, since memory must be unpinned before it is freed.
struct CopyEngine::Pinned {
  std::shared_ptr<CopyEngine> engine;
  c10::DataPtr original;

  static void release(void* context) {
    const std::unique_ptr<Pinned> self(static_cast<Pinned*>(context));
    unless_device_is_lost([&] {
      const c10::StreamGuard on_device(self->engine->stores_);
      self->engine->wait_for_copies();
      pinning_driver().unpin(self->original.get());
    });
  }
};

CopyEngine::CopyEngine(c10::Device device)
    : stores_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)),
      fetches_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

void CopyEngine::wait_for_copies() const {
  stores_.synchronize();
  fetches_.synchronize();
}

void* CopyEngine::allocate(Bytes bytes) {
  const Driver& calls = pinning_driver();
  if (!stores_.device().is_cuda() || calls.allocate == nullptr || calls.release == nullptr) {
    throw AllocationError("pinning needs NVIDIA's driver");
  }
  const c10::StreamGuard on_device(stores_);
  (void)stores_.query();  // Any call of the CUDA runtime gives this thread its context.
  void* data = nullptr;
  if (const int status = calls.allocate(&data, bytes, Driver::kPortable); status != 0) {
    throw AllocationError(concat("pinning ", bytes, " bytes failed with CUDA error ", status));
  }
  return data;
}

void CopyEngine::release(void* data) noexcept {
  unless_device_is_lost([&] {
    const c10::StreamGuard on_device(stores_);
    wait_for_copies();
    pinning_driver().release(data);
  });
}

void CopyEngine::pin(const c10::Storage& storage) {
  const Driver& calls = pinning_driver();
  if (calls.pin == nullptr || calls.unpin == nullptr) {
    throw AllocationError("pinning needs NVIDIA's driver");
  }
  const c10::StreamGuard on_device(stores_);
  (void)stores_.query();
  void* data = storage.mutable_data();  // One that is copied on a write gets its own memory now.
  auto pinned = std::make_unique<Pinned>(shared_from_this());
  if (const int status = calls.pin(data, storage.nbytes(), Driver::kPortable); status != 0) {
    throw AllocationError(
        concat("pinning ", storage.nbytes(), " bytes failed with CUDA error ", status));
  }
  Pinned* context = pinned.release();
  context->original = storage.set_data_ptr({data, context, &Pinned::release, c10::kCPU});
}

std::unique_ptr<CopyEngine::Copy> CopyEngine::start(Direction direction, c10::Storage storage,
                                                    void* host) {
  // A store must see the kernels' results. A fetch must not overwrite a block that earlier kernels
  // are still using under its last owner.
  const c10::Stream copies = stream_for(direction);
  const c10::Stream kernels = current_stream(copies.device());
  c10::Event launched(copies.device_type());
  launched.record(kernels);
  launched.block(copies);
  auto ended = std::make_shared<c10::Event>(copies.device_type());
  const c10::StreamGuard on_copies(copies);
  copy_bytes(direction, storage, host);
  ended->record(copies);
  return std::make_unique<Copy>(std::move(storage), kernels, std::move(ended));
}

void CopyEngine::join_directions() {
  c10::Event fetched(stores_.device_type());
  fetched.record(fetches_);
  fetched.block(stores_);
}

double CopyEngine::seconds_to_copy(Direction direction, const c10::Storage& storage, void* host) {
  const c10::Stream copies = stream_for(direction);
  current_stream(copies.device()).synchronize();
  const c10::StreamGuard on_copies(copies);
  const Stopwatch watch(copies.device());
  copy_bytes(direction, storage, host);
  return watch.seconds();
}

}  // namespace lowtide
