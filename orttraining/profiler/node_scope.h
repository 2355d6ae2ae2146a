#pragma once

#include <optional>
#include <vector>

#include "core/schedule/program.h"
#include "orttraining/profiler/work.h"

namespace lowtide::profiler {

// What NodeScope learns once for a call, forward and backward. Empty unless the call is profiled.
struct CallNotes {
  std::optional<Place> caller;
  std::vector<bool> repeated;  // By node.
};

// Charges what this thread allocates to one step of a program, until the scope ends. A scope inside
// another is a step of that node's body. With no profile open, it only reads a flag.
class NodeScope {
 public:
  NodeScope(const Graph& graph, const Program& program, const Step& step, CallNotes& notes);
  ~NodeScope() {
    if (outer_) current_work() = *outer_;
  }
  NodeScope(const NodeScope&) = delete;
  NodeScope& operator=(const NodeScope&) = delete;

 private:
  std::optional<Work> outer_;
};

}  // namespace lowtide::profiler
