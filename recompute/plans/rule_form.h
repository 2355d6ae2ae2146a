#pragma once

#include <string>

#include "recompute/plans/json_reader.h"
#include "recompute/plans/plan.h"
#include "recompute/plans/plan_source.h"

// Lowtide's own form of a plan. configs/plan.schema.json describes the same thing for editors.
namespace lowtide {

Plan read_rule_form(const PlanSource& source, const JsonValue& root);
std::string write_rule_form(const Plan& plan);

// One line of JSON.
std::string rule_text(const Rule& rule);

}  // namespace lowtide
