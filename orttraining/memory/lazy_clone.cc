#include "orttraining/memory/lazy_clone.h"

#include <c10/core/impl/COW.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/ScopeExit.h>

#include "orttraining/executor/kernel_scope.h"

namespace lowtide {
namespace {

// PyTorch 2.16 asks the allocator about a CUDA block, and copies at once if the block is in a
// private pool or unknown. Only a CUDA graph's pool is written to behind a tensor's back, so this
// allocator passes every other block, those of the arena above all, off as an ordinary one.
template <typename Base>
class OrdinaryBlocks final : public Base {
 public:
  using Info = decltype(std::declval<Base>().allocation_stream_info(nullptr));

  OrdinaryBlocks(Base& inner, c10::Stream stream) : inner_(inner), stream_(stream) {}

  c10::DataPtr allocate(std::size_t bytes) override { return inner_.allocate(bytes); }
  void copy_data(void* to, const void* from, std::size_t bytes) const override {
    inner_.copy_data(to, from, bytes);
  }
  Info allocation_stream_info(const void* block) const override {
    Info info = inner_.allocation_stream_info(block);
    if (!info) info.emplace(stream_, 0, false);
    info->private_pool = info->private_pool && info->capture_id != 0;
    return info;
  }

 private:
  Base& inner_;
  c10::Stream stream_;
};

template <typename Base>
c10::Storage clone_from(Base* allocator, c10::StorageImpl& storage) {
  if constexpr (requires { allocator->allocation_stream_info(nullptr); }) {
    if (allocator != nullptr && storage.device().is_cuda()) {
      const c10::impl::VirtualGuardImpl devices(c10::kCUDA);
      OrdinaryBlocks<Base> ordinary(*allocator, devices.getStream(storage.device()));
      storage.set_allocator(&ordinary);
      const auto restore = c10::make_scope_exit([&] { storage.set_allocator(allocator); });
      const auto twin = c10::impl::cow::lazy_clone_storage(storage);
      if (twin) twin->set_allocator(allocator);
      return twin;
    }
  }
  return c10::impl::cow::lazy_clone_storage(storage);
}

}  // namespace

c10::Storage lazy_clone(const c10::Storage& storage) {
  return clone_from(storage.allocator(), *storage.unsafeGetStorageImpl());
}

at::Tensor lazy_copy(const at::Tensor& tensor) {
  const KernelScope scope;
  // PyTorch fixes the size of a storage that it has handed to NumPy, which writes unseen.
  const c10::Storage twin =
      tensor.storage().resizable() ? lazy_clone(tensor.storage()) : c10::Storage();
  if (!twin) return {};
  at::Tensor copy = tensor.variable_data();
  copy.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
  copy.unsafeGetTensorImpl()->set_storage_keep_dtype(twin);
  return copy;
}

}  // namespace lowtide
