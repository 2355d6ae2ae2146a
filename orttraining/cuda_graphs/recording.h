#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <span>
#include <vector>

#include "orttraining/cuda_graphs/graph_device.h"
#include "orttraining/cuda_graphs/stretches.h"
#include "orttraining/executor/executable.h"

namespace lowtide {

// One stretch as a graph of launches, with the tensors at the addresses that it reads and writes.
// Tensors are by input or by output of the stretch, and undefined for an absent gradient.
class Recording {
 public:
  struct Source {
    const Executable& executable;
    const Program& program;
    const Bindings& symbols;
    const Stretch& stretch;
  };

  // `stays` says which inputs will always be where they are now; the rest get a buffer. It changes
  // no input and no generator. Throws if the device fails, or if a replay gives other results.
  // It shares its pool with `earlier`, if there is one.
  Recording(GraphDevice& device, const Source& source, std::span<const at::Tensor> inputs,
            const std::vector<bool>& stays, const Recording* earlier);

  // The input is present, laid out and, if it was to stay, placed as when it was recorded.
  [[nodiscard]] bool accepts(std::size_t index, const at::Tensor& input) const;
  // Some call still holds a result of the last replay.
  [[nodiscard]] bool is_in_use() const;
  [[nodiscard]] bool gave(const at::Tensor& tensor) const;
  // The results that escape are copies. The others are valid for as long as they are held.
  std::vector<at::Tensor> replay(std::span<const at::Tensor> inputs);
  // What it holds, and the copies that a replay makes all at once.
  [[nodiscard]] Bytes bytes() const { return bytes_; }

 private:
  struct Input {
    bool present = false;
    const void* address = nullptr;
    at::DimVector sizes, strides;
    at::Tensor buffer;  // Undefined if it stays.
  };

  void fill_buffers(std::span<const at::Tensor> inputs);

  std::vector<Input> inputs_;
  std::vector<at::Tensor> outputs_;
  std::vector<bool> escapes_;
  std::unique_ptr<DeviceGraph> graph_;
  Bytes bytes_ = 0;
};

}  // namespace lowtide
