#include "orttraining/profiler/placeholders.h"

#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <limits>

namespace lowtide::profiler {
namespace {

struct PlaceholderTotals {
  std::atomic<Bytes> now, ever;
};

std::array<PlaceholderTotals, std::numeric_limits<c10::DeviceIndex>::max() + 1> totals_by_device;
thread_local bool changes_placeholder = false;

auto changing_placeholder() {
  changes_placeholder = true;
  return c10::make_scope_exit([] { changes_placeholder = false; });
}

}  // namespace

Placeholder::Placeholder(c10::Allocator& allocator, Bytes bytes) : bytes_(bytes) {
  const auto changing = changing_placeholder();
  block_ = allocator.allocate(bytes);
  PlaceholderTotals& totals = totals_by_device.at(block_.device().index());
  totals.now += bytes;
  totals.ever += bytes;
}

Placeholder::~Placeholder() {
  if (block_.get_context() == nullptr) return;
  const auto changing = changing_placeholder();
  totals_by_device[block_.device().index()].now -= bytes_;
  block_.clear();
}

bool Placeholder::is_changing() {
  return changes_placeholder;
}

Bytes Placeholder::bytes_now(c10::DeviceIndex device) {
  return totals_by_device.at(device).now;
}

Bytes Placeholder::bytes_ever(c10::DeviceIndex device) {
  return totals_by_device.at(device).ever;
}

}  // namespace lowtide::profiler
