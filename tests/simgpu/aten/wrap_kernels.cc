// Loading this library wraps every CUDA kernel of ATen. The real one still runs on the host, so its
// checks, layouts, allocations and use of the generator are PyTorch's own. Its launches are
// dropped, and one launch that computes the same values takes their place.
#include <ATen/cuda/CUDAGeneratorImpl.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <cmath>
#include <set>

#include "tests/simgpu/aten/evaluate.h"
#include "tests/simgpu/aten/timing.h"
#include "tests/simgpu/device/memory.h"
#include "tests/simgpu/device/stream.h"

namespace simgpu {
namespace {

// A dry run still computes small tensors, and masks and labels of any usual size.
bool is_too_large_for_dry_run(const at::Tensor& tensor) {
  return tensor.numel() > (tensor.is_floating_point() ? 1 << 16 : 1 << 25);
}

void launch(Work work) {
  cudaStream_t stream = c10::cuda::getCurrentCUDAStream();
  const auto lock = lock_device();
  Stream::of(stream).launch(std::move(work));
}

void follow_allocator() {
  using c10::CachingDeviceAllocator::TraceEntry;
  static std::once_flag once;
  std::call_once(once, [] {
    if (c10::cuda::CUDACachingAllocator::name() != "native") return;
    c10::cuda::CUDACachingAllocator::attachAllocatorTraceTracker([](const TraceEntry& entry) {
      const auto lock = lock_device();
      if (entry.action_ == TraceEntry::ALLOC) note_block(entry.addr_, entry.size_);
      if (entry.action_ == TraceEntry::FREE_COMPLETED) note_block(entry.addr_, 0);
    });
  });
}

// Within a CUDA graph, the seed and offset are read from the device when the graph is replayed.
std::function<PhiloxState()> position_of_generator(const c10::OperatorHandle& op,
                                                   const OpCall& call) {
  if (!op.hasTag(at::Tag::nondeterministic_seeded)) return [] { return PhiloxState(); };
  at::Generator generator = call["generator"].isGenerator()
                                ? call["generator"].toGenerator()
                                : at::cuda::detail::getDefaultCUDAGenerator(0);
  const std::scoped_lock lock(generator.mutex());
  return [state = generator.get<at::CUDAGeneratorImpl>()->philox_cuda_state(0)] {
    if (!state.captured_) {
      return PhiloxState{static_cast<std::int64_t>(state.seed_.val),
                         static_cast<std::int64_t>(state.offset_.val)};
    }
    return PhiloxState{*state.seed_.ptr,
                       *state.offset_.ptr + static_cast<std::int64_t>(state.offset_intragraph_)};
  };
}

// Stale indices or flags could be out of range, or keep a loop going.
std::function<void()> clearing_of_indices(const OpCall& call) {
  OpCall indices;
  for (const at::Tensor& tensor : tensors_in(call.outputs)) {
    if (!tensor.is_floating_point() && !is_too_large_for_dry_run(tensor)) {
      indices.outputs.emplace_back(tensor);
    }
  }
  if (indices.outputs.empty()) return {};
  return [launched = as_launched(std::move(indices))] {
    const Unobserved unobserved;
    for (const at::Tensor& tensor : tensors_in(launched.outputs)) tensor.zero_();
  };
}

// For an op whose results' sizes depend on data, so that the real kernel could not allocate them.
Values uploaded(const Values& results, const OpCall& call) {
  const Unobserved unobserved;
  const at::ScalarType input_type = tensors_in(call.arguments).front().scalar_type();
  const auto upload = [&](const at::Tensor& result) {
    // CUDA's kernel stores these indices by column.
    if (call.name() == "nonzero") return result.t().contiguous().cuda().t();
    const bool was_widened = result.scalar_type() == at::kFloat && is_16_bit(input_type);
    return result.to(at::kCUDA, was_widened ? input_type : result.scalar_type());
  };
  Values outputs;
  for (std::size_t k = 0; k < results.size(); ++k) {
    const c10::AliasInfo* alias = call.schema->returns()[k].alias_info();
    if (alias == nullptr) {
      outputs.push_back(map_tensors(results[k], upload));
      continue;
    }
    const std::vector<c10::Argument>& formals = call.schema->arguments();
    const auto returned = std::ranges::find_if(formals, [&](const c10::Argument& formal) {
      return formal.alias_info() != nullptr && *formal.alias_info() == *alias;
    });
    outputs.push_back(call.arguments[returned - formals.begin()]);
  }
  return outputs;
}

// The real kernel would count a mask itself and get zero, and a dry run computes no large result.
void replace_masks(c10::IValue& indices) {
  c10::List<std::optional<at::Tensor>> places;
  for (const std::optional<at::Tensor> index : indices.toOptionalTensorList()) {
    if (!index || !index->defined() || index->scalar_type() != at::kBool || index->dim() == 0) {
      places.push_back(index);
      continue;
    }
    for (const at::Tensor& column : index->nonzero().unbind(1)) places.push_back(column);
  }
  indices = std::move(places);
}

class WrappedKernel final : public c10::OperatorKernel {
 public:
  explicit WrappedKernel(c10::SafeKernelFunction real) : real_(std::move(real)) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values* stack) {
    if (HostOnly::active() != nullptr) return real_.callBoxed(op, keys, stack);
    const std::size_t base = stack->size() - op.schema().arguments().size();
    if (settings().is_dry && op.schema().name() == "aten::index") replace_masks((*stack)[base + 1]);
    OpCall call{&op.schema(), Values(stack->begin() + base, stack->end())};
    if (call.name() == "_local_scalar_dense" ||
        (call.name() == "copy_" && call.tensor(0).device() != call.tensor(1).device())) {
      return transfer(op, keys, stack, call);
    }
    TORCH_CHECK_NOT_IMPLEMENTED(settings().is_dry || can_evaluate(op, call),
                                "the simulated GPU has no values for ", op.operator_name());
    const std::function<PhiloxState()> random = position_of_generator(op, call);
    const auto [has_outputs, has_read_device] = run_on_host(op, keys, stack);
    follow_allocator();
    if (has_outputs) call.outputs.assign(stack->begin() + base, stack->end());
    Work work{has_outputs ? modelled_seconds(call) : kKernelLatency};
    const bool is_only_timed =
        settings().is_dry && has_outputs &&
        (std::ranges::any_of(tensors_in(call.arguments), is_too_large_for_dry_run) ||
         std::ranges::any_of(tensors_in(call.outputs), is_too_large_for_dry_run) ||
         !can_evaluate(op, call));
    if (is_only_timed) {
      work.run = clearing_of_indices(call);
    } else if (!has_read_device) {
      work.run = [op, random, launched = as_launched(call)]() mutable {
        launched.random = random();
        evaluate(op, launched);
      };
    }
    launch(std::move(work));
    if (!has_read_device) return;
    c10::cuda::getCurrentCUDAStream().synchronize();
    if (is_only_timed) return;
    const Uncounted uncounted;
    call.outputs.clear();
    call.random = random();
    stack->resize(base);
    std::ranges::move(uploaded(evaluate(op, as_launched(call)), call), std::back_inserter(*stack));
  }

