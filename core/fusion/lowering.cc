#include "core/fusion/lowering.h"

#include <utility>

#include "core/fusion/decompose.h"

namespace lowtide::fusion {
namespace {

// It must reach every Size in a LoweredBody.
template <typename Visit>
void for_each_size(LoweredBody& body, const Visit& visit) {
  const auto visit_all = [&](auto& sizes) {
    for (Size& size : sizes) visit(size);
  };
  const auto visit_access = [&](Access& access) {
    visit(access.offset);
    visit_all(access.strides);
  };
  visit_all(body.program.scratch);
  for (Loop& loop : body.program.loops) {
    visit_all(loop.extents);
    for (Instruction& instruction : loop.instructions) {
      visit_access(instruction.access);
      visit(instruction.value.bits);
    }
    for (Store& store : loop.stores) visit_access(store.access);
  }
  for (Layout& layout : body.outputs) {
    visit_all(layout.shape);
    visit_all(layout.strides);
  }
  visit(body.cuda.partial_sums);
  for (CudaLaunch& launch : body.cuda.launches) {
    visit_all(launch.grid);
    for (Size* size :
         {&launch.shared_bytes, &launch.moved, &launch.moved_narrowly, &launch.needed}) {
      visit(*size);
    }
    for (CudaLaunch::Word& word : launch.words) visit(word.value);
  }
}

}  // namespace

Lowering::Lowering(const Graph& body, const CallSizes& sizes, const CudaLimits& limits)
    : misaligned_(sizes.misaligned) {
  std::vector<Sizes> strides;
  std::size_t next = 0;
  for (const Input& input : body.inputs) {
    for (Size& stride : strides.emplace_back(body.values[input.value].shape.size())) {
      stride = trace_.argument(sizes.strides.at(next++));
    }
  }
  Formula formula = decompose(body, whole_body(body), Evaluator(sizes.symbols, &trace_), strides);
  traced_.program = lower_to_loops(formula);
  traced_.outputs = std::move(formula.outputs);
  if (limits.multiprocessors == 0) return;
  traced_.cuda = plan_for_cuda(traced_.program, misaligned_, limits);
  for (CudaLaunch& launch : traced_.cuda.launches) {
    sources_.push_back(std::exchange(launch.source, {}));
  }
}

std::optional<LoweredBody> Lowering::bind(const CallSizes& sizes) const {
  if (sizes.misaligned != misaligned_) return std::nullopt;
  const std::optional<SizeTrace::Values> values = trace_.replay(sizes.symbols, sizes.strides);
  if (!values) return std::nullopt;
  LoweredBody bound = traced_;
  for_each_size(bound, [&](Size& size) { size = values->of(size); });
  return bound;
}

}  // namespace lowtide::fusion
