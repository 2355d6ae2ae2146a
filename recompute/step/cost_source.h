#pragma once

#include "core/memory/link.h"
#include "core/schedule/measurement.h"
#include "recompute/step/variant.h"

namespace lowtide {

// Where a planner's costs come from. This class knows none, which leaves the assumed roofline's
// times and the workspaces that nodes declare. Subclasses measure ops, or read a saved graph's.
class CostSource {
 public:
  virtual ~CostSource() = default;

  // Nodes that are left out keep the roofline's time.
  virtual Measurements measure(const Variant& /*variant*/, const Bindings& /*sizes*/) { return {}; }
  // What a step holds beside its graph's tensors.
  virtual Bytes overhead(const Variant& /*variant*/) { return 0; }
  // The link to host memory as it is now. It may take `spare` bytes of the device to measure it.
  virtual Link link(Bytes /*spare*/, bool /*demanded*/) { return {}; }
  // Large blocks will lie in an arena, whose gaps count toward the peak.
  virtual bool has_arena() { return false; }
  // Called every few milliseconds of planning. It may throw, which leaves the planner usable.
  virtual void poll() {}
};

}  // namespace lowtide
