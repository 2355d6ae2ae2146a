#include "orttraining/autograd_glue.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>
#include <utility>

namespace lowtide {
namespace {

namespace autograd = torch::autograd;
using Kind = Executable::Kind;

// A shared_ptr up to PyTorch 2.11, an intrusive_ptr in later releases.
using NodePointer = decltype(autograd::Edge::function);

template <typename T, typename Pointer = NodePointer, typename... Arguments>
Pointer make_node(Arguments&&... arguments) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<autograd::Node>>) {
    return std::make_shared<T>(std::forward<Arguments>(arguments)...);
  } else {
    return c10::make_intrusive<T>(std::forward<Arguments>(arguments)...);
  }
}

bool engine_will_run(autograd::Node* node) {
  if (node == nullptr) return false;
  const auto* needed = autograd::get_current_graph_task_exec_info();
  if (needed == nullptr || needed->empty()) {
    return autograd::get_current_graph_task_nodes_in_graph()->contains(node);
  }
  const auto found = needed->find(node);
  return found != needed->end() && found->second.needed_;
}

// Connects the autograd nodes of one call to its backward passes, one per run of the engine.
class Junction {
 public:
  Junction(std::unique_ptr<Call> call, BackwardObserver observer)
      : call_(std::move(call)),
        observer_(std::move(observer)),
        output_nodes_(call_->program().outputs.size()),
        gradient_nodes_(call_->program().steps.size()) {}

  // A null node withdraws the earlier one.
  void set_output_node(int output, autograd::Node* node) { output_nodes_[output] = node; }
  void set_gradient_node(int step, autograd::Node* node) { gradient_nodes_[step] = node; }

  // Once backward has gone through every output that is left, nothing can ask for the rest.
  void release_if_spent() {
    // A destructor calls this, and must not wait for a thread that may be waiting for the GIL.
    const std::unique_lock lock(mutex_, std::try_to_lock);
    if (!lock || spent_.empty()) return;
    for (std::size_t k = 0; k < spent_.size(); ++k) {
      if (!spent_[k] && output_nodes_[k] != nullptr) return;
    }
    call_->release_stash();
  }

  void deliver(int output, at::Tensor tangent) {
    visit(output, [&](Run& run) {
      if (!autograd::get_current_graph_task_keep_graph()) {
        spent_.resize(output_nodes_.size());
        spent_[output] = true;
      }
      run.seeded[output] = tangent.defined() && !run.reached_inside[output];
      run.pass.deliver(output, std::move(tangent));
    });
  }

  at::Tensor gradient_at(int step, int output) {
    at::Tensor gradient;
    visit(kNone, [&](Run& run) {
      gradient = run.pass.gradient_at(step);
      if (output != kNone && gradient.defined()) run.reached_inside[output] = true;
    });
    return gradient;
  }

 private:
  struct Run {
    BackwardPass pass;
    std::size_t visits_left;
    std::vector<bool> held, seeded, reached_inside;  // By output.
  };

  // The engine does not list its root among the nodes of the graph, so that is passed as `running`.
  std::unique_ptr<Run> start(int running) {
    if (c10::GradMode::is_enabled()) {
      throw Error(
          "Lowtide does not support create_graph=True: its backward pass cannot be differentiated. "
          "Call the unwrapped model, `model.module`, for second-order gradients.");
    }
    std::vector<bool> seeded(output_nodes_.size());
    std::vector<bool> wanted(gradient_nodes_.size());
    std::transform(output_nodes_.begin(), output_nodes_.end(), seeded.begin(), engine_will_run);
    std::transform(gradient_nodes_.begin(), gradient_nodes_.end(), wanted.begin(), engine_will_run);
    if (running != kNone) seeded[running] = true;
    const std::size_t visits = std::ranges::count(seeded, true) + std::ranges::count(wanted, true);
    std::vector<bool> held = call_->held_outputs();
    const std::vector<bool> none(seeded.size());
    // NOLINTNEXTLINE(modernize-make-unique): the pass cannot be moved.
    return std::unique_ptr<Run>(new Run{
        BackwardPass(*call_,
                     select_backward(call_->executable().graph, call_->program(), seeded, wanted),
                     autograd::get_current_graph_task_keep_graph()),
        visits, std::move(held), none, none});
  }

  template <typename Action>
  void visit(int running, const Action& action) {
    const std::scoped_lock lock(mutex_);
    const int task = autograd::get_current_graph_task_id();
    try {
      std::unique_ptr<Run>& run = runs_[task];
      if (!run) run = start(running);
      action(*run);
      if (--run->visits_left > 0) return;
      observer_({false, std::move(run->seeded), std::move(run->held), call_->take_measurements(),
                 call_->spilled()});
      runs_.erase(task);
      release_if_spent();
    } catch (const Error& error) {
      runs_.erase(task);
      if (call_->executable().host) call_->executable().host->raise(error);
      throw;
    } catch (const std::exception& error) {
      runs_.erase(task);
      if (is_out_of_memory(error)) observer_({.out_of_memory = true});
      throw;
    }
  }

