#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "recompute/step/goal.h"

namespace lowtide {

// The calls of one wrapper that have run forward and wait for their backward. They share its
// budget. Any thread may call it.
class OpenCalls {
 public:
  // It is open until it is closed or destroyed.
  struct Call {
    std::string module;
    Bytes held = 0;  // Between its passes.
    Bytes peak = 0;
    // Frees what it holds, and gives the bytes that stay. It is empty if the call cannot do that.
    std::function<Bytes()> evict;
    int later = 0;  // The calls of its module that have begun since.
  };

  // What a new call of `module` may take: its share if that module is usually called several times
  // before a backward, and no more than the open calls leave.
  [[nodiscard]] Goal share_of(Goal goal, const std::string& module) const;
  [[nodiscard]] bool expects_several(const std::string& module) const;
  [[nodiscard]] Bytes held() const;
  // Evicts the open calls whose own backward might not fit beside what a new call with that peak
  // leaves behind.
  void make_room(Goal goal, Bytes peak);

  std::shared_ptr<Call> open(Call call);
  // Its backward begins. True if it was the last call of its module.
  bool close(const std::shared_ptr<Call>& call);

 private:
  // The last owner of a call frees tensors, which must not happen under the lock.
  [[nodiscard]] std::vector<std::shared_ptr<Call>> alive() const;
  [[nodiscard]] int expected(const std::string& module) const;

  mutable std::mutex mutex_;
  std::vector<std::weak_ptr<Call>> open_;
  // By module: how many of its calls each of its latest backward passes found, its own included.
  std::map<std::string, std::deque<int>> counts_;
};

}  // namespace lowtide
