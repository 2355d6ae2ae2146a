#include "orttraining/kernels/fused_kernel.h"

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include <algorithm>
#include <bit>
#include <map>
#include <mutex>
#include <optional>
#include <utility>

#include "core/fusion/decompose.h"
#include "core/fusion/op_call.h"
#include "orttraining/executor/subprogram.h"
#include "orttraining/executor/tensors.h"
#include "orttraining/kernels/cuda_program.h"
#include "orttraining/kernels/tiled_loop.h"

namespace lowtide {
namespace {

using c10::IValue;
using fusion::Sizes;

constexpr std::size_t kMaxSpecializations = 64;

bool is_misaligned(const at::Tensor& tensor) {
  return reinterpret_cast<std::uintptr_t>(tensor.const_data_ptr()) % 16 != 0;
}

// The program for one set of sizes and strides.
struct Specialization {
  fusion::LoopProgram program;
  std::vector<fusion::Layout> outputs;
  std::vector<bool> may_overwrite;  // By operand.
  std::vector<fusion::TiledLoop> tiled;
  std::optional<fusion::CudaProgram> cuda;
};

class FusedKernel final : public Kernel {
 public:
  FusedKernel(const Node& node, std::shared_ptr<const DiskCache> cache)
      : body_(node.body),
        graph_(body_->graph),
        cache_(std::move(cache)),
        place_(node.location.empty() ? "" : concat(" at ", node.location)) {
    for (const Argument& symbol : std::get<Argument::List>(node.arguments.at(1).data)) {
      symbols_.push_back(std::get<Expr>(symbol.data));
    }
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
    Sizes key;
    for (const Expr& symbol : symbols_) {
      key.push_back(std::bit_cast<std::int64_t>(as_double(symbol.evaluate(symbols))));
    }
    for (const IValue& operand : operands) {
      const at::Tensor& tensor = operand.toTensor();
      if (tensor.numel() == 0 || tensor.is_neg() || tensor._is_zerotensor() ||
          tensor.key_set().has_any(c10::python_ks)) {
        return nullptr;
      }
      // A fake tensor can be wrong about a kernel's result, which make() must then get to see.
      key.insert(key.end(), {static_cast<std::int64_t>(tensor.scalar_type()), tensor.get_device(),
                             tensor.dim()});
      key.insert(key.end(), tensor.sizes().begin(), tensor.sizes().end());
      key.insert(key.end(), tensor.strides().begin(), tensor.strides().end());
      key.push_back(static_cast<std::int64_t>(!tensor.is_cpu() && is_misaligned(tensor)));
    }
    const std::scoped_lock lock(mutex_);
    if (const auto found = specializations_.find(key); found != specializations_.end()) {
      return found->second;
    }
    if (specializations_.size() == kMaxSpecializations) specializations_.clear();
    std::shared_ptr<const Specialization>& made = specializations_[key];
    try {
      if (!has_empty_value(symbols)) made = make(operands, symbols);
    } catch (const Error& error) {
      failure_ =
          concat("a kernel failed: the fused kernel", place_, " runs op by op: ", error.what());
    }
    return made;
  }

  [[nodiscard]] bool has_empty_value(const Bindings& symbols) const {
    return std::ranges::any_of(graph_.values, [&](const Value& value) {
      return product(value.shape).evaluate_integer(symbols) == 0;
    });
  }

  std::shared_ptr<const Specialization> make(std::span<const IValue> operands,
                                             const Bindings& symbols) const {
    std::vector<Sizes> strides;
    std::vector<bool> misaligned;
    for (std::size_t i = 0; i < operands.size(); ++i) {
      const at::Tensor& tensor = operands[i].toTensor();
      const Value& declared = graph_.values[graph_.inputs[i].value];
      fusion::require(tensor.sizes() == fusion::evaluate(declared.shape, symbols) &&
                          tensor.dtype() == options_of(declared).dtype() &&
                          tensor.device() == options_.front().device(),
                      "the tensors that it was captured with");
      strides.push_back(tensor.strides().vec());
      misaligned.push_back(is_misaligned(tensor));
    }
    fusion::Formula formula = decompose(graph_, fusion::whole_body(graph_), symbols, strides);
    auto made = std::make_shared<Specialization>();
    made->program = lower_to_loops(formula);
    made->outputs = std::move(formula.outputs);
    for (int i = 0; std::cmp_less(i, operands.size()); ++i) {
      made->may_overwrite.push_back(made->program.may_overwrite(i));
    }
    const c10::Device device = options_.front().device();
    if (device.is_cpu()) {
      for (const fusion::Loop& loop : made->program.loops) {
        made->tiled.emplace_back(made->program, loop);
      }
    } else {
      fusion::require(device.is_cuda() && device.has_index(), "a CPU or a CUDA device");
      made->cuda.emplace(made->program, misaligned, device, cache_.get());
    }
    return made;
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
      const fusion::Layout& layout = special.outputs[k];
      at::Tensor result = k == 0 && reuses && (out.is_cpu() || !is_misaligned(out))
                              ? out
                              : at::empty_strided(layout.shape, layout.strides, options_[k]);
      buffers.push_back(result.mutable_data_ptr());
      results.emplace_back(std::move(result));
    }

    Sizes counts = special.program.scratch;
    if (special.cuda) counts.push_back(special.cuda->partial_sums());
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
  std::vector<Expr> symbols_;
  std::vector<at::TensorOptions> options_;  // By result.

  mutable std::mutex mutex_;
  mutable std::map<Sizes, std::shared_ptr<const Specialization>> specializations_;
  mutable std::optional<Subprogram> unfused_;
  mutable std::string failure_;
};

}  // namespace

std::unique_ptr<Kernel> make_fused_kernel(const Node& node,
                                          std::shared_ptr<const DiskCache> cache) {
  return std::make_unique<FusedKernel>(node, std::move(cache));
}

}  // namespace lowtide