  std::unique_ptr<Call> call_;
  BackwardObserver observer_;
  // Only compared, never followed. Atomic because any thread may destroy a node.
  std::vector<std::atomic<autograd::Node*>> output_nodes_, gradient_nodes_;
  std::recursive_mutex mutex_;  // A PythonOp's backward may start another run of the engine.
  std::map<int, std::unique_ptr<Run>> runs_;
  std::vector<bool> spent_;  // By output. Empty until a backward has not retained the graph.
};

// The grad_fn of one output. Its edges carry nothing: they make the engine visit the gradients.
class OutputNode final : public autograd::Node {
 public:
  OutputNode(std::shared_ptr<Junction> junction, int output, autograd::edge_list edges)
      : Node(std::move(edges)), junction_(std::move(junction)), output_(output) {
    junction_->set_output_node(output_, this);
  }
  ~OutputNode() override {
    junction_->set_output_node(output_, nullptr);
    junction_->release_if_spent();
  }
  std::string name() const override { return "LowtideOutput"; }

 private:
  autograd::variable_list apply(autograd::variable_list&& tangents) override {
    junction_->deliver(output_, std::move(tangents.front()));
    return autograd::variable_list(num_outputs());
  }

  std::shared_ptr<Junction> junction_;
  int output_;
};

// Runs the stretch of the schedule that finishes one gradient: an input's, or the share of an
// output's that comes from later nodes.
class GradientNode final : public autograd::Node {
 public:
  GradientNode(std::shared_ptr<Junction> junction, int step, int output)
      : junction_(std::move(junction)), step_(step), output_(output) {
    junction_->set_gradient_node(step_, this);
  }
  ~GradientNode() override { junction_->set_gradient_node(step_, nullptr); }
  std::string name() const override { return "LowtideGradient"; }

 private:
  autograd::variable_list apply(autograd::variable_list&& /*nothing*/) override {
    autograd::variable_list gradients;
    gradients.push_back(junction_->gradient_at(step_, output_));
    return gradients;
  }

  std::shared_ptr<Junction> junction_;
  int step_, output_;
};

}  // namespace

std::vector<at::Tensor> attach_to_autograd(std::unique_ptr<Call> call,
                                           const std::vector<c10::IValue>& inputs,
                                           BackwardObserver observer) {
  const Executable& executable = call->executable();
  const Program& program = call->program();
  std::vector<at::Tensor> outputs = call->take_outputs();
  const auto junction = std::make_shared<Junction>(std::move(call), std::move(observer));
  // Tells the engine which device's thread and stream run the gradient nodes.
  const at::Tensor placement = at::empty({0}, at::TensorOptions(executable.devices.back()));

  // The engine prefers later nodes, so making them backwards gives the schedule's order.
  std::vector<autograd::edge_list> edges(outputs.size());
  for (auto s = static_cast<int>(program.steps.size());
       std::cmp_greater(s--, program.backward_begin);) {
    const Step& step = program.steps[s];
    const Executable::Op& op = executable.ops[step.node];
    if (!op.hands_over) continue;
    const int index = index_argument(executable.graph.nodes[step.node]);
    autograd::Edge target;
    if (op.kind == Kind::kTangent) {
      const NodePointer node = make_node<OutputNode>(junction, index, std::move(edges[index]));
      target = {node, node->add_input_metadata(outputs[index])};
      autograd::impl::set_gradient_edge(outputs[index], target);
    } else {
      target = autograd::impl::gradient_edge(op.kind == Kind::kShare ? outputs[index]
                                                                     : inputs[index].toTensor());
    }
    if (op.fed_by.empty()) continue;
    const NodePointer node =
        make_node<GradientNode>(junction, s, op.kind == Kind::kGradient ? kNone : index);
    node->add_next_edge(std::move(target));
    node->add_input_metadata(placement);
    for (const int output : op.fed_by) edges[output].emplace_back(node, 0);
  }

  std::vector<at::Tensor> returned;
  for (std::size_t k = 0; k < outputs.size(); ++k) {
    if (const int input = executable.graph.outputs[k].updates; input != kNone) {
      const c10::AutoGradMode with_history(outputs[k].requires_grad());
      inputs[input].toTensor().copy_(outputs[k]);
    } else {
      returned.push_back(std::move(outputs[k]));
    }
  }
  return returned;
}

at::Tensor as_view_of(const at::Tensor& output, const at::Tensor& base) {
  const at::Tensor root = base.is_view() ? at::Tensor(base._base()) : base;
  at::Tensor view = autograd::make_variable_differentiable_view(
      output.tensor_data(), autograd::ViewInfo(root, nullptr, nullptr), std::nullopt,
      /*shared_view_info=*/true, autograd::CreationMeta::DEFAULT);
  autograd::impl::set_gradient_edge(view, autograd::impl::gradient_edge(output));
  return view;
}

}  // namespace lowtide
