#include "orttraining/session/attention_probe.h"

#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/empty.h>

#include "orttraining/executor/kernel_scope.h"
#include "orttraining/executor/tensors.h"

namespace lowtide {

bool has_attention_kernel(AttentionKernel kernel, const Value& query) {
  const at::Context& context = at::globalContext();
  const bool is_efficient = kernel == AttentionKernel::kCudaEfficient;
  if (!(is_efficient ? context.userEnabledMemEfficientSDP() : context.userEnabledFlashSDP())) {
    return false;
  }
  if (kernel == AttentionKernel::kCpuFlash) return true;
  // ROCm's kernels save other tensors for backward.
  if (!at::Context::hasCUDA() || at::Context::hasROCM()) return false;

  const KernelScope scope;
  const c10::impl::ExcludeDispatchKeyGuard unseen(c10::python_ks);
  const at::Tensor sample =
      at::empty({1, 1, 8, *query.shape.back().as_integer()}, options_of(query)).requires_grad_();
  try {
    // PyTorch names only its first choice. A GPU that has cuDNN's kernel has the other two.
    const auto choice = static_cast<at::SDPBackend>(at::_fused_sdp_choice(sample, sample, sample));
    return choice == at::SDPBackend::flash_attention || choice == at::SDPBackend::cudnn_attention ||
           (is_efficient && choice == at::SDPBackend::efficient_attention);
  } catch (const c10::Error&) {
    return false;  // It has none that the user allows.
  }
}

}  // namespace lowtide
