#pragma once

#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/core/GradMode.h>

namespace lowtide {

// Ops that are called while it lives go straight to their kernels: the graph already holds
// autocast's casts and autograd's backward. Grad mode stays on, since some kernels (oneDNN's RNN)
// read it to decide whether to return what backward needs.
class KernelScope {
  at::AutoDispatchBelowADInplaceOrView below_autograd_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  c10::AutoGradMode grad_mode_{true};
};

}  // namespace lowtide
