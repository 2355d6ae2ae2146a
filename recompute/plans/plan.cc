#include "recompute/plans/plan.h"

#include <array>
#include <cerrno>
#include <filesystem>
#include <fstream>
#include <system_error>
#include <utility>

#include "recompute/ort/ort_form.h"
#include "recompute/plans/json_reader.h"
#include "recompute/plans/plan_source.h"
#include "recompute/plans/rule_form.h"

namespace lowtide {
namespace {

bool looks_like_json(std::string_view text) {
  text = trim(text);
  return text.starts_with('[') || text.starts_with('{') || text.starts_with('"') ||
         text.starts_with("//") || text.starts_with("/*");
}

// Judges a string that names no file. A bare word is more likely a mistyped path than a plan.
bool looks_like_plan_text(std::string_view text) {
  if (text.ends_with(".json")) return false;
  if (looks_like_json(text) || text.find_first_not_of(", ") == std::string_view::npos) return true;
  if (text.find_first_of("[{") != std::string_view::npos) return true;
  return text.find_first_of("/\\") == std::string_view::npos &&
         text.find_first_of("+:") != std::string_view::npos;
}

Plan read_either_json_form(const PlanSource& source) {
  const JsonValue root = read_json(source);
  if (const auto* entries = root.get_if<JsonValue::Array>()) return read_ort_form(source, *entries);
  if (root.get_if<std::string>() != nullptr) return read_ort_form(source, {root});
  return read_rule_form(source, root);
}

Plan read_plan(const PlanSource& source) {
  Plan plan =
      looks_like_json(source.text()) ? read_either_json_form(source) : read_inline_form(source);
  plan.source = source.name();
  return plan;
}

// Stops just past the size limit, so that an endless file is refused too.
std::string read_bytes(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  std::string bytes;
  std::array<char, 1 << 16> block{};
  while (file && bytes.size() <= kMaxPlanBytes) {
    file.read(block.data(), block.size());
    bytes.append(block.data(), static_cast<std::size_t>(file.gcount()));
  }
  if (!file.is_open() || file.bad()) {
    const std::string reason = std::generic_category().message(errno);
    throw PlanError(path, 0, 0, "cannot read the plan file: " + reason);
  }
  return bytes;
}

}  // namespace

PlanError::PlanError(std::string file, int line, int column, std::string cause)
    : Error(concat(file, line > 0 ? concat(':', line, ':', column) : "", ": ", cause)),
      file_(std::move(file)),
      line_(line),
      column_(column),
      cause_(std::move(cause)) {}

Plan read_plan_file(const std::string& path) {
  const PlanSource source(read_bytes(path), path);
  if (trim(source.text()).empty()) {
    source.fail(0, "the file is empty; a plan that recomputes nothing is []");
  }
  return read_plan(source);
}

Plan parse_plan(std::string_view bytes, const std::string& source_name) {
  return read_plan(PlanSource(bytes, source_name));
}

Plan load_plan(const std::string& path_or_text) {
  const std::string trimmed(trim(path_or_text));
  std::error_code ignored;
  if (std::filesystem::exists(path_or_text, ignored)) return read_plan_file(path_or_text);
  if (std::filesystem::exists(trimmed, ignored) || !looks_like_plan_text(trimmed)) {
    return read_plan_file(trimmed);
  }
  return parse_plan(path_or_text, "<plan>");
}

std::string to_json(const Plan& plan) {
  return plan.clusters.empty() ? write_rule_form(plan) : write_ort_form(plan);
}

}  // namespace lowtide
