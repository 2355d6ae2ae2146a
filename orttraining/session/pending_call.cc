#include "orttraining/session/pending_call.h"

#include <algorithm>
#include <utility>

#include "core/ops/op_traits.h"
#include "orttraining/executor/call.h"
#include "orttraining/executor/exposure.h"
#include "orttraining/executor/kernel_scope.h"
#include "orttraining/offload/transfers.h"

namespace lowtide {

std::optional<KeptInputs> KeptInputs::of(const Graph& graph,
                                         const std::vector<c10::IValue>& inputs) {
  // A PythonOp could read Python state that has changed by then.
  const auto runs_once = [](const Node& node) {
    return node.phase == Phase::kForward &&
           (node.op == ops::kPython || is_collective(node.op) || is_discrete_choice(node.op) ||
            (node.effect && !node.op.starts_with("aten.")));
  };
  if (std::ranges::any_of(graph.nodes, runs_once)) return {};
  const KernelScope scope;
  std::vector<c10::IValue> values = inputs;
  std::vector<at::Tensor> watched;
  std::vector<std::string> names;
  Versions versions;
  for (int i = 0; std::cmp_less(i, inputs.size()); ++i) {
    if (!inputs[i].isTensor()) continue;
    const at::Tensor tensor = inputs[i].toTensor().tensor_data();
    const bool is_small = std::cmp_less_equal(tensor.nbytes(), kSnapshotLimit);
    if (is_small && graph.inputs[i].kind == InputKind::kBuffer) {
      values[i] = tensor.clone();
    } else if (std::ranges::count(graph.outputs, i, &Output::updates) > 0) {
      return {};
    } else if (is_streamed(graph, i, inputs[i])) {
      values[i] = tensor;
      if (!tensor.is_inference()) versions.emplace_back(i, tensor._version());
    } else {
      values[i] = watched.emplace_back(tensor);
      names.push_back(storage_name(graph, graph.inputs[i].value));
    }
  }
  return KeptInputs(
      std::move(values), std::move(versions), Checksums(std::move(watched), [names](std::size_t i) {
        return concat(
            "one of the variables needed for gradient computation has been modified by an "
            "inplace operation: ",
            names[i], ", which recomputation reads. Change it after backward, or change a clone.");
      }));
}

bool KeptInputs::have_changed() const {
  try {
    verify();
  } catch (const Error&) {
    return true;
  }
  return false;
}

void KeptInputs::verify() const {
  checksums_.verify();
  for (const auto& [input, version] : versions_) {
    if (values_[input].toTensor()._version() == version) continue;
    throw Error(
        "one of the variables needed for gradient computation has been modified by an "
        "inplace operation: a streamed weight, which recomputation reads");
  }
}

std::vector<c10::IValue> KeptInputs::take() {
  verify();
  return std::move(values_);
}

PendingCall::PendingCall(OpenCalls& all, const std::shared_ptr<Call>& call, OpenCalls::Call entry,
                         std::optional<KeptInputs> inputs, Bytes output_bytes)
    : all_(all), eviction_(std::make_shared<Eviction>()) {
  eviction_->call = call;
  eviction_->inputs = std::move(inputs);
  if (eviction_->inputs) {
    entry.evict = [eviction = eviction_, output_bytes, held = entry.held] {
      const std::shared_ptr<Call> evicted = eviction->call.lock();
      if (!evicted || !eviction->inputs || eviction->inputs->have_changed()) return held;
      std::optional<AllocationMeter>& meter = eviction->meter;
      const MemoryReading before = meter ? meter->read() : MemoryReading();
      evicted->suspend();
      eviction->peak_before = before.peak;
      eviction->freed = meter ? before.net - meter->take().net : 0;
      return std::min(2 * output_bytes, held);  // Their gradients may come before its turn.
    };
  }
  entry_ = all_.open(std::move(entry));
}

void PendingCall::close_unserved() {
  all_.close(entry_);
  eviction_->meter.reset();
}

void PendingCall::close(const std::function<std::shared_ptr<const Program>()>& lean) {
  const bool was_last = all_.close(entry_);
  if (eviction_->meter && was_last) {
    const MemoryReading reading = eviction_->meter->read();
    caller_ = {.peak = std::max(eviction_->peak_before, reading.peak + eviction_->freed),
               .left = reading.net + eviction_->freed};
  }
  eviction_->meter.reset();
  const std::shared_ptr<Call> call = eviction_->call.lock();
  if (call && call->is_suspended() && eviction_->inputs) {
    std::vector<c10::IValue> inputs = eviction_->inputs->take();
    call->replace_program(lean());
    call->resume(std::move(inputs), /*needs_outputs=*/false);
  }
  eviction_->inputs.reset();
}

}  // namespace lowtide
