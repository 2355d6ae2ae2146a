#pragma once

#include "core/onnx/restore.h"
#include "core/onnx/saved_graph.h"
#include "core/text/graph_text.h"

namespace lowtide {

// All that lowtide-run does with a file before it runs an op, and the writing of both forms.
inline void exercise(const SavedGraph& saved) {
  to_text(saved);
  to_onnx(saved);
  const Restored restored = restore(saved.graph, saved.decisions);
  simulate(restored.graph, lower(restored.graph, restored.schedule), restored.sizes, restored.usage,
           restored.scratch);
}

}  // namespace lowtide
