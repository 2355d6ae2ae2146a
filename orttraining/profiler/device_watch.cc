#include <ATen/record_function.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <mutex>
#include <utility>
#include <vector>

#include "core/error.h"
#include "orttraining/profiler/memory_watch.h"
#include "orttraining/profiler/placeholders.h"

namespace lowtide {
namespace {

class DeviceWatch final : public MemoryWatch {
 public:
  DeviceWatch(c10::Device device, MemoryListener listener)
      : allocator_(c10::getDeviceAllocator(device.type())),
        devices_(c10::impl::getDeviceGuardImpl(device.type())),
        index_(device.index()),
        listener_(std::move(listener)) {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    last_ = read_counters();
    if (all.watches.empty()) all.callback = at::addGlobalCallback(around_every_operator());
    all.watches.push_back(this);
  }

  ~DeviceWatch() override {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    std::erase(all.watches, this);
    if (all.watches.empty()) at::removeCallback(all.callback);
  }

  void flush() override {
    const std::scoped_lock lock(registry().mutex);
    sample();
  }

 private:
  // The open watches. They are global because an operator callback is a plain function.
  struct Registry {
    std::mutex mutex;
    std::vector<DeviceWatch*> watches;
    at::CallbackHandle callback = 0;
  };

  // Never destroyed: a watch that Python still holds may outlive static destructors.
  static Registry& registry() {
    static auto* const all = new Registry;
    return *all;
  }

  static at::RecordFunctionCallback around_every_operator() {
    return at::RecordFunctionCallback(
        [](const at::RecordFunction&) -> std::unique_ptr<at::ObserverContext> {
          sample_all();
          return nullptr;
        },
        [](const at::RecordFunction&, at::ObserverContext*) { sample_all(); });
  }

  static void sample_all() {
    Registry& all = registry();
    const std::scoped_lock lock(all.mutex);
    for (DeviceWatch* watch : all.watches) watch->sample();
  }

  AllocatorCounters read_counters() const {
    // A script may still narrow CUDA_VISIBLE_DEVICES after the watch has begun.
    if (!allocator_->initialized() || index_ >= devices_->deviceCount()) return {};
    constexpr auto kAllPools = static_cast<size_t>(c10::CachingAllocator::StatType::AGGREGATE);
    const auto bytes = allocator_->getDeviceStats(index_).allocated_bytes[kAllPools];
    return {.current = bytes.current - profiler::Placeholder::bytes_now(index_),
            .peak = bytes.peak,
            .ever_allocated = bytes.allocated - profiler::Placeholder::bytes_ever(index_)};
  }

  void sample() {
    const AllocatorCounters now = read_counters();
    const MemoryChange change = change_between(std::exchange(last_, now), now);
    if (change != MemoryChange{}) listener_(change);
  }

  c10::DeviceAllocator* allocator_;
  const c10::impl::DeviceGuardImplInterface* devices_;
  c10::DeviceIndex index_;
  MemoryListener listener_;
  AllocatorCounters last_;
};

}  // namespace

std::unique_ptr<MemoryWatch> watch_device(c10::Device device, MemoryListener listener) {
  if (!device.has_index()) {
    throw Error(concat("Cannot measure the memory of '", device, "': it has no device index."));
  }
  return std::make_unique<DeviceWatch>(device, std::move(listener));
}

}  // namespace lowtide
