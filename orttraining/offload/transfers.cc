#include "orttraining/offload/transfers.h"

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <span>
#include <utility>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/offload/host_tensor.h"
#include "orttraining/profiler/tracer.h"

namespace lowtide {
namespace {

using Direction = CopyEngine::Direction;

std::span<const int> due_at(const std::unordered_map<int, std::vector<int>>& events, int step) {
  const auto found = events.find(step);
  return found == events.end() ? std::span<const int>() : found->second;
}

}  // namespace

bool is_streamed(const Graph& graph, std::size_t input, const c10::IValue& given) {
  return given.isTensor() && given.toTensor().is_cpu() &&
         graph.values[graph.inputs[input].value].device != "cpu";
}

Transfers::Transfers(std::shared_ptr<Offloader> offloader, const Executable& executable,
                     const Program& program, Frame& frame, std::shared_ptr<const HostBlock> block,
                     WeightChecksums checksums)
    : offloader_(std::move(offloader)),
      engine_(offloader_->engine(executable.planned)),
      executable_(executable),
      program_(program),
      frame_(frame),
      block_(std::move(block)),
      checksums_(std::move(checksums)) {
  for (int t = 0; std::cmp_less(t, program.transfers.size()); ++t) {
    stores_[program.transfers[t].store].push_back(t);
    releases_[program.transfers[t].release].push_back(t);
    fetches_[program.transfers[t].fetch].push_back(t);
  }
  for (auto& [step, due] : fetches_) {
    std::ranges::stable_sort(due, {}, [&](int t) { return program.transfers[t].needed; });
  }
  for (const auto& [step, release] : program.sends) sent_[release].push_back(step);
}

Transfers::~Transfers() {
  try {
    for (const auto* waits : {&read_, &written_}) {
      for (const auto& [key, ended] : *waits) ended->synchronize();
    }
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch): a failed device copies no more.
  }
}

bool Transfers::is_away(SlotId slot) {
  const c10::IValue& held = frame_.held(slot);
  if (program_.slots[slot].step == kNone) return is_streamed(executable_.graph, slot, held);
  return held.isCapsule() && dynamic_cast<const HostTensor*>(held.toCapsule().get()) != nullptr;
}

void Transfers::depart(int step) {
  for (const int t : due_at(stores_, step)) store(program_.transfers[t].slot);
  for (const int t : due_at(releases_, step)) leaving_.erase(program_.transfers[t].slot);
  for (const int gradient : due_at(sent_, step)) sending_.erase(gradient);
}

void Transfers::arrive(int step) {
  for (const int t : due_at(fetches_, step)) {
    const SlotTransfer& transfer = program_.transfers[t];
    // Else it stayed on the device, or this backward does not read it.
    if (is_away(transfer.slot)) fetch(transfer.slot, transfer.needed, t);
  }
}

void Transfers::await(int step) {
  for (const SlotId slot : program_.steps[step].reads) {
    if (is_away(slot)) fetch(slot, step, kNone);
    if (arriving_.erase(slot) > 0 && program_.slots[slot].step == kNone) {
      checksums_.add(slot, frame_.held(slot).toTensor());
    }
  }
}

void Transfers::store(SlotId slot) {
  c10::IValue& held = frame_.held(slot);
  if (!held.isTensor() || !is_plain(held.toTensor(), executable_.planned)) return;
  if (const auto home = homes_.find(slot); home != homes_.end()) {
    arriving_.erase(slot);
    held = home->second;
    return;
  }
  if (program_.slots[slot].step == kNone || !block_) return;
  const at::Tensor tensor = held.toTensor();
  const auto bytes = static_cast<Bytes>(tensor.storage().nbytes());
  std::shared_ptr<void> data = block_->place_for(slot, bytes);
  if (!data) return;
  leaving_[slot] = engine_->start(Direction::kStore, tensor.storage(), data.get());
  held = c10::IValue::make_capsule(c10::make_intrusive<HostTensor>(tensor, std::move(data)));
  offloader_->count({.offloaded = bytes});
  profiler::tracing::note_transfer(tensor, profiler::decisions::kOffloaded);
}

void Transfers::fetch(SlotId slot, int reader, int transfer) {
  leaving_.erase(slot);  // The kernels wait for its store, and the fetch waits for them.
  const c10::IValue& home = homes_[slot] = frame_.held(slot);
  const bool is_weight = home.isTensor();
  const auto source = is_weight
                          ? c10::make_intrusive<HostTensor>(home.toTensor(), executable_.planned)
                          : c10::static_intrusive_pointer_cast<HostTensor>(home.toCapsule());
  frame_.fetch(slot, reader, transfer, [&] {
    at::Tensor tensor = source->allocate();
    arriving_[slot] = engine_->start(Direction::kFetch, tensor.storage(), source->data());
    profiler::tracing::note_transfer(
        tensor, is_weight ? profiler::decisions::kStreamed : profiler::decisions::kFetched);
    return tensor;
  });
  if (!is_weight) return;
  read_[slot] = arriving_[slot]->ended();
  offloader_->count({.streamed = source->bytes()});
}

void Transfers::await_on_host(SlotId weight) {
  if (const auto read = read_.extract(weight)) read.mapped()->synchronize();
}

at::Tensor Transfers::send(int step, const at::Tensor& gradient) {
  const KernelScope scope;
  // Whatever else an opaque op has returned takes PyTorch's own copy, which waits.
  if (!is_plain(gradient, executable_.planned) || !gradient.is_non_overlapping_and_dense() ||
      gradient.is_conj() || gradient.is_neg() || gradient.storage().nbytes() != gradient.nbytes()) {
    return gradient.cpu();
  }
  at::Tensor twin = offloader_->host_twin(gradient);
  sending_[step] = engine_->start(Direction::kStore, gradient.storage(), twin.mutable_data_ptr());
  written_[step] = sending_[step]->ended();
  return twin;
}

int Transfers::horizon_of_send(int step) const {
  const auto own = std::ranges::lower_bound(program_.sends, step, {}, &GradientSend::step);
  const auto last = static_cast<int>(program_.steps.size()) - 1;
  if (own == program_.sends.end()) return step;
  const auto next = std::find_if(own, program_.sends.end(), [&](const GradientSend& send) {
    return send.step > own->release;
  });
  return std::min(next == program_.sends.end() ? last : next->step, last);
}

void Transfers::await_send(int step) {
  if (const auto written = written_.extract(step)) written.mapped()->synchronize();
  sending_.erase(step);
}

}  // namespace lowtide
