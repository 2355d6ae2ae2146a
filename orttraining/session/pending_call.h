#pragma once

#include <ATen/core/ivalue.h>

#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "orttraining/executor/checksums.h"
#include "orttraining/profiler/allocation_meter.h"
#include "recompute/step/open_calls.h"
#include "recompute/step/usage_history.h"

namespace lowtide {

class Call;
struct Program;

// The inputs of a call as they were before it ran, so that it can run forward again.
class KeptInputs {
 public:
  // Nothing if the graph cannot run twice.
  static std::optional<KeptInputs> of(const Graph& graph, const std::vector<c10::IValue>& inputs);

  [[nodiscard]] bool have_changed() const;
  // Throws Error if one has changed.
  [[nodiscard]] std::vector<c10::IValue> take();

 private:
  // By input, for streamed weights: the host would take seconds to sum them.
  using Versions = std::vector<std::pair<int, std::int64_t>>;

  KeptInputs(std::vector<c10::IValue> values, Versions versions, Checksums checksums)
      : values_(std::move(values)),
        versions_(std::move(versions)),
        checksums_(std::move(checksums)) {}

  void verify() const;

  std::vector<c10::IValue> values_;
  Versions versions_;
  Checksums checksums_;
};

// A whole step's call between its forward and its backward. It measures what the caller allocates
// meanwhile, and it can give up its stash for the sake of a later call.
class PendingCall {
 public:
  PendingCall(OpenCalls& all, const std::shared_ptr<Call>& call, OpenCalls::Call entry,
              std::optional<KeptInputs> inputs, Bytes output_bytes);

  void start_measuring(c10::Device device) { eviction_->meter.emplace(device); }
  // Backward begins. An evicted call first runs forward again, by the program that `lean` gives.
  void close(const std::function<std::shared_ptr<const Program>()>& lean);
  // Backward does not need the stash.
  void close_unserved();
  // Once it is closed. Nothing if it was not measured, or if that took in other calls of its
  // module.
  std::optional<CallerMemory> take_caller_memory() { return std::exchange(caller_, {}); }

 private:
  struct Eviction {
    std::weak_ptr<Call> call;
    std::optional<KeptInputs> inputs;
    std::optional<AllocationMeter> meter;
    Bytes peak_before = 0,
          freed = 0;  // The meter counts the stash against the caller once it is freed.
  };

  OpenCalls& all_;
  std::shared_ptr<OpenCalls::Call> entry_;
  std::shared_ptr<Eviction> eviction_;
  std::optional<CallerMemory> caller_;
};

}  // namespace lowtide
