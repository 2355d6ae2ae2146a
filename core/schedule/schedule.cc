#include "core/schedule/schedule.h"

#include <algorithm>
#include <set>
#include <string>
#include <utility>

#include "core/error.h"
#include "core/ir/dataflow.h"
#include "core/ops/op_traits.h"
#include "core/schedule/simulate.h"

namespace lowtide {
namespace {

class TransferCheck {
 public:
  TransferCheck(const Graph& graph, const Dataflow& flow, const Schedule& schedule)
      : graph_(graph),
        schedule_(schedule),
        offloadable_(offloadable_storages(graph)),
        uses_(graph.values.size()) {
    for (std::size_t at = 0; at < schedule.runs.size(); ++at) {
      for (const ValueId v : flow.reads[schedule.runs[at]]) uses_[v].push_back({at, true});
      for (const ValueId v : flow.writes[schedule.runs[at]]) uses_[v].push_back({at, false});
    }
  }

  void check(const Transfer& transfer) {
    const ValueId storage = transfer.storage;
    if (storage < 0 || std::cmp_greater_equal(storage, graph_.values.size())) {
      throw GraphError(concat("the schedule offloads value ", storage, ", which does not exist"));
    }
    const std::size_t turn = schedule_.backward_begin;
    require(transfer.store <= transfer.release, storage, "must be released after it is stored");
    require(transfer.store > turn || transfer.release <= turn, storage,
            "must be released in the pass that stores it");
    require(transfer.release <= transfer.fetch && transfer.fetch <= schedule_.runs.size(), storage,
            "must be fetched after it is released");
    const bool is_weight = graph_.is_input(storage) && graph_.root(storage) == storage;
    if (is_weight && schedule_.sends_gradient(transfer)) return check_send(transfer);
    require(is_weight || offloadable_[storage], storage, "cannot be offloaded");

    const std::vector<Use>& uses = uses_[storage];
    const auto next = std::ranges::lower_bound(uses, transfer.store, {}, &Use::run);
    require(is_weight || next != uses.begin(), storage, "is stored before it is made");
    require(next != uses.end() && next->reads, storage, "is offloaded, but not read again");
    require(transfer.fetch <= next->run, storage, "must be fetched before it is read");
    require(next->run < turn || turn <= transfer.fetch, storage,
            "must be fetched in the pass that reads it");
    require(awaited_.emplace(storage, next->run).second, storage, "is offloaded twice at once");
  }

 private:
  struct Use {
    std::size_t run;
    bool reads;
  };

  void check_send(const Transfer& transfer) {
    const Node* before =
        transfer.store == 0 ? nullptr : &graph_.nodes[schedule_.runs[transfer.store - 1]];
    require(before != nullptr && before->op == ops::kGradient && !operands(*before).empty() &&
                graph_.inputs[index_argument(*before)].value == transfer.storage,
            transfer.storage, "has its gradient sent before that is handed over");
    require(awaited_.emplace(transfer.storage, transfer.fetch).second, transfer.storage,
            "has its gradient sent twice");
  }

  void require(bool condition, ValueId storage, const char* fault) const {
    if (condition) return;
    throw GraphError(concat("in the schedule, %", graph_.values[storage].name, " ", fault));
  }

  const Graph& graph_;
  const Schedule& schedule_;
  std::vector<bool> offloadable_;
  std::vector<std::vector<Use>> uses_;  // By value.
  std::set<std::pair<ValueId, std::size_t>> awaited_;
};

void verify_transfers(const Graph& graph, const Dataflow& flow, const Schedule& schedule) {
  if (schedule.transfers.size() > kMaxTransfers) {
    throw GraphError(concat("the schedule has more than ", kMaxTransfers, " transfers"));
  }
  TransferCheck transfers(graph, flow, schedule);
  for (const Transfer& transfer : schedule.transfers) transfers.check(transfer);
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

Schedule without_streaming(const Graph& graph, Schedule schedule) {
  std::erase_if(schedule.transfers, [&](const Transfer& t) { return graph.is_input(t.storage); });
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
