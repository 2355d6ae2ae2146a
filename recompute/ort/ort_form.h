#pragma once

#include <string>
#include <string_view>

#include "recompute/plans/json_reader.h"
#include "recompute/plans/plan.h"
#include "recompute/plans/plan_source.h"

// ONNX Runtime's form of a plan: "id:strategy:count" entries, inline or in a JSON list.
namespace lowtide {

Plan read_inline_form(const PlanSource& source);
Plan read_ort_form(const PlanSource& source, const JsonValue::Array& entries);
std::string write_ort_form(const Plan& plan);

// `id` as the plan table spells it: no spaces, and a "+" after each name. Empty if it has no name.
std::string normal_id(std::string_view id);

}  // namespace lowtide