 private:
  struct HostRun {
    bool has_outputs, has_read_device;
  };

  // An op that reads the device gets zeros, so the errors that it then raises mean nothing.
  HostRun run_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values* stack) {
    HostOnly host_only;
    try {
      real_.callBoxed(op, keys, stack);
    } catch (const c10::Error&) {
      if (!host_only.has_read_device) throw;
      return {.has_outputs = false, .has_read_device = true};
    }
    return {.has_outputs = true, .has_read_device = host_only.has_read_device};
  }

  // These come down to cudaMemcpyAsync(). A dry run's real numbers reach the host as NaN.
  void transfer(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Values* stack,
                const OpCall& call) {
    real_.callBoxed(op, keys, stack);
    if (!settings().is_dry) return;
    if (stack->back().isDouble()) stack->back() = std::nan("");
    const at::Tensor target = call.tensor(0);
    if (target.is_cpu() && target.is_floating_point() && !is_too_large_for_dry_run(target)) {
      const Unobserved unobserved;
      const Uncounted uncounted;
      launch({.run = [host = target.tensor_data()] {
        const Unobserved unseen;
        host.fill_(NAN);
      }});
      c10::cuda::getCurrentCUDAStream().synchronize();
    }
  }

  c10::SafeKernelFunction real_;
};

// A sparse kernel sizes its results by indices that it has computed, and stale ones would crash it.
void refuse_sparse(const c10::OperatorHandle& op, Values* /*stack*/) {
  C10_THROW_ERROR(NotImplementedError,
                  c10::str("the simulated GPU has no values for sparse ", op.operator_name()));
}

// Its CUDA kernel computes no value of its own.
bool needs_no_wrapping(std::string_view name) {
  static const std::set<std::string_view> names{"aten::_efficientzerotensor",
                                                "aten::_fused_sdp_choice",
                                                "aten::_grouped_mm",
                                                "aten::_pin_memory",
                                                "aten::_reshape_alias",
                                                "aten::_use_cudnn_ctc_loss",
                                                "aten::_use_miopen_ctc_loss",
                                                "aten::as_strided",
                                                "aten::is_pinned",
                                                "aten::is_set_to",
                                                "aten::record_stream",
                                                "aten::resize_",
                                                "aten::set_",
                                                "aten::unfold",
                                                "aten::view",
                                                "aten::view_as_complex",
                                                "aten::view_as_real"};
  return name.starts_with("aten::empty") || names.contains(name);
}

struct Silence final : c10::WarningHandler {
  void process(const c10::Warning& /*that_a_kernel_is_overridden*/) override {}
};

[[gnu::constructor]] void wrap_kernels() {
  Silence silence;
  const c10::WarningUtils::WarningHandlerGuard silenced(&silence);
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  static auto* const registrations = new std::vector<c10::RegistrationHandleRAII>;
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::")) continue;
    for (const auto key : {c10::DispatchKey::SparseCUDA, c10::DispatchKey::SparseCsrCUDA}) {
      if (!op->hasKernelForDispatchKey(key)) continue;
      registrations->push_back(dispatcher.registerImpl(
          name, key, c10::KernelFunction::makeFromBoxedFunction<&refuse_sparse>(), std::nullopt,
          nullptr, "simgpu"));
    }
    if (needs_no_wrapping(name.name)) continue;
    // copy_ has one kernel for all devices, which launches CUDA's directly.
    if (!op->hasKernelForDispatchKey(c10::DispatchKey::CUDA) && name.name != "aten::copy_")
      continue;
    auto wrapped = std::make_unique<WrappedKernel>(
        op->getComputedKernelForDispatchKey(c10::DispatchKey::CUDA));
    registrations->push_back(dispatcher.registerImpl(
        name, c10::DispatchKey::CUDA, c10::KernelFunction::makeFromBoxedFunctor(std::move(wrapped)),
        std::nullopt, nullptr, "simgpu"));
  }
}

}  // namespace
}  // namespace simgpu
