#include "core/schedule/schedule.h"

#include <string>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "core/schedule/simulate.h"

namespace lowtide {
namespace {

void verify_transfers(const Graph& graph, const Dataflow& flow, const Schedule& schedule) {
  if (schedule.transfers.size() > kMaxTransfers) {
    throw GraphError(concat("the schedule has more than ", kMaxTransfers, " transfers"));
  }
  const std::size_t turn = schedule.backward_begin;
  const std::size_t never = schedule.runs.size();
  std::vector<std::size_t> idle(graph.values.size());
  std::vector<std::size_t> needed(graph.values.size(), never);
  for (std::size_t at = 0; at < turn; ++at) {
    for (const ValueId storage : flow.reads[schedule.runs[at]]) idle[storage] = at + 1;
    for (const ValueId storage : flow.writes[schedule.runs[at]]) idle[storage] = at + 1;
  }
  for (std::size_t at = never; at-- > turn;) {
    for (const ValueId storage : flow.writes[schedule.runs[at]]) needed[storage] = never;
    for (const ValueId storage : flow.reads[schedule.runs[at]]) needed[storage] = at;
  }
  const std::vector<bool> offloadable = offloadable_storages(graph);
  std::vector<bool> moved(graph.values.size());
  for (const Transfer& transfer : schedule.transfers) {
    const ValueId storage = transfer.storage;
    if (storage < 0 || std::cmp_greater_equal(storage, graph.values.size())) {
      throw GraphError(concat("the schedule offloads value ", storage, ", which does not exist"));
    }
    const auto require = [&](bool condition, const char* fault) {
      if (condition) return;
      throw GraphError(concat("in the schedule, %", graph.values[storage].name, " ", fault));
    };
    require(offloadable[storage], "cannot be offloaded");
    require(needed[storage] != never, "is offloaded, but not stashed");
    require(!moved[storage], "is offloaded twice");
    require(idle[storage] <= transfer.store, "is stored while it is in use");
    require(transfer.store <= transfer.release && transfer.release <= turn,
            "must be released after it is stored, and in the forward call");
    require(turn <= transfer.fetch && transfer.fetch <= needed[storage],
            "must be fetched in backward, before it is read");
    moved[storage] = true;
  }
}

}  // namespace

Schedule captured_schedule(const Graph& graph) {
  Schedule schedule;
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    if (graph.is_view(n)) continue;
    schedule.runs.push_back(n);
    if (graph.nodes[n].phase == Phase::kForward) schedule.backward_begin = schedule.runs.size();
  }
  return schedule;
}

bool keeps_its_order(const Node& node) {
  return node.random || node.effect || is_collective(node.op) || node.op == ops::kExpect ||
         hands_over(node) || node.op == ops::kPythonBackward;
}

std::vector<bool> offloadable_storages(const Graph& graph) {
  const std::string device = planned_device(graph);
  std::vector<bool> offloadable(graph.values.size());
  for (ValueId v = 0; std::cmp_less(v, offloadable.size()); ++v) {
    const Value& value = graph.values[v];
    offloadable[v] = value.kind == ValueKind::kTensor && value.root == v && !graph.is_input(v) &&
                     value.device == device && graph.nodes[value.producer].phase == Phase::kForward;
  }
  for (const Output& output : graph.outputs) offloadable[graph.root(output.value)] = false;
  return offloadable;
}

void verify(const Graph& graph, const Schedule& schedule) {
  if (schedule.backward_begin > schedule.runs.size()) {
    throw GraphError("the schedule's backward begins past its end");
  }
  const Dataflow flow(graph);
  std::vector<bool> ran(graph.nodes.size());
  NodeId last_ordered = kNone;
  const auto require = [&](bool condition, NodeId n, const char* fault) {
    if (!condition) throw GraphError(concat("in the schedule, ", graph.describe(n), " ", fault));
  };
  for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
    const NodeId n = schedule.runs[at];
    if (n < 0 || std::cmp_greater_equal(n, graph.nodes.size())) {
      throw GraphError(concat("the schedule names node ", n, ", which does not exist"));
    }
    const Node& node = graph.nodes[n];
    require(!graph.is_view(n), n, "is a view");
    if (ran[n]) {
      require(flow.repeatable[n], n, "cannot be recomputed");
      continue;
    }
    require((node.phase == Phase::kForward) == (at < schedule.backward_begin), n,
            "first runs outside its phase");
    for (const ValueId storage : flow.reads[n]) {
      require(graph.is_input(storage) || ran[graph.values[storage].producer], n,
              "runs before one of its arguments");
    }
    for (const NodeId binder : flow.after[n])
      require(ran[binder], n, "runs before its size is known");
    if (keeps_its_order(node)) {
      require(n > last_ordered, n, "runs out of its captured order");
      last_ordered = n;
    }
    ran[n] = true;
  }
  for (NodeId n = 0; std::cmp_less(n, graph.nodes.size()); ++n) {
    require(ran[n] || graph.is_view(n), n, "never runs");
  }
  if (!schedule.transfers.empty()) verify_transfers(graph, flow, schedule);
}

}  // namespace lowtide
