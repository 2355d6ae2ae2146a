#include "orttraining/cuda_graphs/recording.h"

#include <ATen/MemoryOverlap.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/allclose.h>
#include <ATen/ops/empty_strided.h>

#include <algorithm>
#include <map>
#include <optional>
#include <utility>

#include "core/error.h"
#include "orttraining/executor/frame.h"
#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"

namespace lowtide {
namespace {

// Makes many copies with one launch per dtype.
class Copies {
 public:
  void add(const at::Tensor& target, const at::Tensor& source) {
    auto& [targets, sources] = by_dtype_[target.scalar_type()];
    targets.push_back(target);
    sources.push_back(source);
  }
  void run() const {
    for (const auto& [dtype, lists] : by_dtype_) {
      const auto& [targets, sources] = lists;
      if (dtype != at::kUInt64) {
        at::_foreach_copy_(targets, sources);
        continue;
      }
      // Flash attention's random state has this type, which CUDA's joint copy lacks.
      for (std::size_t i = 0; i < targets.size(); ++i) targets[i].copy_(sources[i]);
    }
  }

 private:
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_dtype_;
};

at::Tensor empty_twin(const at::Tensor& tensor) {
  if (at::has_internal_overlap(tensor) == at::MemOverlap::Yes || tensor.is_conj() ||
      tensor.is_neg()) {
    throw Error("an expanded or conjugated tensor would have to be copied");
  }
  return at::empty_strided(tensor.sizes(), tensor.strides(), tensor.options());
}

// The gradient of a sum arrives expanded, and its buffer gets the strides that the graph declares.
at::Tensor buffer_for(const Recording::Source& source, std::size_t index, const at::Tensor& input) {
  const Slot& slot = source.program.slots[source.stretch.inputs[index]];
  if (!slot.gradient || at::has_internal_overlap(input) != at::MemOverlap::Yes) {
    return empty_twin(input);
  }
  return empty_twin(
      copy_with_strides(input, source.executable.graph.values[slot.value], source.symbols));
}

std::vector<at::Tensor> run_steps(const Recording::Source& source,
                                  const std::vector<at::Tensor>& inputs) {
  const auto& [executable, program, symbols, stretch] = source;
  CallState state{.symbols = symbols};
  Frame frame(executable, program, state);
  for (const int s : stretch.steps) {
    for (const SlotId slot : program.steps[s].reads) frame.expect_read(slot);
  }
  for (const Stretch::Output& output : stretch.outputs) frame.expect_read(output.slot);
  for (std::size_t i = 0; i < inputs.size(); ++i) frame.receive(stretch.inputs[i], inputs[i]);
  for (const int s : stretch.steps) frame.run(program.steps[s]);
  std::vector<at::Tensor> outputs;
  for (const Stretch::Output& output : stretch.outputs) {
    const c10::IValue value = frame.read(output.slot);
    outputs.push_back(value.isTensor() ? value.toTensor() : at::Tensor());
  }
  return outputs;
}

// Integers are left out, since kernels return some that they never write.
bool agree(const at::Tensor& expected, const at::Tensor& actual) {
  return !expected.defined() || !expected.is_floating_point() ||
         at::allclose(actual, expected, 1e-2, 1e-3, /*equal_nan=*/true);
}

}  // namespace

Recording::Recording(GraphDevice& device, const Source& source, std::span<const at::Tensor> inputs,
                     const std::vector<bool>& stays, const Recording* earlier) {
  const KernelScope scope;
  std::vector<at::Tensor> placed;  // Holding them keeps the kernels from writing over them.
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor& input = inputs[i];
    Input& known = inputs_.emplace_back();
    if (input.defined()) {
      known = {true, input.const_data_ptr(), at::DimVector(input.sizes()),
               at::DimVector(input.strides()),
               stays[i] ? at::Tensor() : buffer_for(source, i, input)};
    }
    if (known.buffer.defined()) bytes_ += static_cast<Bytes>(known.buffer.storage().nbytes());
    placed.push_back(known.buffer.defined() ? known.buffer : input);
  }
  fill_buffers(inputs);

  const RandomState before(source.executable.devices);
  const RandomReplay untouched(before);
  std::optional<std::vector<at::Tensor>> expected;
  const auto work = [&] { (expected ? outputs_ : expected.emplace()) = run_steps(source, placed); };
  graph_ = device.record(source.executable.planned.str(), work,
                         earlier == nullptr ? nullptr : earlier->graph_.get());
  bytes_ += graph_->bytes();
  for (std::size_t k = 0; k < outputs_.size(); ++k) {
    const auto is_alias = [&](const at::Tensor& other) {
      return &other != &outputs_[k] && other.defined() && other.is_alias_of(outputs_[k]);
    };
    const bool is_shared = outputs_[k].defined() && (std::ranges::any_of(placed, is_alias) ||
                                                     std::ranges::any_of(outputs_, is_alias));
    escapes_.push_back(outputs_[k].defined() && (source.stretch.outputs[k].escapes || is_shared));
    if (escapes_[k]) bytes_ += static_cast<Bytes>(empty_twin(outputs_[k]).storage().nbytes());
  }

  // Backward kernels may add in any order, so only forward results can be compared.
  if (std::cmp_greater_equal(source.stretch.first, source.program.backward_begin)) return;
  before.restore();
  graph_->replay();
  if (!std::ranges::equal(*expected, outputs_, agree)) {
    throw Error("a replay gave other results than the kernels themselves");
  }
}

bool Recording::accepts(std::size_t index, const at::Tensor& input) const {
  const Input& known = inputs_[index];
  if (!input.defined() || !known.present) return input.defined() == known.present;
  return input.sizes().equals(known.sizes) && input.strides().equals(known.strides) &&
         (known.buffer.defined() || input.const_data_ptr() == known.address);
}

bool Recording::is_in_use() const {
  for (std::size_t k = 0; k < outputs_.size(); ++k) {
    if (outputs_[k].defined() && !escapes_[k] && outputs_[k].storage().use_count() > 1) return true;
  }
  return false;
}

bool Recording::gave(const at::Tensor& tensor) const {
  return std::ranges::any_of(outputs_, [&](const at::Tensor& output) {
    return output.defined() && output.is_alias_of(tensor);
  });
}

void Recording::fill_buffers(std::span<const at::Tensor> inputs) {
  Copies copies;
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (inputs_[i].buffer.defined()) copies.add(inputs_[i].buffer, inputs[i]);
  }
  copies.run();
}

std::vector<at::Tensor> Recording::replay(std::span<const at::Tensor> inputs) {
  const KernelScope scope;
  // Whatever may run out of memory comes before the generator moves on.
  std::vector<at::Tensor> results;
  Copies copies;
  for (std::size_t k = 0; k < outputs_.size(); ++k) {
    const at::Tensor& output = outputs_[k];
    results.push_back(escapes_[k]        ? empty_twin(output)
                      : output.defined() ? output.tensor_data()
                                         : at::Tensor());
    if (escapes_[k]) copies.add(results[k], output);
  }
  fill_buffers(inputs);
  graph_->replay();
  copies.run();
  return results;
}

}  // namespace lowtide
