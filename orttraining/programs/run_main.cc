#include <ATen/Context.h>
#include <c10/core/GradMode.h>

#include <cmath>
#include <iostream>
#include <limits>

#include "core/io/files.h"
#include "orttraining/executor/stopwatch.h"
#include "orttraining/profiler/allocation_meter.h"
#include "orttraining/programs/command_line.h"
#include "orttraining/programs/saved_model.h"

namespace lowtide {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();

struct RunOptions {
  std::string graph, output, providers, layer_assignment;
  std::vector<std::string> batches;
  std::int64_t steps = 0;  // Zero for one per batch.
  std::int64_t seed = 0;
  double rate = 0;
  bool no_records = false;
};

void add_options(CLI::App& app, RunOptions& options) {
  app.add_option("GRAPH", options.graph, "A saved graph")->type_name("")->required();
  app.add_option("INPUTS", options.batches,
                 "Safetensors files, each of one batch; the steps take them in turn")
      ->type_name("");
  app.option_defaults()->take_last();
  app.add_option("--steps", options.steps, "How many steps to run (default: one per batch)")
      ->type_name("N")
      ->check(CLI::Range(std::int64_t{1}, kLargest).description(""));
  app.add_option("--lr", options.rate,
                 "After each step, subtract RATE times each parameter's gradient")
      ->type_name("RATE");
  app.add_option("--seed", options.seed, "As for torch.manual_seed (default: 0)")
      ->type_name("N")
      ->check(CLI::Range(std::int64_t{0}, kLargest).description(""));
  app.add_option("-o,--output", options.output,
                 "Write the last outputs, inputs, weights and gradients")
      ->type_name("FILE");
  app.add_flag("--no-records", options.no_records,
               "Skip every record but the assignment to providers");
  app.add_option("--providers", options.providers,
                 "Assign the nodes anew, to devices such as cuda:0,cpu")
      ->type_name("DEVICES");
  app.add_option("--layer-assignment", options.layer_assignment,
                 "Rules for that, such as 'gpu(encoder); cpu(head)'")
      ->type_name("RULES");
}

void print_notices(SavedModel& model) {
  for (const std::string& notice : model.take_notices()) std::cout << notice << '\n';
}

NamedTensors timed_step(SavedModel& model, std::int64_t number) {
  for (const auto& [name, input] : model.inputs()) input.mutable_grad().reset();
  const AllocationMeter meter(model.device());
  const Stopwatch watch(model.device());
  NamedTensors outputs = model.step();
  const double seconds = watch.seconds();
  const Bytes peak = meter.peak_bytes();
  std::cout << "step " << number << ':';
  for (const auto& [name, output] : outputs) {
    if (output.numel() != 1 || output.is_complex()) continue;
    std::cout << ' ' << name << " = " << output.item().toDouble() << ',';
  }
  std::cout << " peak " << peak_text(peak) << ", " << seconds * 1e3 << " ms\n" << std::flush;
  return outputs;
}

void descend(const SavedModel& model, double rate) {
  const c10::AutoGradMode no_grad(false);
  for (const at::Tensor& weight : model.parameters()) {
    if (weight.grad().defined()) weight.add_(weight.grad(), -rate);
  }
}

void train(const CLI::App& app, const RunOptions& options) {
  if (!std::isfinite(options.rate)) throw CLI::ValidationError("--lr takes a finite number");
  const std::vector<std::string>& batches = options.batches;
  const std::int64_t steps =
      options.steps > 0 ? options.steps : std::max<std::int64_t>(1, std::ssize(batches));
  const bool writes = app.count("--output") > 0;
  if (writes) const AtomicFile can_be_written(options.output);

  SavedModel model(options.graph, {.records = !options.no_records,
                                   .providers = comma_separated(options.providers),
                                   .layer_assignment = options.layer_assignment});
  at::manual_seed(options.seed);
  NamedTensors results;
  for (std::int64_t step = 0; step < steps; ++step) {
    if (step == 0 || batches.size() > 1) {
      model.feed(batches.empty() ? NamedTensors() : read_tensors(batches[step % batches.size()]));
      print_notices(model);
    }
    if (step == 0) std::cout << "predicted peak: " << peak_text(model.predicted_peak()) << '\n';
    results.clear();
    results = timed_step(model, step + 1);
    print_notices(model);
    if (options.rate != 0) descend(model, options.rate);
  }
  if (!writes) return;
  for (const auto& [name, input] : model.inputs()) {
    results.emplace(name, input);
    if (input.grad().defined()) results.emplace(name + ".grad", input.grad());
  }
  write_tensors(options.output, results);
}

// LibTorch's messages carry a C++ stack trace.
void train_or_explain(const CLI::App& app, const RunOptions& options) {
  try {
    train(app, options);
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

}  // namespace
}  // namespace lowtide

int main(int count, char** arguments) {
  CLI::App app("Runs training steps of a saved graph, with its records and schedule replayed.",
               "lowtide-run");
  lowtide::RunOptions options;
  lowtide::add_options(app, options);
  return lowtide::run_command(app, count, arguments,
                              [&] { lowtide::train_or_explain(app, options); });
}
