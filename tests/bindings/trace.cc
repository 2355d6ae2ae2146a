#include "tests/bindings/trace.h"

#include <algorithm>
#include <utility>

#include "recompute/budget/budget_planner.h"
#include "recompute/budget/frontier.h"

namespace lowtide::budget {
namespace {

Problem to_problem(const Trace& trace) {
  if (!std::ranges::is_sorted(trace.nodes, {}, &TraceNode::backward)) {
    throw Error("the trace has a forward node after a backward one");
  }
  std::vector<bool> is_input(trace.bytes.size());
  const auto buffers_of = [&](std::vector<int> storages) {
    for (const int storage : storages) {
      if (storage < 0 || storage >= std::ssize(trace.bytes)) {
        throw Error(concat("the trace names value ", storage, ", which does not exist"));
      }
    }
    std::erase_if(storages, [&](int storage) { return is_input[storage]; });
    std::ranges::sort(storages);
    storages.erase(std::unique(storages.begin(), storages.end()), storages.end());
    return storages;
  };
  for (const int input : buffers_of(trace.inputs)) is_input[input] = true;

  Problem problem;
  for (const Bytes bytes : trace.bytes) problem.buffers.push_back({.bytes = bytes});
  problem.turn = static_cast<TaskId>(std::ranges::count(trace.nodes, false, &TraceNode::backward));
  problem.tasks.resize(trace.nodes.size() + 2);
  std::vector<TaskId> last_random;
  for (int n = 0; n < std::ssize(trace.nodes); ++n) {
    const TraceNode& node = trace.nodes[n];
    const TaskId t = node.backward ? n + 1 : n;
    problem.tasks[t] = {.reads = buffers_of(node.reads),
                        .writes = buffers_of(node.writes),
                        .seconds = node.seconds,
                        .scratch = node.scratch,
                        .repeatable = !node.backward};
    if (node.random) problem.tasks[t].after = std::exchange(last_random, {t});
  }
  problem.tasks.back().reads = buffers_of(trace.outputs);
  return problem;
}

}  // namespace

TracePlan plan_trace(const Trace& trace, std::optional<Bytes> budget, std::function<void()> poll) {
  const Problem problem = to_problem(trace);
  Frontier frontier(problem, {}, std::move(poll));
  const Solution* solution = budget ? frontier.fit(*budget) : &frontier.smallest();
  if (solution == nullptr) {
    const Bytes minimum = frontier.smallest().peak;
    throw BudgetError(*budget, minimum, "");
  }
  TracePlan plan{.peak = solution->peak};
  for (const TaskId t : solution->sequence) {
    if (t != problem.turn && t + 1 != std::ssize(problem.tasks)) {
      plan.schedule.push_back(t < problem.turn ? t : t - 1);
    }
  }
  return plan;
}

}  // namespace lowtide::budget
