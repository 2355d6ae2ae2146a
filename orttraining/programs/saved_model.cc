#include "orttraining/programs/saved_model.h"

#include <ATen/Context.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/GradMode.h>
#include <dlfcn.h>
#include <torch/csrc/autograd/autograd.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <utility>

#include "core/actions/assign.h"
#include "core/actions/chunk/chunk_node.h"
#include "core/ir/arithmetic.h"
#include "core/onnx/saved_graph.h"
#include "orttraining/executor/autograd_glue.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/programs/allowed_ops.h"
#include "orttraining/programs/safetensors.h"

namespace lowtide {
namespace {

constexpr Bytes kAnyHostBytes = Bytes{1} << 50;
constexpr Bytes kProbeBytes = Bytes{1} << 20;

c10::ScalarType scalar_type(const std::string& dtype) {
  const auto& known = c10::getStringToDtypeMap();
  if (!known.contains(dtype)) throw Error(concat("this PyTorch has no dtype ", dtype));
  return known.at(dtype);
}

std::span<char> bytes_of(const at::Tensor& tensor) {
  return {static_cast<char*>(tensor.data_ptr()), tensor.nbytes()};
}

// LibTorch's CUDA half is loaded only for a graph that needs it. That must come before the first
// question about CUDA, whose answer LibTorch keeps.
void check_devices(const Graph& graph) {
  std::set<std::string> names;
  for (const Value& value : graph.values) names.insert(value.device);
  names.erase("cpu");
  for (const std::string& name : names) {
    if (!name.starts_with("cuda:")) throw Error(concat("the device ", name, " is not supported"));
    if (dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_GLOBAL) == nullptr) {
      throw Error(
          concat("the graph runs on ", name, ", and this PyTorch has no CUDA: ", dlerror()));
    }
    if (c10::Device(name).index() >= at::detail::getCUDAHooks().deviceCount()) {
      throw Error(concat("the graph runs on ", name, ", which this machine does not have"));
    }
    at::globalContext().lazyInitDevice(c10::kCUDA);
  }
}

// The graph's views are valid only for the strides of capture.
at::Tensor laid_out(const std::string& name, at::Tensor tensor, const Value& value,
                    Bindings sizes) {
  if (tensor.scalar_type() != scalar_type(value.dtype) || !match_sizes(tensor, value, sizes)) {
    throw Error(concat(name, " is ", c10::getDtypeNames(tensor.scalar_type()).first, tensor.sizes(),
                       ", and the graph takes ", value.dtype,
                       c10::IntArrayRef(evaluate_sizes(value.shape, sizes))));
  }
  if (tensor.device() == c10::Device(value.device) && has_strides(tensor, value, sizes))
    return tensor;
  const at::DimVector shape(tensor.sizes());
  const at::DimVector strides = evaluate_sizes(value.strides, sizes);
  std::vector<std::int64_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::int64_t d) { return strides[d]; });
  std::int64_t span = 1;
  for (const std::int64_t d : order) {
    if (shape[d] < 2) continue;
    if (strides[d] == 0 && tensor.equal(tensor.narrow(d, 0, 1).expand_as(tensor))) {
      tensor = tensor.narrow(d, 0, 1);
    } else if (strides[d] >= span) {
      span = checked_add(span, checked_multiply(strides[d], shape[d] - 1));
    } else {
      throw Error(
          concat(name, " does not fit the strides of its capture, ", c10::IntArrayRef(strides)));
    }
  }
  return at::empty_strided(tensor.sizes(), strides, options_of(value)).copy_(tensor).expand(shape);
}

std::string output_name(int output) {
  return concat("output_", output);
}

}  // namespace

NamedTensors read_tensors(const std::filesystem::path& path) {
  NamedTensors tensors;
  const InputFile file(path);
  for (const StoredTensor& stored : read_safetensors_header(path)) {
    const at::Tensor tensor = at::empty(stored.shape, scalar_type(stored.dtype));
    file.read(stored.offset, bytes_of(tensor));
    tensors.emplace(stored.name, tensor);
  }
  return tensors;
}

