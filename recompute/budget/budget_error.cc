#include "recompute/budget/budget_error.h"

#include <algorithm>
#include <iomanip>

#include "core/strings.h"

namespace lowtide {
namespace {

constexpr std::size_t kTensorsNamed = 5;

// "aten.mm.default in lm_head, backward (model.py:41)"
std::string origin_text(const Graph& graph, NodeId n) {
  const Node& node = graph.nodes[n];
  std::string text =
      node.op == ops::kPython || node.op == ops::kPythonBackward ? node.origin : node.op;
  if (!graph.module_path(n).empty()) text += " in " + graph.module_path(n);
  if (node.phase == Phase::kBackward) text += ", backward";
  if (!node.location.empty()) text += concat(" (", node.location, ')');
  return text;
}

std::string type_text(const Value& value, const Bindings& sizes) {
  if (value.kind == ValueKind::kContext) return "saved tensors";
  std::string text;
  for (const Expr& size : value.shape) {
    text += concat(text.empty() ? "" : ", ", size.evaluate_integer(sizes));
  }
  return concat(value.dtype, '[', text, ']');
}

}  // namespace

BudgetError::BudgetError(Bytes budget, Bytes minimum, const std::string& cause)
    : Error(concat("a memory budget of ", size_text(budget),
                   " is too small: this step needs at least ", size_text(minimum), " (", minimum,
                   " bytes).", cause)),
      minimum_bytes_(minimum),
      cause_(std::make_shared<std::string>(cause)) {}

std::string describe_peak(const Graph& graph, const Program& program, const Bindings& sizes,
                          const Usage& usage, const std::vector<Bytes>& scratch) {
  const MemoryForecast memory = simulate(graph, program, sizes, usage, scratch);
  const std::vector<Bytes> bytes = storage_bytes(graph, sizes);
  std::string text;
  const auto add_row = [&](Bytes size, const std::string& what) {
    text += concat('\n', std::setw(12), size_text(size), "  ", what);
  };
  Bytes rest = 0;
  for (std::size_t i = 0; i < memory.live_at_peak.size(); ++i) {
    const ValueId id = memory.live_at_peak[i];
    if (i >= kTensorsNamed) {
      rest += bytes[id];
      continue;
    }
    const Value& value = graph.values[id];
    const auto input = std::ranges::find(graph.inputs, id, &Input::value);
    add_row(bytes[id],
            concat(type_text(value, sizes), input != graph.inputs.end()
                                                ? concat(", a copy of ", input->label)
                                                : " from " + origin_text(graph, value.producer)));
  }
  if (rest > 0) {
    const std::size_t count = memory.live_at_peak.size() - kTensorsNamed;
    add_row(rest, concat(count, count == 1 ? " other tensor" : " other tensors"));
  }
  if (memory.peak_step >= 0 && !scratch.empty()) {
    const NodeId n = program.steps[memory.peak_step].node;
    if (scratch[n] > 0) add_row(scratch[n], "workspace of " + origin_text(graph, n));
  }
  return text.empty() ? text : " At that peak it holds:" + text;
}

}  // namespace lowtide
