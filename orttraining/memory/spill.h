#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <span>
#include <unordered_map>

#include "core/ir/expr.h"

namespace lowtide {

// The last resort when a GPU runs out of memory in backward: storages wait in pageable host memory.
// Their tensors stay as they are, and must be restored before they are used.
class Spill {
 public:
  // Takes `share` of the bytes that nothing but `holders` can reach, from the first `candidates` of
  // them in order, and at most `host_bytes`. Gives what it took.
  Bytes evict(std::span<const c10::IValue> holders, std::size_t candidates, c10::Device device,
              double share, Bytes host_bytes);
  // Does nothing unless it is a tensor that was evicted. May throw for want of memory.
  void restore(const c10::IValue& value);
  [[nodiscard]] bool is_empty() const { return evicted_.empty(); }

 private:
  struct Evicted {
    c10::Storage storage;
    at::Tensor on_host;
  };
  std::unordered_map<const c10::StorageImpl*, Evicted> evicted_;
};

}  // namespace lowtide
