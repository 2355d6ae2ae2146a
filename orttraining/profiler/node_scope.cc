#include "orttraining/profiler/node_scope.h"

#include <algorithm>
#include <string>
#include <utility>

#include "orttraining/profiler/tracer.h"

namespace lowtide::profiler {
namespace {

// The call whose node's body this thread is running.
thread_local Place enclosing_caller;

// "aten.mm.default" becomes "aten::mm", as the dispatcher names it.
std::string_view op_name(const Node& node) {
  if (node.op == ops::kPython || node.op == ops::kPythonBackward) return intern(node.origin);
  std::string name = node.op;
  const std::size_t dot = name.find('.');
  if (dot == std::string::npos) return intern(name);
  name.resize(std::min(name.size(), name.find('.', dot + 1)));
  return intern(name.replace(dot, 1, "::"));
}

std::string_view module_name(const Graph& graph, const Node& node, std::string_view caller) {
  ScopeId scope = node.scope;
  while (scope != kNone && graph.scopes[scope].type == "Func") scope = graph.scopes[scope].parent;
  // A forward that is called directly has no frame to be found by.
  std::string name(caller.empty() && !graph.scopes.empty() ? graph.scopes.front().type : caller);
  if (scope == kNone) return intern(name);
  // The graph of one layer has the paths of the whole model, and its caller is that layer.
  std::string_view path = graph.scopes[scope].path;
  if (const std::string& root = graph.scopes.front().path; path.starts_with(root)) {
    path.remove_prefix(root.size());
  }
  if (!path.empty() && !path.starts_with('.')) name += '.';
  return intern(name.append(path));
}

std::string_view decision_of(const Node& node, const Step& step, const CallNotes& notes) {
  if (step.repeat) return decisions::kRecomputed;
  if (notes.repeated[step.node]) return decisions::kDropped;
  if (node.op == ops::kChunked) return decisions::kChunked;
  return node.op == ops::kFused ? decisions::kFused : std::string_view();
}

void take_notes(const Graph& graph, const Program& program, CallNotes& notes) {
  if (!notes.caller) notes.caller = tracing::frontend().locate();
  notes.repeated.resize(graph.nodes.size());
  for (const Step& step : program.steps) {
    if (step.repeat) notes.repeated[step.node] = true;
  }
}

}  // namespace

NodeScope::NodeScope(const Graph& graph, const Program& program, const Step& step,
                     CallNotes& notes) {
  if (!tracing::is_on()) return;
  const Node& node = graph.nodes[step.node];
  Work work = current_work();
  if (!work.planned) {
    if (notes.repeated.empty()) take_notes(graph, program, notes);
    enclosing_caller = *notes.caller;
    work.decision = decision_of(node, step, notes);
  }
  const bool has_scope = node.scope != kNone && std::cmp_less(node.scope, graph.scopes.size());
  if (!work.planned || has_scope) {
    work.place.module = module_name(graph, node, enclosing_caller.module);
  }
  if (!work.planned || !node.location.empty()) work.place.source = intern(node.location);
  work.op = op_name(node);
  work.in_op = work.planned = true;
  outer_ = std::exchange(current_work(), work);
}

}  // namespace lowtide::profiler
