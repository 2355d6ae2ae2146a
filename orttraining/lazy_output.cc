#include "orttraining/lazy_output.h"

#include <ATen/ops/cat.h>

#include <algorithm>
#include <utility>

#include "orttraining/executable.h"
#include "orttraining/kernel_scope.h"
#include "orttraining/kernels/chunked_kernel.h"

namespace lowtide {
namespace {

// A prime, so that moving rows or columns moves words to other lanes.
constexpr std::int64_t kLanes = 127;
constexpr std::int64_t kWord = 8;

// Every bit counts: the words are summed lane by lane, and what is left at the ends is kept.
at::Tensor checksum_of(const at::Tensor& tensor) {
  const at::Tensor dense = tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous();
  const at::Tensor bytes = dense.as_strided({dense.numel()}, {1}).view(at::kByte);
  const std::int64_t begin =
      std::min((kWord - (bytes.storage_offset() % kWord)) % kWord, bytes.numel());
  const std::int64_t length = (bytes.numel() - begin) / (kLanes * kWord) * (kLanes * kWord);
  if (length == 0) return bytes.clone();
  const at::Tensor lanes = bytes.narrow(0, begin, length).view(at::kLong).view({-1, kLanes}).sum(0);
  return at::cat(
      {bytes.narrow(0, 0, begin), lanes.view(at::kByte), bytes.slice(0, begin + length)});
}

// The copy has the same checksum, since its words begin at the same bytes.
at::Tensor copy_keeping_alignment(const at::Tensor& tensor) {
  if (!tensor.is_non_overlapping_and_dense()) return tensor.contiguous();
  const std::int64_t offset = tensor.storage_offset() % kWord;
  return tensor.new_empty({offset + tensor.numel()})
      .as_strided(tensor.sizes(), tensor.strides(), offset)
      .copy_(tensor);
}

std::string name_of(const Graph& graph, ValueId value) {
  const auto input = std::ranges::find(graph.inputs, graph.root(value), &Input::value);
  if (input != graph.inputs.end() && !input->label.empty()) return input->label;
  return input != graph.inputs.end()
             ? "an input"
             : "the result of " + graph.describe(graph.values[graph.root(value)].producer);
}

}  // namespace

LazyOutput::LazyOutput(std::shared_ptr<const Executable> executable, const LazyOutputSpec& spec,
                       const std::vector<c10::IValue>& inputs,
                       const std::vector<at::Tensor>& outputs, Bindings symbols,
                       std::shared_ptr<std::atomic<bool>> built)
    : executable_(std::move(executable)),
      values_(spec.values),
      pullback_(spec.pullback),
      symbols_(std::move(symbols)),
      built_(std::move(built)),
      placeholder_(outputs[spec.output]) {
  const Graph& graph = executable_->graph;
  for (const int port : spec.ports) ports_.push_back(outputs[port]);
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
    if (graph.is_input(graph.root(value))) source.checksum = checksum_of(source.tensor);
  }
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
  const KernelScope scope;
  for (const Source& source : sources_) {
    const at::Tensor& tensor = source.tensor;
    const bool is_freed = tensor.numel() > 0 && tensor.storage().nbytes() == 0;
    if (!source.changed && !is_freed && (!source.version || *source.version == tensor._version()) &&
        (!source.checksum.defined() || checksum_of(tensor).equal(source.checksum))) {
      continue;
    }
    throw Error(concat(
        "this output was left out of the forward pass to keep the memory budget, and can no longer "
        "be computed: ",
        name_of(executable_->graph, source.value),
        " has been modified by an inplace operation since. Read the output before that change, or "
        "make the change in the step of a torch.optim.Optimizer."));
  }
}

void LazyOutput::protect_from(const std::vector<at::Tensor>& changing) {
  const KernelScope scope;
  for (Source& source : sources_) {
    const auto is_it = [&](const at::Tensor& other) {
      return other.has_storage() && other.is_alias_of(source.tensor);
    };
    if (!source.checksum.defined() || std::ranges::none_of(changing, is_it)) continue;
    // An earlier change without a version still shows in the checksum of the copy.
    source.changed = source.version && *source.version != source.tensor._version();
    source.tensor = copy_keeping_alignment(source.tensor);
    source.version.reset();
  }
}

std::vector<at::Tensor> LazyOutput::tables(NodeId node) const {
  std::vector<c10::IValue> given;
  for (const ValueId value : operands(executable_->graph.nodes[node])) {
    const auto source = std::ranges::find(sources_, value, &Source::value);
    given.emplace_back(source == sources_.end() ? placeholder_ : source->tensor);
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
