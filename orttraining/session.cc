#include "orttraining/session.h"

#include <utility>

#include "core/simplify.h"
#include "core/verifier.h"
#include "orttraining/autograd_glue.h"
#include "orttraining/call.h"
#include "recompute/saved_plan.h"

namespace lowtide {
namespace {

struct Pass {
  const char* name;
  void (*run)(Graph&);
};

Graph simplified(Graph graph) {
  for (const Pass& pass :
       {Pass{"remove_dead_nodes", remove_dead_nodes}, Pass{"mark_pointwise", mark_pointwise}}) {
    pass.run(graph);
    try {
      verify(graph);
    } catch (const GraphError& error) {
      throw GraphError(concat("after ", pass.name, ": ", error.what()));
    }
  }
  return graph;
}

bool parameters_have_gradients(const Graph& graph, const std::vector<c10::IValue>& inputs) {
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (graph.inputs[i].kind != InputKind::kParameter) continue;
    const at::Tensor& weight = inputs[i].toTensor();
    if (weight.requires_grad() && (!weight.is_leaf() || !weight.grad().defined())) return false;
  }
  return true;
}

}  // namespace

Session::Session(Graph graph, RecomputeOptions options, std::shared_ptr<Host> host)
    : executable_(std::make_shared<Executable>(simplified(std::move(graph)), std::move(host))),
      options_(std::move(options)),
      sizes_(complete_bindings(executable_->graph)),
      usage_(default_usage(executable_->graph)) {
  RecomputeResult result = optimize_memory(executable_->graph, options_, sizes_);
  schedule_ = std::move(result.schedule);
  warnings_ = std::move(result.warnings);
  program_ = std::make_shared<Program>(lower(executable_->graph, schedule_));
}

std::vector<at::Tensor> Session::forward(const std::vector<c10::IValue>& inputs) {
  auto call = std::make_unique<Call>(executable_, program_, inputs, bind_inputs(graph(), inputs));
  {
    const std::scoped_lock lock(mutex_);
    sizes_ = call->symbols();
    usage_.accumulating = parameters_have_gradients(graph(), inputs);
  }
  const auto observe = [weak = weak_from_this()](std::vector<bool> seeded, std::vector<bool> held) {
    const std::shared_ptr<Session> session = weak.lock();
    if (!session) return;
    const std::scoped_lock lock(session->mutex_);
    session->usage_.seeded = std::move(seeded);
    session->usage_.held = std::move(held);
  };
  return attach_to_autograd(std::move(call), inputs, observe);
}

SessionReport Session::report() const {
  const std::scoped_lock lock(mutex_);
  const Bindings sizes = complete_bindings(graph(), sizes_);
  const Program captured = lower(graph(), captured_schedule(graph()));
  SessionReport report{.predicted_peak = simulate(graph(), *program_, sizes, usage_).peak,
                       .unoptimized_peak = simulate(graph(), captured, sizes, usage_).peak,
                       .table = plan_table(graph(), schedule_, sizes)};
  std::vector<int> runs(graph().nodes.size());
  for (const NodeId node : schedule_.runs) ++runs[node];
  for (NodeId n = 0; std::cmp_less(n, runs.size()); ++n) {
    if (runs[n] < 2) continue;
    const Node& node = graph().nodes[n];
    report.recomputed_ops += runs[n] - 1;
    if (node.op == ops::kPython) report.recomputed_python_ops += runs[n] - 1;
    report.recomputed.push_back({graph().module_path(n), node.op, node.origin});
  }
  return report;
}

Plan Session::plan() const {
  const std::scoped_lock lock(mutex_);
  return plan_for(graph(), schedule_);
}

const Graph& Session::graph() const {
  return executable_->graph;
}

std::vector<std::string> Session::take_warnings() {
  const std::scoped_lock lock(mutex_);
  return std::exchange(warnings_, {});
}

}  // namespace lowtide
