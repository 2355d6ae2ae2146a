#pragma once

#include <cstdint>

namespace lowtide::profiler {

// While it lives, keeps current_work() up to date on every thread, from the ranges that PyTorch
// opens around operators, autograd nodes and optimizer steps. It also tells the tracers of results'
// shapes and of finished gradients. At most one may live.
class OpObserver {
 public:
  OpObserver();
  ~OpObserver();
  OpObserver(const OpObserver&) = delete;
  OpObserver& operator=(const OpObserver&) = delete;

 private:
  std::uint64_t functions_, optimizers_;
};

}  // namespace lowtide::profiler
