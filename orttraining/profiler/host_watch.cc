#include <c10/core/CPUAllocator.h>
#include <pthread.h>

#include <atomic>
#include <mutex>
#include <unordered_map>
#include <utility>
#include <vector>

#include "core/error.h"
#include "orttraining/profiler/memory_watch.h"

namespace lowtide {
namespace {

// Stands in front of the CPU allocator from the first watch on. While no watch is open it only
// forwards.
class WatchedAllocator final : public c10::Allocator {
 public:
  // Never destroyed: tensors may be freed after static destructors have run.
  static WatchedAllocator& instance() {
    static auto* const allocator = new WatchedAllocator(c10::GetCPUAllocator());
    return *allocator;
  }

  static bool is_installed() {
    return dynamic_cast<WatchedAllocator*>(c10::GetCPUAllocator()) != nullptr;
  }

  void add(const MemoryListener* listener) {
    const std::scoped_lock lock(mutex_);
    if (c10::GetCPUAllocator() == inner_) c10::SetCPUAllocator(this);
    if (c10::GetCPUAllocator() != this) {
      throw Error("Cannot measure CPU memory: another library has replaced PyTorch's allocator.");
    }
    listeners_.push_back(listener);
    watched_ = true;
  }

  void remove(const MemoryListener* listener) {
    const std::scoped_lock lock(mutex_);
    std::erase(listeners_, listener);
    watched_ = !listeners_.empty();
  }

  c10::DataPtr allocate(size_t size) override {
    c10::DataPtr block = inner_->allocate(size);
    if (!watched_ || !block || !block.compare_exchange_deleter(inner_deleter_, &release)) {
      return block;
    }
    const auto bytes = static_cast<Bytes>(size);
    const std::scoped_lock lock(mutex_);
    sizes_[block.get_context()] = bytes;
    notify({.rise = bytes, .net = bytes, .block = block.get_context()});
    return block;
  }

  void adopt(c10::DataPtr& block, Bytes bytes) {
    const std::scoped_lock lock(mutex_);
    if (watched_ && block.compare_exchange_deleter(inner_deleter_, &release)) {
      sizes_[block.get_context()] = bytes;
    }
  }

  c10::DeleterFnPtr raw_deleter() const override { return &release; }

  void copy_data(void* target, const void* source, size_t size) const override {
    inner_->copy_data(target, source, size);
  }

 private:
  explicit WatchedAllocator(c10::Allocator* inner)
      : inner_(inner), inner_deleter_(inner->raw_deleter()) {
    if (inner_deleter_ == nullptr) {
      throw Error("Cannot measure CPU memory: PyTorch's CPU allocator has no raw interface.");
    }
    // A data loader may fork while another thread holds the lock.
    const auto unlock = [] { instance().mutex_.unlock(); };
    pthread_atfork([] { instance().mutex_.lock(); }, unlock, unlock);
  }

  static void release(void* block) {
    WatchedAllocator& self = instance();
    {
      const std::scoped_lock lock(self.mutex_);
      if (const auto known = self.sizes_.extract(block)) {
        self.notify({.net = -known.mapped(), .block = block});
      }
    }
    self.inner_deleter_(block);
  }

  void notify(MemoryChange change) const {
    for (const MemoryListener* listener : listeners_) (*listener)(change);
  }

  c10::Allocator* const inner_;
  const c10::DeleterFnPtr inner_deleter_;
  std::atomic<bool> watched_ = false;
  std::mutex mutex_;
  std::vector<const MemoryListener*> listeners_;
  std::unordered_map<void*, Bytes> sizes_;
};

class HostWatch final : public MemoryWatch {
 public:
  explicit HostWatch(MemoryListener listener) : listener_(std::move(listener)) {
    WatchedAllocator::instance().add(&listener_);
  }
  ~HostWatch() override { WatchedAllocator::instance().remove(&listener_); }

 private:
  MemoryListener listener_;
};

}  // namespace

std::unique_ptr<MemoryWatch> watch_host(MemoryListener listener) {
  return std::make_unique<HostWatch>(std::move(listener));
}

void watch_older_host_block(c10::DataPtr& block, Bytes bytes) {
  if (WatchedAllocator::is_installed()) WatchedAllocator::instance().adopt(block, bytes);
}

}  // namespace lowtide
