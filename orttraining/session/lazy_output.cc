#include "orttraining/session/lazy_output.h"

#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <utility>

#include "orttraining/executor/autograd_glue.h"
#include "orttraining/executor/executable.h"
#include "orttraining/executor/exposure.h"
#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/kernels/chunked_kernel.h"
#include "orttraining/memory/lazy_clone.h"

namespace lowtide {
namespace {

// The rows, their gradient, and what a loss makes of each, which is float32 at least.
constexpr Bytes kCopiesWhenWhole = 4;

std::string complaint(const Graph& graph, ValueId source) {
  return concat(
      "this output was left out of the forward pass to keep the memory budget, and can no longer "
      "be computed: ",
      storage_name(graph, source),
      " has been modified by an inplace operation since. Read the output before that change, or "
      "make the change in the step of a torch.optim.Optimizer.");
}

}  // namespace

LazyOutput::LazyOutput(std::shared_ptr<const Executable> executable, const LazyOutputSpec& spec,
                       const std::vector<c10::IValue>& inputs,
                       const std::vector<at::Tensor>& outputs, Bindings symbols,
                       std::shared_ptr<std::atomic<bool>> built, std::vector<int> users,
                       Bytes spare)
    : executable_(std::move(executable)),
      values_(spec.values),
      pullback_(spec.pullback),
      symbols_(std::move(symbols)),
      built_(std::move(built)),
      users_(std::move(users)),
      placeholder_(outputs[spec.output]) {
  const Graph& graph = executable_->graph;
  for (const int port : spec.ports) ports_.push_back(outputs[port]);
  if (!ports_.empty()) anchor_ = make_anchor(spec.output, placeholder_, ports_);
  std::vector<ValueId> read = operands(graph.nodes[values_]);
  if (pullback_ != kNone) {
    const std::vector<ValueId> more = operands(graph.nodes[pullback_]);
    read.insert(read.end(), more.begin() + 1, more.end());
  }
  const KernelScope scope;
  for (const ValueId value : read) {
    if (std::ranges::count(sources_, value, &Source::value) > 0) continue;
    const auto input = std::ranges::find(graph.inputs, value, &Input::value) - graph.inputs.begin();
    const at::Tensor& tensor =
        graph.is_input(value) ? inputs[input].toTensor() : outputs[output_index(graph, value)];
    Source& source = sources_.emplace_back(Source{value, tensor.tensor_data()});
    if (!tensor.is_inference()) source.version = tensor._version();
    spare -= static_cast<Bytes>(tensor.nbytes());
  }

  fits_whole_ = spare >= kCopiesWhenWhole * placeholder_.numel() *
                             std::max<Bytes>(placeholder_.element_size(), sizeof(float));
  std::vector<at::Tensor> summed;
  std::vector<ValueId> values;
  for (Source& source : sources_) {
    if (fits_whole_) {
      source = {source.value, source.tensor.clone()};
    } else if (graph.is_input(graph.root(source.value))) {
      source.checksum = static_cast<int>(summed.size());
      summed.push_back(source.tensor);
      values.push_back(source.value);
    }
  }
  checksums_.emplace(std::move(summed), [executable = executable_, values](std::size_t i) {
    return complaint(executable->graph, values[i]);
  });
}

at::Tensor LazyOutput::watch(const at::Tensor& values) const {
  return watch_gradient(anchor_, values, users_);
}

const ChunkedKernel& LazyOutput::kernel(NodeId node) const {
  return dynamic_cast<const ChunkedKernel&>(*executable_->ops[node].kernel);
}

std::int64_t LazyOutput::chunk_rows() const {
  return kernel(values_).loop().chunk_rows;
}

bool LazyOutput::has_inner_gradient() const {
  return pullback_ != kNone && kernel(pullback_).loop().partial;
}

void LazyOutput::check() const {
  for (const Source& source : sources_) {
    const at::Tensor& tensor = source.tensor;
    const bool is_freed = tensor.numel() > 0 && tensor.storage().nbytes() == 0;
    if (source.changed || is_freed || (source.version && *source.version != tensor._version())) {
      throw Error(complaint(executable_->graph, source.value));
    }
  }
  // In backward the call compares the weights itself, before any of them gets its gradient.
  if (torch::autograd::get_current_graph_task_id() < 0) checksums_->verify();
}

void LazyOutput::protect_from(const std::vector<at::Tensor>& changing) {
  const KernelScope scope;
  for (Source& source : sources_) {
    const auto is_it = [&](const at::Tensor& other) {
      return other.has_storage() && other.is_alias_of(source.tensor);
    };
    if (source.checksum == kNone || std::ranges::none_of(changing, is_it)) continue;
    // An earlier change without a version still shows in the checksum of the copy.
    source.changed = source.version && *source.version != source.tensor._version();
    source.tensor = source.tensor.clone(source.tensor.is_non_overlapping_and_dense()
                                            ? at::MemoryFormat::Preserve
                                            : at::MemoryFormat::Contiguous);
    checksums_->replace(source.checksum, source.tensor);
    source.version.reset();
  }
}

void LazyOutput::share_weights() {
  const KernelScope scope;
  for (Source& source : sources_) {
    if (source.checksum == kNone) continue;
    const at::Tensor twin = lazy_copy(source.tensor);
    source.tensor = twin.defined() ? twin : copy_with_storage(source.tensor);
    checksums_->replace(source.checksum, source.tensor);
    source.version.reset();
  }
}

std::vector<at::Tensor> LazyOutput::tables(NodeId node) const {
  std::vector<c10::IValue> given;
  for (const ValueId value : operands(executable_->graph.nodes[node])) {
    const auto source = std::ranges::find(sources_, value, &Source::value);
    // A weight may be streamed.
    const c10::Device device(executable_->graph.values[value].device);
    given.emplace_back(source == sources_.end() ? placeholder_ : source->tensor.to(device));
  }
  return kernel(node).tables(given, symbols_);
}

at::Tensor LazyOutput::rows(const at::Tensor& index) const {
  const KernelScope scope;
  const std::int64_t count = index.numel();
  const at::Tensor rows =
      kernel(values_)
          .run_chunk(tables(values_), {.count = count, .index = index}, symbols_)[0]
          .toTensor();
  return rows.reshape({count, placeholder_.size(-1)}).tensor_data();
}

void LazyOutput::pull(const at::Tensor& index, const at::Tensor& gradient,
                      std::vector<at::Tensor>& totals) const {
  if (pullback_ == kNone) throw Error("this output has no gradient");
  const KernelScope scope;
  const ChunkedKernel& loop = kernel(pullback_);
  const ChunkedKernel::Rows rows{.count = index.numel(), .index = index, .may_repeat = true};
  loop.add(loop.run_chunk(tables(pullback_), rows, symbols_, gradient), rows, symbols_, totals);
}

}  // namespace lowtide
