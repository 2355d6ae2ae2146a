#pragma once

#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "orttraining/cuda_graphs/recording.h"

namespace lowtide {

// The recordings of one program at one set of sizes. Each stretch is recorded when a call first
// reaches it. A call runs a stretch kernel by kernel whenever its recording does not serve.
class StepGraphs {
 public:
  struct Status {
    int graphs = 0;
    std::int64_t replays = 0;
    Bytes bytes = 0;      // What they may add to a step's memory.
    bool closed = false;  // By close(), by a failure, or because a weight has moved.
    std::string failure;
  };

  // `scratch` is each node's workspace. The recordings never take more than `room`.
  StepGraphs(std::shared_ptr<GraphDevice> device, std::shared_ptr<const Executable> executable,
             std::shared_ptr<const Program> program, Bindings symbols, std::vector<Bytes> scratch,
             Bytes room);

  // Those of forward, or of the first backward selection that is asked for. Else null.
  const Stretches* stretches(const std::vector<bool>* selection);
  // The stretch's outputs, or nothing if its kernels must run one by one.
  std::optional<std::vector<at::Tensor>> run(const Stretch& stretch,
                                             std::span<const at::Tensor> inputs);

  // Closes if the recordings no longer fit.
  void set_room(Bytes room);
  // Frees every recording. What calls still hold of their results stays valid.
  void close();
  [[nodiscard]] Status status() const;
  [[nodiscard]] const Program& program() const { return *program_; }

 private:
  Recording* record(const Stretch& stretch, std::span<const at::Tensor> inputs);
  [[nodiscard]] bool would_overwrite_results(const Recording& recording) const;
  [[nodiscard]] bool is_weight(const Stretch& stretch, SlotId slot) const;
  [[nodiscard]] Bytes most_needed(const Stretch& stretch) const;
  void discard();

  std::shared_ptr<GraphDevice> device_;
  std::shared_ptr<const Executable> executable_;
  std::shared_ptr<const Program> program_;
  Bindings symbols_;
  std::vector<Bytes> scratch_;
  Stretches forward_;

  mutable std::mutex mutex_;
  Bytes room_;
  std::vector<bool> selection_;
  std::optional<Stretches> backward_;
  std::vector<std::unique_ptr<Recording>> recordings_;  // By a stretch's first step.
  std::vector<bool> too_large_;                         // The same.
  std::vector<const Recording*> pooled_;                // In the order of their making.
  Status status_;
};

}  // namespace lowtide
