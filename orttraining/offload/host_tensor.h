#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <memory>

#include "core/ir/expr.h"

namespace lowtide {

// A tensor's layout, and where on the host its memory is.
class HostTensor final : public torch::CustomClassHolder {
 public:
  // An activation whose whole storage is copied to `data`, so that its views, which are made anew,
  // find each element where it was.
  HostTensor(const at::Tensor& activation, std::shared_ptr<void> data);
  // A weight, which may be a small part of its storage.
  HostTensor(const at::Tensor& weight, c10::Device device);

  [[nodiscard]] void* data() const { return data_.get(); }
  [[nodiscard]] Bytes bytes() const { return bytes_; }
  // With the layout, on the device, and without values.
  [[nodiscard]] at::Tensor allocate() const;

 private:
  std::shared_ptr<void> data_;
  Bytes bytes_;
  at::TensorOptions options_;
  std::int64_t offset_;
  at::DimVector sizes_, strides_;
  bool conj_, neg_;
};

}  // namespace lowtide
