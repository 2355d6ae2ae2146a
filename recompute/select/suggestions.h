#pragma once

#include <span>
#include <string>
#include <string_view>

#include "recompute/plans/plan.h"
#include "recompute/select/activations.h"
#include "recompute/select/candidates.h"

// What to tell a user whose id or rule matches nothing. Each result is the end of a sentence, such
// as `; the nearest ids are "Gelu+:1:-1", "Add+:1:-1"`.
namespace lowtide {

std::string suggest_ids(std::span<const Candidate> candidates, std::string_view id);
std::string suggest_names(const Activations& activations, std::span<const Candidate> candidates,
                          const Rule& rule);

}  // namespace lowtide
