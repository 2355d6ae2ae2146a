#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

namespace lowtide {

// A storage that shares the memory of `storage` until either is written to. It is null if the
// memory has an owner that PyTorch cannot share. `storage` must be a result of the current stream.
c10::Storage lazy_clone(const c10::Storage& storage);

// The same for a tensor, without its history. It is undefined where the memory cannot be shared.
at::Tensor lazy_copy(const at::Tensor& tensor);

}  // namespace lowtide
