// Plans an exported graph for the least memory, and trains it for five steps on one batch.
//
//   train model.onnx batch.safetensors planned.onnx

#include <c10/core/GradMode.h>

#include <iostream>

#include "orttraining/programs/reoptimize.h"
#include "orttraining/programs/saved_model.h"

int main(int count, char** arguments) try {
  if (count != 4) {
    std::cerr << "usage: train MODEL BATCH PLANNED\n";
    return 2;
  }
  const lowtide::Reoptimized planned = lowtide::reoptimize(
      lowtide::load_graph(arguments[1]), {}, {.kind = lowtide::MemoryBudget::Kind::kMin});
  std::cout << "peak " << planned.predicted_peak << " of " << planned.unoptimized_peak << '\n';
  lowtide::save_graph(arguments[3], planned.saved);

  lowtide::SavedModel model(arguments[3]);
  model.feed(lowtide::read_tensors(arguments[2]));
  for (int step = 0; step < 5; ++step) {
    std::cout << "loss " << model.step().at("output_0").item<double>() << '\n';
    const c10::AutoGradMode no_grad(false);
    for (const at::Tensor& weight : model.parameters()) {
      if (weight.grad().defined()) weight.add_(weight.grad(), -0.1);
      weight.mutable_grad().reset();
    }
  }
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
