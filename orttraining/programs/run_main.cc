#include <ATen/Context.h>
#include <c10/core/GradMode.h>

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
  std::cout << " peak " << bytes_text(peak) << ", " << seconds * 1e3 << " ms\n" << std::flush;
  return outputs;
}

void descend(const SavedModel& model, double rate) {
  const c10::AutoGradMode no_grad(false);
  for (const at::Tensor& weight : model.parameters()) {
    if (weight.grad().defined()) weight.add_(weight.grad(), -rate);
  }
}

void train(const CommandLine& line) {
  if (line.positional.empty()) throw UsageError("name a graph");
  const std::vector<std::string> batches(line.positional.begin() + 1, line.positional.end());
  const std::int64_t steps =
      line.integer("steps", std::max<std::int64_t>(1, std::ssize(batches)), 1, kLargest);
  const std::int64_t seed = line.integer("seed", 0, 0, kLargest);
  const double rate = line.real("lr", 0);
  if (line.has("output")) const AtomicFile can_be_written(line.text("output"));

  SavedModel model(line.positional.front(), {.records = !line.has("no-records"),
                                             .providers = line.list("providers"),
                                             .layer_assignment = line.text("layer-assignment")});
  at::manual_seed(seed);
  NamedTensors results;
  for (std::int64_t step = 0; step < steps; ++step) {
    if (step == 0 || batches.size() > 1) {
      model.feed(batches.empty() ? NamedTensors() : read_tensors(batches[step % batches.size()]));
      print_notices(model);
    }
    if (step == 0) std::cout << "predicted peak: " << bytes_text(model.predicted_peak()) << '\n';
    results.clear();
    results = timed_step(model, step + 1);
    print_notices(model);
    if (rate != 0) descend(model, rate);
  }
  if (!line.has("output")) return;
  for (const auto& [name, input] : model.inputs()) {
    results.emplace(name, input);
    if (input.grad().defined()) results.emplace(name + ".grad", input.grad());
  }
  write_tensors(line.text("output"), results);
}

// LibTorch's messages carry a C++ stack trace.
void train_or_explain(const CommandLine& line) {
  try {
    train(line);
  } catch (const c10::Error& error) {
    throw Error(error.what_without_backtrace());
  }
}

}  // namespace
}  // namespace lowtide

int main(int count, char** arguments) {
  return lowtide::run_command(
      {"lowtide-run",
       "GRAPH [INPUTS.safetensors ...] [options]",
       "Runs training steps of a saved graph, with its records and schedule replayed.\n"
       "Each file of inputs is one batch, and the steps take them in turn.",
       {{"steps", "N", "how many steps to run (default: one per batch)"},
        {"lr", "RATE", "after each step, subtract RATE times each parameter's gradient"},
        {"seed", "N", "as for torch.manual_seed (default: 0)"},
        {"output", "FILE", "write the last outputs, inputs, weights and gradients", 'o'},
        {"no-records", "", "skip every record but the assignment to providers"},
        {"providers", "DEVICES", "assign the nodes anew, to devices such as cuda:0,cpu"},
        {"layer-assignment", "RULES", "rules for that, such as 'gpu(encoder); cpu(head)'"}},
       lowtide::train_or_explain},
      {arguments, arguments + count});
}
