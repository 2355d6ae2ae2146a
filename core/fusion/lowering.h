#pragma once

#include <optional>
#include <span>
#include <string>
#include <vector>

#include "core/fusion/cuda_source.h"
#include "core/fusion/size_trace.h"
#include "core/ir/graph.h"

namespace lowtide::fusion {

// What differs between calls of one body.
struct CallSizes {
  Bindings symbols;
  std::vector<std::int64_t> strides;  // Those of each operand in turn.
  std::vector<bool> misaligned;       // By operand, as for plan_for_cuda().
};

// A body's loops at one set of sizes.
struct LoweredBody {
  LoopProgram program;
  std::vector<Layout> outputs;
  CudaPlan cuda;  // No launches on a CPU.
};

// One run of decompose(), lower_to_loops() and plan_for_cuda() under a SizeTrace. It serves all
// sizes at which they would decide alike. Once made, any number of threads may use it.
class Lowering {
 public:
  // A CPU has no multiprocessors. Throws Unfusable.
  Lowering(const Graph& body, const CallSizes& sizes, const CudaLimits& limits);

  // By launch. They are the same at all sizes that it serves.
  [[nodiscard]] const std::vector<std::string>& cuda_sources() const { return sources_; }

  // Exactly what lowering at these sizes gives, but for the sources, which are left empty. Nothing
  // if lowering would decide otherwise. The symbols have the names of the body that it was made of.
  [[nodiscard]] std::optional<LoweredBody> bind(const CallSizes& sizes) const;

 private:
  SizeTrace trace_;
  LoweredBody traced_;
  std::vector<std::string> sources_;
  std::vector<bool> misaligned_;
};

}  // namespace lowtide::fusion