void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors) {
  std::vector<StoredTensor> stored;
  for (const auto& [name, tensor] : tensors) {
    stored.push_back(
        {name, std::string(c10::getDtypeNames(tensor.scalar_type()).first), tensor.sizes().vec()});
  }
  at::Tensor on_host;
  write_safetensors(path, std::move(stored), [&](const StoredTensor& one) {
    on_host = tensors.at(one.name).detach().cpu().resolve_conj().resolve_neg().contiguous();
    return std::string_view(bytes_of(on_host).data(), on_host.nbytes());
  });
}

SavedModel::SavedModel(const std::filesystem::path& path, const ReplayOptions& options) {
  const SavedGraph saved = load_graph(path);
  names_ = onnx_input_names(saved.graph);
  restored_ = restore(saved.graph, saved.decisions, options);
  notices_ = restored_.notices;
  const Graph& graph = restored_.graph;
  check_ops_are_allowed(graph);
  check_devices(graph);
  // Records are what exact=True does without, so the kernels are those of the run that was saved.
  const bool exact =
      !options.records || std::ranges::all_of(saved.decisions.records, [](const Record& record) {
        return record.action == kAssignAction;
      });
  executable_ = std::make_shared<Executable>(graph, nullptr, nullptr, exact);
  // The file has decided how much host memory to use.
  offloader_ =
      std::make_shared<Offloader>(Offloader::Settings{kAnyHostBytes, [] { return kAnyHostBytes; }});
  std::vector<Transfer>& transfers = restored_.schedule.transfers;
  if (!transfers.empty() &&
      offloader_->link(device(), kProbeBytes, /*demanded=*/true).capacity == 0) {
    transfers.clear();
  }
  program_ = std::make_shared<Program>(lower(graph, restored_.schedule));
  sizes_ = restored_.sizes;
  for (const Weight& weight : saved.weights) {
    const Value& value = graph.values[graph.inputs[weight.input].value];
    const at::Tensor tensor = at::empty(weight.shape, scalar_type(value.dtype));
    read_weight(saved, weight, bytes_of(tensor));
    inputs_[names_[weight.input]] = laid_out(names_[weight.input], tensor, value, sizes_);
  }
}

Bindings SavedModel::sizes_of(const NamedTensors& tensors) const {
  const Graph& graph = restored_.graph;
  Bindings sizes;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const auto given = tensors.find(names_[i]);
    if (given == tensors.end()) continue;
    const at::Tensor& tensor = given->second;
    const Value& value = graph.values[graph.inputs[i].value];
    if (value.kind == ValueKind::kScalar) {
      sizes[value.name] = tensor.is_floating_point() ? Number(tensor.item().toDouble())
                                                     : Number(tensor.item().toLong());
    }
    for (std::size_t d = 0; d < std::min(value.shape.size(), tensor.sizes().size()); ++d) {
      if (const std::string* name = value.shape[d].as_symbol())
        sizes.try_emplace(*name, tensor.sizes()[d]);
    }
  }
  sizes.insert(restored_.sizes.begin(), restored_.sizes.end());
  return sizes;
}

void SavedModel::feed(const NamedTensors& tensors) {
  const Graph& graph = restored_.graph;
  NamedTensors unused = tensors;
  NamedTensors inputs = inputs_;
  for (const std::string& name : names_) {
    if (auto given = unused.extract(name)) inputs[name] = given.mapped().detach();
  }
  const Bindings sizes = sizes_of(inputs);
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const Value& value = graph.values[graph.inputs[i].value];
    if (value.kind != ValueKind::kTensor) continue;
    if (!inputs.contains(names_[i])) throw Error(concat("the input ", names_[i], " is missing"));
    at::Tensor& input = inputs.at(names_[i]);
    if (!input.requires_grad()) input = laid_out(names_[i], input, value, sizes);
  }
  for (const LazyOutputSpec& lazy : lazy_outputs(graph)) {
    if (!unused.contains(output_name(lazy.output) + ".grad")) continue;
    throw Error(concat("chunking has removed ", output_name(lazy.output),
                       ", so it takes a gradient only with the records off"));
  }
  std::map<int, at::Tensor> tangents;
  for (const Node& node : graph.nodes) {
    if (node.op == ops::kGradient) inputs.at(names_[index_argument(node)]).requires_grad_();
    if (node.op != ops::kTangent) continue;
    const int k = index_argument(node);
    if (auto given = unused.extract(output_name(k) + ".grad")) {
      tangents[k] = given.mapped().to(c10::Device(graph.values[graph.outputs[k].value].device));
    }
  }
  for (const auto& [name, tensor] : unused)
    notices_.push_back(concat("the graph has no input ", name));
  if (sizes != sizes_ && sizes_ == restored_.sizes) {
    notices_.emplace_back(
        "the sizes are not those of the export: the graph still takes the branches of its capture, "
        "and its schedule was planned for other sizes");
  }
  inputs_ = std::move(inputs);
  tangents_ = std::move(tangents);
  sizes_ = sizes;
  is_fed_ = true;
}

