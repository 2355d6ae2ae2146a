#include "orttraining/executor/exposure.h"

#include <c10/core/GradMode.h>

#include <algorithm>
#include <utility>

#include "orttraining/executor/tensors.h"
#include "orttraining/memory/lazy_clone.h"

namespace lowtide {
namespace {

constexpr std::string_view kModified =
    "one of the variables needed for gradient computation has been modified by an inplace "
    "operation: ";

}  // namespace

std::string storage_name(const Graph& graph, ValueId value) {
  const Value& root = graph.values[graph.root(value)];
  const auto input = std::ranges::find(graph.inputs, graph.root(value), &Input::value);
  if (input == graph.inputs.end()) return "the output of " + graph.describe(root.producer);
  return input->label.empty() ? "%" + root.name : input->label;
}

std::string changed_since_forward(const Graph& graph, ValueId value) {
  return concat(kModified, storage_name(graph, value),
                " has changed since the forward pass, and the step needs its old values. "
                "Change it after backward, or change a clone.");
}

Bytes copied_output_bytes(const Graph& graph, const Program& program, const Bindings& symbols) {
  Bytes bytes = 0;
  for (const auto& exposed : program.exposed) {
    const ValueId id = program.slots[exposed.slot].value;
    if (exposed.saved_by_eager || graph.is_input(id)) continue;
    bytes += graph.values[id].bytes.evaluate_integer(symbols);
  }
  return bytes;
}

Exposure::Exposure(const std::shared_ptr<const Executable>& executable, const Program& program,
                   const Bindings& symbols, const std::vector<at::Tensor>& read_ahead,
                   bool may_copy_lazily, Stash& stash, std::vector<at::Tensor>& outputs)
    : graph_(executable->graph) {
  const c10::AutoGradMode no_grad(false);
  std::vector<at::Tensor> summed = read_ahead;
  std::vector<Watch> about;  // Each of those. It has a counter if a counted change is harmless.
  about.reserve(program.read_ahead.size());
  for (const SlotId slot : program.read_ahead)
    about.push_back({.value = program.slots[slot].value});

  for (const auto& [slot, saved_by_eager, copied_if_small, feeds_recomputation] : program.exposed) {
    c10::IValue& stashed = stash.at(slot);
    const at::Tensor tensor = stashed.toTensor();
    const ValueId id = program.slots[slot].value;
    const Value& value = graph_.values[id];
    const bool is_copied =
        copied_if_small && value.bytes.evaluate_integer(symbols) <= kSnapshotLimit;
    if (is_copied) {
      stashed = tensor.storage().nbytes() <= kSnapshotLimit
                    ? copy_with_storage(tensor)
                    : copy_with_strides(tensor, value, symbols);
    }
    if (tensor.is_inference() || (is_copied && !saved_by_eager)) continue;
    if (!saved_by_eager && !graph_.is_input(id)) {
      if (!may_copy_lazily) stashed = copy_with_storage(tensor);
      if (!may_copy_lazily || copy_on_write(slot, tensor, outputs)) continue;
    }
    const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
    const Watch watch{counter, counter.current_version(), id, saved_by_eager};
    if (!is_copied) watches_.emplace(slot, watch);
    if (is_copied && !feeds_recomputation) buffers_.emplace(slot, std::pair(tensor, watch));
    // WeightChecksums looks after a weight that is streamed.
    if (feeds_recomputation && tensor.is_cpu() == (value.device == "cpu")) {
      summed.push_back(tensor);
      about.push_back(is_copied ? watch : Watch{.value = id});
    }
  }
  if (summed.empty()) return;
  checksums_.emplace(std::move(summed), [executable, about = std::move(about)](std::size_t i) {
    if (about[i].counter.enabled() && about[i].has_changed()) return std::string();
    std::string message = changed_since_forward(executable->graph, about[i].value);
    // At the end of a backward pass, nothing else would give the error its class in the host.
    if (executable->host) executable->host->raise(Error(message));
    return message;
  });
}

bool Exposure::copy_on_write(SlotId slot, const at::Tensor& stashed,
                             std::vector<at::Tensor>& outputs) {
  const c10::Storage twin = lazy_clone(stashed.storage());
  if (!twin) return false;
  const c10::VariableVersion counter(0);
  for (const at::Tensor& output : outputs) {
    if (!output.is_alias_of(stashed)) continue;
    output.unsafeGetTensorImpl()->set_allow_tensor_metadata_change(true);
    output.unsafeGetTensorImpl()->set_storage_keep_dtype(twin);
    output.unsafeGetTensorImpl()->set_version_counter(counter);
  }
  twins_.emplace(slot, twin.getWeakStorageImpl());
  return true;
}

void Exposure::check_version(SlotId storage) const {
  const auto found = watches_.find(storage);
  if (found == watches_.end() || !found->second.has_changed()) return;
  const Watch& watch = found->second;
  throw Error(concat(
      kModified, storage_name(graph_, watch.value), " is at version ",
      watch.counter.current_version(), "; expected version ", watch.version, " instead.",
      watch.saved_by_eager ? ""
                           : " Recomputation reads it: change it after backward, or a clone."));
}

void Exposure::check_contents(bool may_wait) const {
  if (checksums_) may_wait ? checksums_->verify() : checksums_->verify_without_waiting();
}

c10::IValue Exposure::current(SlotId slot, const c10::IValue& stashed) const {
  const auto found = buffers_.find(slot);
  return found == buffers_.end() || found->second.second.has_changed() ? stashed
                                                                       : found->second.first;
}

std::vector<c10::Storage> Exposure::shared(const Stash& stash) const {
  std::vector<c10::Storage> storages;
  for (const auto& [slot, twin] : twins_) {
    const auto found = stash.find(slot);
    if (found == stash.end() || twin.expired()) continue;
    storages.push_back(found->second.toTensor().storage());
  }
  return storages;
}

void Exposure::release() {
  checksums_.reset();
  buffers_.clear();
}

}  // namespace lowtide
