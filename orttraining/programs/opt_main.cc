#include <iostream>
#include <map>

#include "orttraining/programs/command_line.h"
#include "orttraining/programs/reoptimize.h"

namespace lowtide {
namespace {

struct OptOptions {
  std::string graph, output, budget, plan, passes;
  int level = 0;
  bool exact = false, apply = false;
};

void add_options(CLI::App& app, OptOptions& options) {
  app.option_defaults()->take_last();
  app.add_option("GRAPH", options.graph, "A training graph, as ONNX or text")
      ->type_name("")
      ->required();
  app.add_option("-o,--output", options.output, "Write ONNX, or text if OUT ends in .txt")
      ->type_name("OUT");
  app.add_option("--budget", options.budget, "The step memory to fit: 12GiB, 40% or min")
      ->type_name("SIZE");
  app.add_option("--plan", options.plan, "A JSON plan, in ONNX Runtime's form or Lowtide's")
      ->type_name("FILE");
  app.add_option("--level", options.level, "1: layerwise; 2: layerwise with compromise")
      ->type_name("N")
      ->check(CLI::Range(0, kMaxLevel).description(""));
  app.add_flag("--exact", options.exact, "Allow only what changes no rounding");
  app.add_option("--passes", options.passes,
                 "Run only these of rewrite, chunk and fuse; '' for none")
      ->type_name("NAMES");
  app.add_flag("--apply", options.apply, "Write the graph as its records leave it");
}

MemoryBudget budget_of(const std::string& text) {
  const std::optional<MemoryBudget> budget = parse_budget(text);
  if (budget && budget->kind != MemoryBudget::Kind::kAuto) return *budget;
  throw CLI::ValidationError(
      concat("--budget takes a size (12GiB), a share (40%) or min, not '", text, "'"));
}

std::set<std::string, std::less<>> passes_left_out(const std::vector<std::string>& chosen) {
  const std::set<std::string, std::less<>> all{"rewrite", "chunk", "fuse"};
  auto rest = all;
  for (const std::string& name : chosen) {
    if (!all.contains(name))
      throw CLI::ValidationError(
          concat("there is no pass '", name, "'; choose from rewrite, chunk and fuse"));
    rest.erase(name);
  }
  return rest;
}

void optimize_file(const CLI::App& app, const OptOptions& given) {
  const auto has = [&](const char* name) { return app.count(name) > 0; };
  PipelineOptions options;
  options.exact = given.exact;
  options.recompute.level = given.level;
  if (has("--plan")) options.recompute.plan = load_plan(given.plan);
  if (has("--passes")) options.without = passes_left_out(comma_separated(given.passes));
  const MemoryBudget budget = has("--budget") ? budget_of(given.budget) : MemoryBudget();

  Reoptimized result = reoptimize(load_graph(given.graph), options, budget);
  for (const std::string& warning : result.warnings) std::cerr << "warning: " << warning << '\n';
  std::map<std::string, int> counts;
  for (const Record& record : result.saved.decisions.records) ++counts[record.action];
  if (given.apply) {
    result.saved.graph = std::move(result.optimized);
    result.saved.decisions.records.clear();
  }
  if (has("--output")) save_graph(given.output, std::move(result.saved));

  std::cout << format_plan_table(result.table) << '\n';
  for (const auto& [action, count] : counts) std::cout << action << " records: " << count << '\n';
  std::cout << "unoptimized peak: " << peak_text(result.unoptimized_peak)
            << "\npredicted peak: " << peak_text(result.predicted_peak) << '\n';
}

}  // namespace
}  // namespace lowtide

int main(int count, char** arguments) {
  CLI::App app(
      "Optimizes a training graph and prints its plan table.\n"
      "The new records and schedule replace those that the file had.",
      "lowtide-opt");
  lowtide::OptOptions options;
  lowtide::add_options(app, options);
  return lowtide::run_command(app, count, arguments, [&] { lowtide::optimize_file(app, options); });
}
