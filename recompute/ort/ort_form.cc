#include "recompute/ort/ort_form.h"

#include <charconv>
#include <nlohmann/json.hpp>
#include <unordered_map>
#include <utility>

namespace lowtide {
namespace {

// A plan may repeat one slip a million times.
constexpr std::size_t kMaxEntryWarnings = 16;

class EntryReader {
 public:
  explicit EntryReader(const PlanSource& source) : source_(source) {}

  // `entry` holds any number of requests, and starts at `offset` in the source.
  void read(std::string_view entry, std::size_t offset) {
    entry_ = entry;
    offset_ = offset;
    for (std::string_view piece : split(entry, ",\r\n")) {
      if (!piece.empty()) add(request(piece));
    }
  }

  Plan finish() { return std::move(plan_); }

 private:
  [[noreturn]] void fail(std::string_view where, std::string cause) const {
    source_.fail(offset_ + static_cast<std::size_t>(where.data() - entry_.data()),
                 std::move(cause));
  }

  ClusterRequest request(std::string_view piece) {
    const std::vector<std::string_view> fields = split(piece, ":");
    if (fields.size() != 3) {
      fail(piece, concat("expected the 3 fields id:strategy:count, as in \"BiasGelu+:1:-1\", but ",
                         in_quotes(piece), " has ", fields.size()));
    }
    std::string id = normal_id(fields[0]);
    if (id.empty()) fail(piece, concat("the id is missing from ", in_quotes(piece)));
    const std::int64_t strategy = number(fields[1], "strategy");
    if (strategy < 0 || strategy > static_cast<int>(Strategy::kCompromise)) {
      fail(fields[1], concat("the strategy must be 0 (off), 1 (recompute) or 2 (recompute with "
                             "compromise), not ",
                             strategy));
    }
    const std::int64_t count = number(fields[2], "count");
    if (count < ClusterRequest::kAll) {
      fail(fields[2], concat("the count must be -1 (all), 0 or more, not ", count));
    }
    return {std::move(id), static_cast<Strategy>(strategy), count};
  }

  // ONNX Runtime reads the digits that a field starts with and ignores the rest.
  std::int64_t number(std::string_view field, std::string_view name) {
    const char* end = field.data() + field.size();
    std::int64_t value = 0;
    const auto [rest, error] =
        std::from_chars(field.data() + (field.starts_with('+') ? 1 : 0), end, value);
    if (error == std::errc::result_out_of_range) {
      fail(field, concat("the ", name, " ", in_quotes(field), " does not fit in 64 bits"));
    }
    if (error != std::errc()) {
      fail(field, concat("the ", name, " must be an integer, not ", in_quotes(field)));
    }
    if (rest != end && plan_.warnings.size() < kMaxEntryWarnings) {
      plan_.warnings.push_back(
          concat(source_.name(), ": the ", name, " ", in_quotes(field), " is read as ", value));
    }
    return value;
  }

  // The last request for an id wins, whatever its strategy.
  void add(ClusterRequest request) {
    const auto [place, is_new] = places_.try_emplace(request.id, plan_.clusters.size());
    if (is_new) plan_.clusters.emplace_back();
    plan_.clusters[place->second] = std::move(request);
  }

  const PlanSource& source_;
  std::string_view entry_;
  std::size_t offset_ = 0;
  Plan plan_{.is_ort_form = true};
  std::unordered_map<std::string, std::size_t> places_;
};

}  // namespace

std::string ClusterRequest::text() const {
  return concat(id, ':', static_cast<int>(strategy), ':', count);
}

std::string normal_id(std::string_view id) {
  std::string normal;
  for (std::string_view name : split(id, "+")) {
    if (!name.empty()) normal.append(name).push_back('+');
  }
  return normal;
}

Plan read_inline_form(const PlanSource& source) {
  EntryReader reader(source);
  reader.read(source.text(), 0);
  return reader.finish();
}

Plan read_ort_form(const PlanSource& source, const JsonValue::Array& entries) {
  EntryReader reader(source);
  for (const JsonValue& entry : entries) {
    const auto* text = entry.get_if<std::string>();
    if (text == nullptr) {
      const bool is_rule = entry.get_if<JsonValue::Object>() != nullptr;
      source.fail(entry.offset,
                  concat("expected a string such as \"BiasGelu+:1:-1\", not ", entry.kind(),
                         is_rule ? R"(; rules go in {"version": 1, "rules": [...]})" : ""));
    }
    reader.read(*text, entry.offset + 1);
  }
  return reader.finish();
}

std::string write_ort_form(const Plan& plan) {
  auto entries = nlohmann::json::array();
  for (const ClusterRequest& request : plan.clusters) entries.push_back(request.text());
  return entries.dump(2) + '\n';
}

}  // namespace lowtide
