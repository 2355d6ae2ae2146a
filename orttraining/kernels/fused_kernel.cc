#include "orttraining/kernels/fused_kernel.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <bit>
#include <mutex>
#include <optional>
#include <utility>

#include "core/fusion/op_call.h"
#include "orttraining/executor/subprogram.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/kernels/kernel_cache.h"

namespace lowtide {
namespace {

using c10::IValue;
using CallKey = SharedBody::CallKey;

constexpr std::size_t kRememberedFailures = 64;

bool is_misaligned(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 != 0;
}

class FusedKernel final : public Kernel {
 public:
  FusedKernel(const Node& node, std::shared_ptr<const DiskCache> cache)
      : body_(node.body),
        graph_(body_->graph),
        cache_(std::move(cache)),
        place_(node.location.empty() ? "" : concat(" at ", node.location)) {
    for (const Output& output : graph_.outputs) {
      options_.push_back(options_of(graph_.values[output.value]));
    }
  }

  void run(std::span<const IValue> operands, const Bindings& symbols, const at::Tensor& out,
           std::vector<IValue>& results) const override {
    const c10::DeviceGuard guard(options_.front().device());
    const std::shared_ptr<const Specialization> special = specialize(operands, symbols);
    results.clear();
    // If a check fails, LibTorch raises its own error for the same data.
    if (special == nullptr || !launch(*special, operands, out, results)) {
      results.clear();
      results = unfused().run(operands, symbols);
    }
  }

  void list_fallbacks(std::vector<std::string>& reasons) const override {
    const std::scoped_lock lock(mutex_);
    if (!failure_.empty()) reasons.push_back(failure_);
  }

 private:
  // Null for empty tensors and others that hold no plain elements, as well as after a failure.
  std::shared_ptr<const Specialization> specialize(std::span<const IValue> operands,
                                                   const Bindings& symbols) const {
    std::call_once(is_shared_, [&] {
      fusion::BodyKey key = fusion::body_key(graph_);
      shared_ = SharedBody::of(body_, key);
      symbols_ = std::move(key.symbols);
    });
    CallKey key;
    for (const std::string& name : symbols_) {
      const auto found = symbols.find(name);
      if (found == symbols.end()) {
        key.push_back(-1);
        continue;
      }
      const auto bits = [](auto number) { return std::bit_cast<std::int64_t>(number); };
      key.insert(key.end(), {static_cast<std::int64_t>(found->second.index()),
                             std::visit(bits, found->second)});
    }
    for (const IValue& operand : operands) {
      const at::Tensor& tensor = operand.toTensor();
      if (tensor.numel() == 0 || tensor.is_neg() || tensor._is_zerotensor() ||
          tensor.key_set().has_any(c10::python_ks)) {
        return nullptr;
      }
      // A fake tensor can be wrong about a kernel's result, which sizes_of() must then get to see.
      key.insert(key.end(), {static_cast<std::int64_t>(tensor.scalar_type()), tensor.get_device(),
                             tensor.dim()});
      key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
      key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
      key.push_back(static_cast<std::int64_t>(!tensor.is_cpu() && is_misaligned(tensor)));
    }
    if (auto known = shared_->find(key)) return known;
    const std::scoped_lock lock(mutex_);
    if (failed_.find(key) != nullptr) return nullptr;
    try {
      if (has_empty_value(symbols)) return nullptr;
      return shared_->specialize(key, sizes_of(operands, symbols), symbols_,
                                 options_.front().device(), cache_.get());
    } catch (const Error& error) {
      failed_.put(std::move(key), true);
      failure_ =
          concat("a kernel failed: the fused kernel", place_, " runs op by op: ", error.what());
      return nullptr;
    }
  }

  [[nodiscard]] bool has_empty_value(const Bindings& symbols) const {
    const auto is_zero = [&](const Expr& size) { return size.evaluate_integer(symbols) == 0; };
    return std::ranges::any_of(graph_.values, [&](const Value& value) {
      return std::ranges::any_of(value.shape, is_zero);
    });
  }

  [[nodiscard]] fusion::CallSizes sizes_of(std::span<const IValue> operands,
                                           const Bindings& symbols) const {
    fusion::CallSizes sizes{.symbols = symbols};
    const auto evaluate = [&](const Expr& size) { return size.evaluate_integer(symbols); };
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const at::Tensor& tensor = operands[i].toTensor();
      const Value& declared = graph_.values[graph_.inputs[i].value];
      fusion::require(std::ranges::equal(tensor.sizes(), declared.shape, {}, {}, evaluate) &&
                          tensor.dtype() == options_of(declared).dtype() &&
                          tensor.device() == options_.front().device(),
                      "the tensors that it was captured with");
      sizes.strides.insert(sizes.strides.end(), tensor.strides().begin(), tensor.strides().end());
      sizes.misaligned.push_back(!tensor.is_cpu() && is_misaligned(tensor));
    }
    return sizes;
  }

  bool launch(const Specialization& special, std::span<const IValue> operands,
              const at::Tensor& out, std::vector<IValue>& results) const {
    std::vector<void*> buffers;
    bool reuses = out.defined();
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const at::Tensor& tensor = operands[i].toTensor();
      buffers.push_back(const_cast<void*>(tensor.const_data_ptr()));
      if (reuses && tensor.is_alias_of(out) && !special.may_overwrite[i]) reuses = false;
    }
    for (std::size_t k = 0; k < special.outputs.size(); ++k) {
      const Specialization::Output& layout = special.outputs[k];
      at::Tensor result = k == 0 && reuses && (out.is_cpu() || !is_misaligned(out))
                              ? out
                              : at::empty_strided(layout.shape, layout.strides, options_[k]);
      buffers.push_back(result.mutable_data_ptr());
      results.emplace_back(std::move(result));
    }

    fusion::Sizes counts = special.program.scratch;
    if (special.cuda) counts.emplace_back(special.cuda->partial_sums());
    const at::TensorOptions options = options_.front().dtype(
        special.program.arithmetic == fusion::Type::kDouble ? at::kDouble : at::kFloat);
    std::vector<at::Tensor> scratch;
    for (const std::int64_t count : counts) {
      if (count > 0) scratch.push_back(at::empty({count}, options));
      buffers.push_back(count > 0 ? scratch.back().mutable_data_ptr() : nullptr);
    }

    if (special.cuda) special.cuda->run(buffers);
    return std::ranges::all_of(special.tiled, [&](const auto& loop) { return loop.run(buffers); });
  }

  const Subprogram& unfused() const {
    const std::scoped_lock lock(mutex_);
    if (!unfused_) unfused_.emplace(graph_);
    return *unfused_;
  }

  std::shared_ptr<const Body> body_;
  const Graph& graph_;
  std::shared_ptr<const DiskCache> cache_;
  std::string place_;
  std::vector<at::TensorOptions> options_;  // By result.

  // Set at the first run, since most variants of a graph never run.
  mutable std::once_flag is_shared_;
  mutable std::shared_ptr<SharedBody> shared_;
  mutable std::vector<std::string> symbols_;  // In the order of the body's key.

  mutable std::mutex mutex_;
  // Kept by the node, so that another model tries again and reports a place of its own.
  mutable LruCache<CallKey, bool> failed_{kRememberedFailures};
  mutable std::optional<Subprogram> unfused_;
  mutable std::string failure_;
};

}  // namespace

std::unique_ptr<Kernel> make_fused_kernel(const Node& node,
                                          std::shared_ptr<const DiskCache> cache) {
  return std::make_unique<FusedKernel>(node, std::move(cache));
}

}  // namespace lowtide
