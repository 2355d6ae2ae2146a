#include "recompute/budget/graph_problem.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "core/ir/dataflow.h"

namespace lowtide::budget {
namespace {

void add_once(std::vector<int>& ids, int id) {
  if (std::ranges::find(ids, id) == ids.end()) ids.push_back(id);
}

void sort_unique(std::vector<int>& ids) {
  std::ranges::sort(ids);
  ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
}

}  // namespace

class GraphProblem::Builder {
 public:
  Builder(GraphProblem& result, const Program& captured, const Bindings& sizes, const Usage& usage,
          const CostTable& costs, const std::vector<Demand>& demands, const Homes& homes)
      : result_(result),
        problem_(result.problem_),
        graph_(result.graph_),
        captured_(captured),
        usage_(usage),
        costs_(costs),
        demands_(demands),
        flow_(graph_),
        bytes_(storage_bytes(graph_, sizes)),
        selection_(select_backward(graph_, captured, usage.seeded)),
        running_(running_nodes(graph_, captured, selection_)),
        weights_(graph_.values.size()),
        is_away_(graph_.values.size()),
        task_of_(graph_.nodes.size(), kAbsent),
        buffer_of_(graph_.values.size(), kAbsent),
        snapshot_of_(graph_.values.size(), kAbsent) {
    for (std::size_t v = 0; v < homes.size(); ++v) is_away_[v] = homes[v] != Home::kDevice;
    for (int i = 0; std::cmp_less(i, graph_.inputs.size()); ++i) {
      is_away_[graph_.inputs[i].value] = usage.streams(i);
    }
  }

  void run() {
    for (const Input& input : graph_.inputs) {
      weights_[input.value] = input.kind == InputKind::kParameter;
    }
    const Schedule order = captured_schedule(graph_);
    for (std::size_t at = 0; at < order.backward_begin; ++at) add_node(order.runs[at]);
    problem_.turn = add_task({.scratch = bytes_between(graph_, bytes_, usage_)}, kNone);
    for (std::size_t at = order.backward_begin; at < order.runs.size(); ++at) {
      add_node(order.runs[at]);
    }
    for (std::size_t k = 0; k < graph_.outputs.size(); ++k) {
      hold_to_turn(graph_.root(graph_.outputs[k].value), usage_.held[k]);
    }
    for (std::size_t slot = 0; slot < captured_.slots.size(); ++slot) {
      const ValueId storage = graph_.root(captured_.slots[slot].value);
      if (selection_.spared[slot] && !is_demanded(storage)) hold_to_turn(storage, true);
    }
    sort_unique(problem_.tasks[problem_.turn].reads);
    sort_unique(end_.reads);
    add_task(std::move(end_), kNone);
    problem_.fixed = product_workspace();
  }

 private:
  // PyTorch may give every product the same 32 MiB for cuBLAS, which can dwarf a small step.
  [[nodiscard]] Bytes product_workspace() const {
    std::optional<Bytes> least;
    for (std::size_t n = 0; n < costs_.scratch.size(); ++n) {
      if (!running_[n] || graph_.nodes[n].op != "aten.mm.default") continue;
      least = std::min(least.value_or(INT64_MAX), costs_.scratch[n]);
    }
    return planned_device(graph_) == "cpu" ? 0 : least.value_or(0);
  }

  [[nodiscard]] bool is_demanded(ValueId storage) const {
    return buffer_of_[storage] != kAbsent && problem_.buffers[buffer_of_[storage]].recomputed;
  }

  TaskId add_task(Task task, NodeId node) {
    problem_.tasks.push_back(std::move(task));
    result_.nodes_.push_back(node);
    result_.unread_.resize(problem_.tasks.size());
    return static_cast<TaskId>(problem_.tasks.size()) - 1;
  }

  BufferId add_buffer(const Buffer& buffer) {
    problem_.buffers.push_back(buffer);
    return static_cast<BufferId>(problem_.buffers.size()) - 1;
  }

  void hold_to_turn(ValueId storage, bool to_end) {
    const BufferId buffer = buffer_of_[storage];
    if (buffer == kAbsent ||
        graph_.nodes[graph_.values[storage].producer].phase != Phase::kForward) {
      return;
    }
    problem_.tasks[problem_.turn].reads.push_back(buffer);
    if (to_end) problem_.buffers[buffer].held = true;
  }

  void add_node(NodeId n) {
    Task task;
    for (const NodeId binder : flow_.after[n]) add_once(task.after, task_of_[binder]);
    if (keeps_its_order(graph_.nodes[n])) {
      if (last_ordered_ != kAbsent) add_once(task.after, last_ordered_);
      last_ordered_ = static_cast<TaskId>(problem_.tasks.size());
    }
    std::vector<BufferId> unread;
    for (const ValueId storage : flow_.reads[n]) {
      if (graph_.is_input(storage)) continue;
      if (running_[n] && buffer_of_[storage] != kAbsent) {
        task.reads.push_back(buffer_of_[storage]);
        continue;
      }
      add_once(task.after, task_of_[graph_.values[storage].producer]);
      if (is_demanded(storage)) {
        unread.push_back(buffer_of_[storage]);
      } else {
        hold_to_turn(storage, false);
      }
    }
    if (running_[n]) describe_run(n, task);
    task_of_[n] = add_task(std::move(task), n);
    result_.unread_.back() = std::move(unread);
  }