Usage SavedModel::usage() const {
  const Graph& graph = restored_.graph;
  Usage usage = default_usage(graph);
  for (int k = 0; std::cmp_less(k, graph.outputs.size()); ++k) {
    const bool is_loss = usage.seeded[k] && restored_.usage.seeded[k] &&
                         product(graph.values[graph.outputs[k].value].shape) == 1;
    usage.seeded[k] = tangents_.empty() ? is_loss : tangents_.contains(k);
    usage.held[k] = usage.seeded[k] || restored_.usage.held[k];
  }
  if (std::ranges::count(usage.seeded, true) > 0) return usage;
  throw Error("no output is a scalar loss. Give an output's gradient as the input output_0.grad.");
}

std::vector<c10::IValue> SavedModel::arguments() const {
  std::vector<c10::IValue> arguments;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const Value& value = restored_.graph.values[restored_.graph.inputs[i].value];
    if (value.kind == ValueKind::kScalar) {
      std::visit([&](auto number) { arguments.emplace_back(number); }, sizes_.at(value.name));
    } else {
      arguments.emplace_back(inputs_.at(names_[i]));
    }
  }
  return arguments;
}

NamedTensors SavedModel::step() {
  if (!is_fed_) feed({});
  const Usage used = usage();
  const Graph& graph = restored_.graph;
  const std::vector<c10::IValue> given = arguments();
  const c10::AutoGradMode with_history(true);
  auto call = std::make_unique<Call>(
      executable_, program_, given,
      CallState{.symbols = bind_inputs(graph, given), .offloader = offloader_});
  std::vector<at::Tensor> outputs = attach_to_autograd(std::move(call), given, {});

  NamedTensors held;
  std::vector<at::Tensor> roots;
  std::vector<at::Tensor> tangents;
  auto output = outputs.begin();
  for (int k = 0; std::cmp_less(k, graph.outputs.size()); ++k) {
    if (graph.outputs[k].updates != kNone) continue;
    if (used.held[k]) held[output_name(k)] = output->detach();
    if (used.seeded[k]) {
      roots.push_back(*output);
      tangents.push_back(tangents_.empty() ? at::Tensor() : tangents_.at(k));
    }
    ++output;
  }
  outputs.clear();
  torch::autograd::backward(roots, tangents);
  return held;
}

Bytes SavedModel::predicted_peak() const {
  return simulate(restored_.graph, *program_, sizes_, usage(), restored_.scratch).peak;
}

std::vector<at::Tensor> SavedModel::parameters() const {
  std::vector<at::Tensor> found;
  for (std::size_t i = 0; i < names_.size(); ++i) {
    const auto input = inputs_.find(names_[i]);
    if (restored_.graph.inputs[i].kind == InputKind::kParameter && input != inputs_.end()) {
      found.push_back(input->second);
    }
  }
  return found;
}

std::vector<std::string> SavedModel::take_notices() {
  std::ranges::move(offloader_->take_warnings(), std::back_inserter(notices_));
  for (std::string& reason : executable_->fallbacks()) {
    if (fallbacks_.insert(reason).second) notices_.push_back(std::move(reason));
  }
  return std::exchange(notices_, {});
}

c10::Device SavedModel::device() const {
  return executable_->planned;
}

}  // namespace lowtide
