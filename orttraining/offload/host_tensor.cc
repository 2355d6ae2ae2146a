#include "orttraining/offload/host_tensor.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty.h>

#include <utility>

#include "orttraining/executor/kernel_scope.h"

namespace lowtide {

HostTensor::HostTensor(const at::Tensor& activation, std::shared_ptr<void> data)
    : data_(std::move(data)),
      bytes_(static_cast<Bytes>(activation.storage().nbytes())),
      options_(activation.options()),
      offset_(activation.storage_offset()),
      sizes_(activation.sizes()),
      strides_(activation.strides()),
      conj_(activation.is_conj()),
      neg_(activation.is_neg()) {}

HostTensor::HostTensor(const at::Tensor& weight, c10::Device device)
    : HostTensor(weight, std::shared_ptr<void>(std::make_shared<c10::Storage>(weight.storage()),
                                               const_cast<void*>(weight.const_data_ptr()))) {
  bytes_ =
      static_cast<Bytes>(at::detail::computeStorageNbytes(sizes_, strides_, weight.itemsize()));
  options_ = options_.device(device);
  offset_ = 0;
}

at::Tensor HostTensor::allocate() const {
  const KernelScope scope;
  at::Tensor tensor = at::empty({0}, options_);
  tensor.set_(at::empty({bytes_}, options_.dtype(at::kByte)).storage(), offset_, sizes_, strides_);
  tensor._set_conj(conj_);
  tensor._set_neg(neg_);
  return tensor;
}

}  // namespace lowtide
