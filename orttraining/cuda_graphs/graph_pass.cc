#include "orttraining/cuda_graphs/graph_pass.h"

#include <utility>

#include "orttraining/cuda_graphs/step_graphs.h"
#include "orttraining/executor/frame.h"

namespace lowtide {

GraphPass::GraphPass(StepGraphs* graphs, Frame& frame, const std::vector<bool>* selection)
    : graphs_(graphs),
      frame_(frame),
      stretches_(graphs == nullptr ? nullptr : graphs->stretches(selection)) {
  if (stretches_ == nullptr) return;
  states_.resize(stretches_->all.size());
  for (const Stretch& stretch : stretches_->all) {
    for (const SlotId slot : stretch.inputs) frame.expect_read(slot);
  }
}

bool GraphPass::take(int step, const std::vector<bool>* done) {
  const int index = stretches_->replaced_by[step];
  if (index == kNone) return false;
  if (states_[index] == State::kUnreached) {
    states_[index] = replay(index, step, done) ? State::kReplayed : State::kRunByKernels;
  }
  if (states_[index] == State::kRunByKernels) return false;
  for (const SlotId slot : graphs_->program().steps[step].reads) frame_.read(slot);
  return true;
}

bool GraphPass::replay(int index, int step, const std::vector<bool>* done) {
  const Stretch& stretch = stretches_->all[index];
  bool is_ready = step == stretch.first;
  std::vector<at::Tensor> inputs;
  for (const SlotId slot : stretch.inputs) {
    const int maker = graphs_->program().slots[slot].step;
    is_ready = is_ready && (done == nullptr || maker == kNone || (*done)[maker]);
    c10::IValue value = frame_.read(slot);
    inputs.push_back(value.isTensor() ? std::move(value).toTensor() : at::Tensor());
  }
  auto outputs = is_ready ? graphs_->run(stretch, inputs) : std::nullopt;
  if (!outputs) return false;
  for (std::size_t k = 0; k < outputs->size(); ++k) {
    at::Tensor& output = (*outputs)[k];
    if (output.defined()) frame_.receive(stretch.outputs[k].slot, std::move(output));
  }
  return true;
}

}  // namespace lowtide