  void describe_run(NodeId n, Task& task) {
    const Node& node = graph_.nodes[n];
    task.seconds = costs_.seconds[n];
    task.scratch = costs_.scratch.empty() ? 0 : costs_.scratch[n];
    if (node.phase == Phase::kBackward) task.scratch += usage_.beside;
    task.repeatable = flow_.repeatable[n];
    for (const auto* used : {&flow_.reads[n], &flow_.writes[n]}) {
      for (const ValueId storage : *used) task.scratch += is_away_[storage] ? bytes_[storage] : 0;
    }
    for (const ValueId storage : flow_.writes[n]) {
      if (graph_.root(storage) != storage) continue;
      const Demand demand = demands_.empty() ? Demand::kFree : demands_[storage];
      buffer_of_[storage] =
          add_buffer({.bytes = is_away_[storage] ? 0 : bytes_[storage],
                      .kept = is_kept(demand) || is_away_[storage],
                      .recomputed = demand == Demand::kRecompute && task.repeatable});
      task.writes.push_back(buffer_of_[storage]);
    }
    find_overwrites(node, task);
    if (node.op == ops::kPythonBackward) {
      for (const ValueId value : operands(node)) {
        const ValueId storage = graph_.root(value);
        if (buffer_of_[storage] != kAbsent && graph_.values[storage].kind == ValueKind::kTensor) {
          task.shields.push_back(buffer_of_[storage]);
        }
      }
    }
    if (node.op == ops::kGradient && usage_.stepping.covers(index_argument(node)) &&
        !usage_.streams(index_argument(node))) {
      for (const BufferId buffer : task.reads) {
        task.scratch += usage_.stepping.workspace_for(problem_.buffers[buffer].bytes);
      }
    }
    if (leaves_gradient(graph_, node, usage_)) {
      for (const BufferId buffer : task.reads) {
        end_.reads.push_back(buffer);
        problem_.buffers[buffer].kept = !problem_.buffers[buffer].recomputed;
      }
    }
    if (task.repeatable) add_snapshots(n, task);
  }

  void find_overwrites(const Node& node, Task& task) const {
    const auto add = [&](ValueId value) {
      const BufferId buffer = buffer_of_[graph_.root(value)];
      if (buffer != kAbsent) add_once(task.overwrites, buffer);
    };
    const std::vector<ValueId> read = operands(node);
    for (const Write& write : node.writes) add(write.target);
    for (const int position : reusable_operands(graph_, node)) add(read[position]);
    if (node.op == ops::kTangent && !read.empty() && !usage_.seeded[index_argument(node)]) {
      add(read.front());
    }
  }

  // What the runtime copies at the turn if this node runs again in backward.
  void add_snapshots(NodeId n, Task& task) {
    for (const ValueId storage : flow_.reads[n]) {
      const bool exposed =
          (graph_.is_input(storage) || flow_.returned[storage]) && !weights_[storage];
      const bool saved = graph_.nodes[flow_.readers[storage].back()].phase == Phase::kBackward;
      if (!exposed || saved || bytes_[storage] == 0 || bytes_[storage] > kSnapshotLimit) continue;
      if (snapshot_of_[storage] == kAbsent) {
        snapshot_of_[storage] = add_buffer({.bytes = bytes_[storage], .snapshot = true});
      }
      task.reads.push_back(snapshot_of_[storage]);
    }
  }

  GraphProblem& result_;
  Problem& problem_;
  const Graph& graph_;
  const Program& captured_;
  const Usage& usage_;
  const CostTable& costs_;
  const std::vector<Demand>& demands_;
  const Dataflow flow_;
  const std::vector<Bytes> bytes_;
  const BackwardSelection selection_;
  const std::vector<bool> running_;
  std::vector<bool> weights_, is_away_;            // By value.
  std::vector<TaskId> task_of_;                    // By node.
  std::vector<BufferId> buffer_of_, snapshot_of_;  // By value.
  TaskId last_ordered_ = kAbsent;
  Task end_;
};

GraphProblem::GraphProblem(const Graph& graph, const Program& captured, const Bindings& sizes,
                           const Usage& usage, const CostTable& costs,
                           const std::vector<Demand>& demands, const Homes& homes)
    : graph_(graph) {
  Builder(*this, captured, sizes, usage, costs, demands, homes).run();
  writers_.resize(problem_.buffers.size(), kAbsent);
  for (TaskId t = 0; t < std::ssize(problem_.tasks); ++t) {
    for (const BufferId b : problem_.tasks[t].writes) writers_[b] = t;
  }
}

// The demands hold for any usage, so a skipped node gets its repeats too. They are skipped with it.
Schedule GraphProblem::schedule(const Sequence& sequence) const {
  Schedule schedule;
  std::vector<bool> repeated(problem_.tasks.size());  // Since the turn.
  bool turned = false;
  for (const TaskId t : sequence) {
    if (t == problem_.turn) {
      schedule.backward_begin = schedule.runs.size();
      turned = true;
    }
    if (nodes_[t] == kNone) continue;
    std::vector<TaskId> group;
    for (std::vector<BufferId> wanted = unread_[t]; !wanted.empty();) {
      const BufferId buffer = wanted.back();
      wanted.pop_back();
      if (!problem_.buffers[buffer].recomputed || repeated[writers_[buffer]]) continue;
      repeated[writers_[buffer]] = true;
      group.push_back(writers_[buffer]);
      std::ranges::copy(problem_.tasks[group.back()].reads, std::back_inserter(wanted));
    }
    std::ranges::sort(group);
    for (const TaskId repeat : group) schedule.runs.push_back(nodes_[repeat]);
    schedule.runs.push_back(nodes_[t]);
    repeated[t] = turned;
  }
  return schedule;
}

std::vector<bool> running_nodes(const Graph& graph, const Program& captured,
                                const BackwardSelection& selection) {
  std::vector<bool> running(graph.nodes.size());
  for (std::size_t s = 0; s < captured.steps.size(); ++s) {
    const NodeId n = captured.steps[s].node;
    if (!graph.is_view(n)) running[n] = s < captured.backward_begin || selection.runs[s];
  }
  return running;
}

}  // namespace lowtide::budget
