#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "recompute/plans/plan_source.h"

namespace lowtide {

struct JsonMember;

// A JSON value that knows where it was written, which nlohmann::json does not.
struct JsonValue {
  using Array = std::vector<JsonValue>;
  using Object = std::vector<JsonMember>;  // In the text's order, with any repeated keys.

  std::variant<std::nullptr_t, bool, std::int64_t, double, std::string, Array, Object> data;
  std::size_t offset = 0;

  template <typename T>
  [[nodiscard]] const T* get_if() const {
    return std::get_if<T>(&data);
  }
  // "a string", "a list" and so on, for messages.
  [[nodiscard]] std::string_view kind() const;
};

struct JsonMember {
  std::string key;
  std::size_t offset = 0;  // Of the key.
  JsonValue value;
};

// Reads JSON that may have comments and trailing commas. Throws PlanError for bad syntax, nesting
// past kMaxPlanDepth, or an integer past 64 bits.
JsonValue read_json(const PlanSource& source);

}  // namespace lowtide
