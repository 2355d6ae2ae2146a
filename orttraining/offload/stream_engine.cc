#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <utility>

#include "orttraining/kernel_scope.h"
#include "orttraining/offload/copy_engine.h"

namespace lowtide {
namespace {

// Launching and awaiting a smaller copy takes about as long as the copy.
constexpr Bytes kLeastBytes = Bytes{1} << 20;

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

// The caching allocator reuses a freed block for later work on the stream that allocated it. That
// stream waits here before the block is freed, so the block needs no record_stream(), which would
// put off its reuse for a time that no plan can know.
class StreamCopy final : public CopyEngine::Copy {
 public:
  StreamCopy(c10::Storage storage, c10::Stream kernels, c10::Event ended)
      : storage_(std::move(storage)), kernels_(kernels), ended_(std::move(ended)) {}

  ~StreamCopy() override {
    unless_device_is_lost([&] {
      ended_.block(kernels_);
      if (const c10::Stream now = current_stream(kernels_.device()); now != kernels_) {
        ended_.block(now);
      }
    });
  }

 private:
  c10::Storage storage_;
  c10::Stream kernels_;
  c10::Event ended_;
};

// Stores run in forward and fetches in backward, so one stream serves both, and keeps them in
// order.
class StreamEngine final : public CopyEngine {
 public:
  explicit StreamEngine(c10::Device device)
      : copies_(c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device)) {}

  void* allocate(Bytes bytes) override {
    if (!copies_.device().is_cuda() || driver_.allocate == nullptr || driver_.release == nullptr) {
      throw AllocationError("pinning needs NVIDIA's driver");
    }
    const c10::StreamGuard on_device(copies_);
    synchronize();  // Any call of the CUDA runtime gives this thread its context.
    void* data = nullptr;
    if (const int status = driver_.allocate(&data, bytes, Driver::kPortable); status != 0) {
      throw AllocationError(concat("pinning ", bytes, " bytes failed with CUDA error ", status));
    }
    return data;
  }

  void release(void* data) noexcept override {
    unless_device_is_lost([&] {
      const c10::StreamGuard on_device(copies_);
      synchronize();
      driver_.release(data);
    });
  }

  std::unique_ptr<Copy> start(Direction direction, c10::Storage storage, void* host) override {
    const KernelScope scope;
    const c10::Device device = copies_.device();
    const at::Tensor near =
        at::empty({0}, at::TensorOptions(device).dtype(at::kByte)).set_(storage);
    const at::Tensor far = at::from_blob(host, near.sizes(), at::kByte);

    // A store must see the kernels' results. A fetch must not overwrite a block that earlier
    // kernels are still using under its last owner.
    const c10::Stream kernels = current_stream(device);
    c10::Event launched(device.type());
    launched.record(kernels);
    launched.block(copies_);
    c10::Event ended(device.type());
    {
      const c10::StreamGuard on_copies(copies_);
      const bool stores = direction == Direction::kStore;
      (stores ? far : near).copy_(stores ? near : far, /*non_blocking=*/true);
      ended.record(copies_);
    }
    return std::make_unique<StreamCopy>(std::move(storage), kernels, std::move(ended));
  }

  void synchronize() override { copies_.synchronize(); }
  [[nodiscard]] Bytes least_bytes() const override { return kLeastBytes; }

 private:
  c10::Stream copies_;
  Driver driver_;
};

}  // namespace

std::shared_ptr<CopyEngine> make_stream_engine(c10::Device device) {
  return std::make_shared<StreamEngine>(device);
}

}  // namespace lowtide
