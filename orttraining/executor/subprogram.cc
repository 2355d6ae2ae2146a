#include "orttraining/executor/subprogram.h"

#include <utility>

#include "orttraining/executor/frame.h"

namespace lowtide {

Subprogram::Subprogram(Graph body, const std::shared_ptr<const DiskCache>& cache, bool exact)
    : executable_(std::move(body), nullptr, cache, exact),
      program_(lower(executable_.graph, captured_schedule(executable_.graph))) {}

std::vector<c10::IValue> Subprogram::run(std::span<const c10::IValue> operands,
                                         const Bindings& symbols) const {
  CallState state{.symbols = symbols};
  Frame frame(executable_, program_, state);
  for (const Step& step : program_.steps) {
    for (const SlotId slot : step.reads) frame.expect_read(slot);
  }
  for (const SlotId slot : program_.outputs) frame.expect_read(slot);
  for (SlotId slot = 0; std::cmp_less(slot, operands.size()); ++slot) {
    frame.receive(slot, operands[slot]);
  }
  for (const Step& step : program_.steps) frame.run(step);
  std::vector<c10::IValue> results;
  results.reserve(program_.outputs.size());
  for (const SlotId slot : program_.outputs) results.push_back(frame.read(slot));
  return results;
}

}  // namespace lowtide
