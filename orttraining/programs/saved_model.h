#pragma once

#include <ATen/core/Tensor.h>

#include <filesystem>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "core/onnx/restore.h"

namespace lowtide {

struct Executable;
class Offloader;

using NamedTensors = std::map<std::string, at::Tensor>;

// The safetensors format. Tensors are read to the CPU.
NamedTensors read_tensors(const std::filesystem::path& path);
void write_tensors(const std::filesystem::path& path, const NamedTensors& tensors);

// Trains a saved graph without Python. Tensors go by their names in the ONNX file.
class SavedModel {
 public:
  // Replays the file's records, and reads its weights. It runs none of the graph's ops, and throws
  // Error if one of them is not allowed.
  explicit SavedModel(const std::filesystem::path& path, const ReplayOptions& options = {});

  // Gives inputs their contents for the steps that follow, in place of any that they had.
  // "output_K.grad" is the gradient of an output. Without any, the scalar outputs are the loss.
  void feed(const NamedTensors& tensors);

  // One forward and backward, which adds to each `grad()`. Returns the outputs that it held.
  NamedTensors step();
  // Of a step that begins without gradients.
  [[nodiscard]] Bytes predicted_peak() const;

  // The weights, buffers and other inputs. Update them in place.
  [[nodiscard]] const NamedTensors& inputs() const { return inputs_; }
  [[nodiscard]] std::vector<at::Tensor> parameters() const;
  [[nodiscard]] c10::Device device() const;
  // What was skipped, adapted or ignored since this was last asked.
  std::vector<std::string> take_notices();

 private:
  // What the inputs say of the symbols, and the saved value for every other one.
  [[nodiscard]] Bindings sizes_of(const NamedTensors& tensors) const;
  [[nodiscard]] Usage usage() const;
  [[nodiscard]] std::vector<c10::IValue> arguments() const;

  Restored restored_;
  std::shared_ptr<const Executable> executable_;
  std::shared_ptr<const Program> program_;
  std::shared_ptr<Offloader> offloader_;
  std::vector<std::string> names_;  // By input.
  NamedTensors inputs_;
  std::map<int, at::Tensor> tangents_;  // By output.
  Bindings sizes_;
  std::set<std::string> fallbacks_;  // Those that have been told.
  bool is_fed_ = false;
  std::vector<std::string> notices_;
};

}  // namespace lowtide
