#include "orttraining/offload/transfers.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/profiler/tracer.h"

namespace lowtide {
namespace {

using Direction = CopyEngine::Direction;

// A tensor whose whole storage is on the host, so that its views, which backward makes anew, find
// each element where it was.
class HostTensor final : public torch::CustomClassHolder {
 public:
  HostTensor(const at::Tensor& tensor, std::shared_ptr<CopyEngine> engine,
             std::shared_ptr<void> data)
      : engine_(std::move(engine)),
        data_(std::move(data)),
        bytes_(static_cast<Bytes>(tensor.storage().nbytes())),
        options_(tensor.options()),
        offset_(tensor.storage_offset()),
        sizes_(tensor.sizes()),
        strides_(tensor.strides()),
        conj_(tensor.is_conj()),
        neg_(tensor.is_neg()) {}

  // The tensor has its values once the copy has been destroyed.
  [[nodiscard]] std::pair<at::Tensor, std::unique_ptr<CopyEngine::Copy>> fetch() const {
    const KernelScope scope;
    const c10::Storage storage = at::empty({bytes_}, options_.dtype(at::kByte)).storage();
    at::Tensor tensor = at::empty({0}, options_);
    tensor.set_(storage, offset_, sizes_, strides_);
    tensor._set_conj(conj_);
    tensor._set_neg(neg_);
    return {std::move(tensor), engine_->start(Direction::kFetch, storage, data_.get())};
  }

 private:
  std::shared_ptr<CopyEngine> engine_;
  std::shared_ptr<void> data_;
  Bytes bytes_;
  at::TensorOptions options_;
  std::int64_t offset_;
  at::DimVector sizes_, strides_;
  bool conj_, neg_;
};

}  // namespace

OffloadStores::OffloadStores(Offloader& offloader, const Executable& executable,
                             const Program& program, const Bindings& symbols)
    : offloader_(offloader),
      program_(program),
      device_(executable.planned),
      copies_(program.transfers.size()) {
  const Bindings sizes = complete_bindings(executable.graph, symbols);
  Bytes requested = 0;
  for (int t = 0; std::cmp_less(t, program.transfers.size()); ++t) {
    const SlotTransfer& transfer = program.transfers[t];
    const Value& value = executable.graph.values[program.slots[transfer.slot].value];
    const Bytes bytes = std::max<Bytes>(value.bytes.evaluate_integer(sizes), 0);
    requests_.push_back({transfer.store, transfer.fetch + 1, bytes});
    requested += bytes;
    stores_[transfer.store].push_back(t);
    releases_[transfer.release].push_back(t);
  }
  layout_ = plan_offsets(requests_, {.alignment = kHostAlignment});
  try {
    lane_ = offloader.lane(device_);
    block_ = lane_.blocks->borrow(layout_.bytes);
  } catch (const AllocationError& error) {
    offloader.give_up(error.what());
    throw;
  }
  offloader.count({.requested = requested, .allocated = block_.bytes});
}

void OffloadStores::before(int step, Frame& frame) {
  if (const auto due = stores_.find(step); due != stores_.end()) {
    for (const int transfer : due->second) store(transfer, frame);
  }
  if (const auto due = releases_.find(step); due != releases_.end()) {
    for (const int transfer : due->second) copies_[transfer].reset();
  }
}

void OffloadStores::store(int transfer, Frame& frame) {
  c10::IValue& held = frame.held(program_.transfers[transfer].slot);
  if (!held.isTensor() || !is_plain(held.toTensor(), device_)) return;
  const at::Tensor tensor = held.toTensor();
  const auto bytes = static_cast<Bytes>(tensor.storage().nbytes());
  std::shared_ptr<void> data(block_.data, block_.data.get() + layout_.offsets[transfer]);
  if (bytes > requests_[transfer].bytes) {
    // A size that depends on data has passed its guess, or a kernel has padded its result.
    try {
      BucketPool::Block passing = lane_.pool->allocate(bytes);
      offloader_.count({.requested = bytes, .allocated = passing.get_deleter().bytes});
      data = std::move(passing);
    } catch (const AllocationError& error) {
      offloader_.give_up(error.what());
      return;
    }
  }
  copies_[transfer] = lane_.engine->start(Direction::kStore, tensor.storage(), data.get());
  held = c10::IValue::make_capsule(
      c10::make_intrusive<HostTensor>(tensor, lane_.engine, std::move(data)));
  offloader_.count({.offloaded = bytes});
  profiler::tracing::note_transfer(tensor, profiler::decisions::kOffloaded);
}

OffloadFetches::OffloadFetches(const Program& program) {
  for (const SlotTransfer& transfer : program.transfers | std::views::reverse) {
    fetches_[transfer.fetch].push_back(transfer.slot);
  }
}

void OffloadFetches::before(int step, Frame& frame) {
  const auto due = fetches_.find(step);
  if (due == fetches_.end()) return;
  for (const SlotId slot : due->second) {
    // Else it stayed on the device, or this backward does not read it.
    if (!frame.held(slot).isCapsule()) continue;
    frame.fetch(slot, [&](const c10::IValue& away) {
      auto [tensor, copy] = dynamic_cast<const HostTensor&>(*away.toCapsule()).fetch();
      profiler::tracing::note_transfer(tensor, profiler::decisions::kFetched);
      copies_[slot] = std::move(copy);
      return std::move(tensor);
    });
  }
}

}  // namespace lowtide
