#pragma once

#include <string>

#include "core/schedule/schedule.h"
#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"

// Between a Schedule and the form that it has in a plan.
namespace lowtide {

// Sixteen hexadecimal digits that depend on the graph's ops and on how they are connected. Sizes,
// views, names and source locations play no part. It is the same on every platform.
std::string fingerprint(const Activations& activations);

PinnedSchedule pin(const Activations& activations, const Schedule& schedule);

// `plan` has a schedule with this graph's fingerprint. Throws PlanError if that is not valid.
Schedule unpin(const Activations& activations, const Plan& plan);

}  // namespace lowtide
