#include <iostream>
#include <map>

#include "orttraining/programs/command_line.h"
#include "orttraining/programs/reoptimize.h"

namespace lowtide {
namespace {

MemoryBudget budget_of(const CommandLine& line) {
  if (!line.has("budget")) return {};
  const std::optional<MemoryBudget> budget = parse_budget(line.text("budget"));
  if (budget && budget->kind != MemoryBudget::Kind::kAuto) return *budget;
  throw UsageError(concat("--budget takes a size (12GiB), a share (40%) or min, not '",
                          line.text("budget"), "'"));
}

std::set<std::string, std::less<>> passes_left_out(const std::vector<std::string>& chosen) {
  const std::set<std::string, std::less<>> all{"rewrite", "chunk", "fuse"};
  auto rest = all;
  for (const std::string& name : chosen) {
    if (!all.contains(name))
      throw UsageError(
          concat("there is no pass '", name, "'; choose from rewrite, chunk and fuse"));
    rest.erase(name);
  }
  return rest;
}

void optimize_file(const CommandLine& line) {
  if (line.positional.size() != 1) throw UsageError("name one graph");
  PipelineOptions options{.exact = line.has("exact")};
  options.recompute.level = static_cast<int>(line.integer("level", 0, 0, kMaxLevel));
  if (line.has("plan")) options.recompute.plan = load_plan(line.text("plan"));
  if (line.has("passes")) options.without = passes_left_out(line.list("passes"));
  const MemoryBudget budget = budget_of(line);

  Reoptimized result = reoptimize(load_graph(line.positional.front()), options, budget);
  for (const std::string& warning : result.warnings) std::cerr << "warning: " << warning << '\n';
  std::map<std::string, int> counts;
  for (const Record& record : result.saved.decisions.records) ++counts[record.action];
  if (line.has("apply")) {
    result.saved.graph = std::move(result.optimized);
    result.saved.decisions.records.clear();
  }
  if (line.has("output")) save_graph(line.text("output"), std::move(result.saved));

  std::cout << format_plan_table(result.table) << '\n';
  for (const auto& [action, count] : counts) std::cout << action << " records: " << count << '\n';
  std::cout << "unoptimized peak: " << bytes_text(result.unoptimized_peak)
            << "\npredicted peak: " << bytes_text(result.predicted_peak) << '\n';
}

}  // namespace
}  // namespace lowtide

int main(int count, char** arguments) {
  return lowtide::run_command(
      {"lowtide-opt",
       "GRAPH [-o OUT] [options]",
       "Optimizes a training graph, given as ONNX or text, and prints its plan table.\n"
       "The new records and schedule replace those that the file had.",
       {{"output", "OUT", "write ONNX, or text if OUT ends in .txt", 'o'},
        {"budget", "SIZE", "the step memory to fit: 12GiB, 40% or min"},
        {"plan", "FILE", "a JSON plan, in ONNX Runtime's form or Lowtide's"},
        {"level", "N", "1: layerwise; 2: layerwise with compromise"},
        {"exact", "", "allow only what changes no rounding"},
        {"passes", "NAMES", "run only these of rewrite, chunk and fuse; '' for none"},
        {"apply", "", "write the graph as its records leave it"}},
       lowtide::optimize_file},
      {arguments, arguments + count});
}
