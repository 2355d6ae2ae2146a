#pragma once

#include <memory>
#include <vector>

#include "core/ir/graph.h"
#include "orttraining/executor/host.h"
#include "orttraining/executor/kernel.h"

namespace lowtide {

class DiskCache;

// A graph with its kernels resolved. It never changes, and every schedule and call shares it.
struct Executable {
  enum class Kind : std::uint8_t {
    kKernel,
    kTangent,
    kShare,
    kGradient,
    kSnapshot,
    kExpect,
    kPython,
    kPythonBackward
  };

  struct Op {
    Kind kind = Kind::kKernel;
    std::unique_ptr<const Kernel> kernel;
    bool view = false;
    bool any_strides = false;  // See accepts_any_strides().
    // A sum of two gradients of one type: if one is absent, the result is the other.
    bool accumulates = false;
    // It may be measured on invented data: it is one of PyTorch's own ops, has no effect, and takes
    // no integers but harmless ones.
    bool can_run_alone = false;
    // A PythonOp or a custom op, which only a real step can measure.
    bool opaque = false;
    bool hands_over = false;
    // If it does: the outputs whose tangents reach it through no other output.
    std::vector<int> fed_by;
  };

  // Throws GraphError for an op that cannot run. `host` may be null if there is no PythonOp.
  // Unless `exact`, one of PyTorch's ops may get a kernel that rounds differently.
  Executable(Graph graph, std::shared_ptr<Host> host,
             std::shared_ptr<const DiskCache> cache = nullptr, bool exact = true);

  // Why some of its kernels have had to run in a slower way than was planned.
  [[nodiscard]] std::vector<std::string> fallbacks() const;

  Graph graph;
  std::shared_ptr<Host> host;
  std::shared_ptr<const DiskCache> cache;  // For costs and compiled kernels. May be null.
  std::vector<Op> ops;                     // By node.
  std::vector<c10::Device> devices;        // The CPU, then every other device in the graph.
  // By value: it may keep whatever strides it comes with, as it would in eager, until an op needs
  // the graph's. Nothing writes to its storage, addresses it directly, or returns a view of it.
  std::vector<bool> may_keep_strides;
  c10::Device planned;  // The one whose memory is planned.
};

}  // namespace lowtide
