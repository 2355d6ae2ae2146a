#include "orttraining/session/variant.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "core/ir/dataflow.h"
#include "orttraining/executor/executable.h"
#include "orttraining/kernels/chunked_kernel.h"
#include "orttraining/memory/cuda_pool.h"
#include "orttraining/offload/offloader.h"
#include "orttraining/session/op_timer.h"

namespace lowtide {
namespace {

// The second chunk is the first that runs beside the sums.
constexpr std::int64_t kChunksToMeasure = 2;
// Two of the smallest blocks that a GPU's allocator gives.
constexpr Bytes kChecksumBytes = 1024;

// The few small tensors of a step that are not in its graph: the gradient that starts backward, the
// checksums, the old values that a replay would need, and on a CPU the kernels' scalar arguments.
Bytes overhead_of(const Executable& executable, const std::vector<LazyOutputSpec>& lazy) {
  const Graph& graph = executable.graph;
  Bytes bytes = (32 * std::ssize(graph.inputs)) + (kChecksumBytes * std::ssize(lazy));
  const Bindings sizes = complete_bindings(graph);
  for (const Output& output : graph.outputs) {
    if (output.updates == kNone) continue;
    const Bytes old = graph.values[graph.root(output.value)].bytes.evaluate_integer(sizes);
    if (old <= kSnapshotLimit) bytes += old;
  }
  return bytes + (executable.planned.is_cpu() ? 64 + (2 * std::ssize(executable.ops)) : 4096);
}

LinkSource link_source(const std::shared_ptr<Offloader>& offloader, c10::Device device) {
  if (!offloader) return {};
  return [=](Bytes spare, bool demanded) { return offloader->link(device, spare, demanded); };
}

}  // namespace

Variant::Variant(const Graph& captured, const PipelineOptions& options, std::shared_ptr<Host> host,
                 const std::shared_ptr<Offloader>& offloader)
    : chunks(options.chunks),
      optimized(optimize(captured, options)),
      executable(std::make_shared<Executable>(optimized.graph, std::move(host), options.cache)),
      lazy(lazy_outputs(graph())),
      captured_outputs(captured.outputs.size()),
      same_as_captured(same_nodes(captured, graph())),
      costs(graph(), overhead_of(*executable, lazy)),
      plans(graph(), costs, optimized.preferred, optimized.demands, poller(),
            link_source(offloader, executable->planned)) {
  for (const LazyOutputSpec& spec : lazy)
    users[spec.output] = outputs_feeding(captured, spec.output);
  plans.store_in(options.cache);
  if (options.has_budget && can_make_cuda_pool(executable->planned)) plans.use_arena();
}

const Graph& Variant::graph() const {
  return executable->graph;
}

std::function<void()> Variant::poller() const {
  return [host = executable->host.get()] {
    if (host != nullptr) host->poll();
  };
}

Usage Variant::usage_for(const Usage& callers, bool all_sources) const {
  return chunked_usage(graph(), lazy, callers, all_sources);
}

std::vector<bool> Variant::for_caller(std::vector<bool> by_output, bool is_seeded) const {
  for (const LazyOutputSpec& spec : lazy) {
    if (is_seeded) by_output[spec.output] = !spec.ports.empty() && by_output[spec.ports.front()];
  }
  by_output.resize(captured_outputs);
  return by_output;
}

Bytes Variant::built_bytes(const Bindings& sizes, const Usage& callers,
                           const std::vector<bool>& built) const {
  Bytes bytes = 0;
  for (const LazyOutputSpec& spec : lazy) {
    for (int i = 0; callers.held[spec.output] && std::cmp_less(i, callers.stepping.inputs.size());
         ++i) {
      const ValueId weight = graph().inputs[i].value;
      if (callers.stepping.covers(i) &&
          std::ranges::count(operands(graph().nodes[spec.values]), weight) > 0) {
        bytes += graph().values[weight].bytes.evaluate_integer(sizes);
      }
    }
    if (!built[spec.output]) continue;
    const Value& value = graph().values[graph().outputs[spec.output].value];
    const int copies = callers.seeded[spec.output] ? 2 : 1;
    bytes += copies * product(value.shape).evaluate_integer(sizes) * element_bytes(value.dtype);
  }
  return bytes;
}

Bytes Variant::largest_step(const Bindings& sizes) const {
  const Dataflow flow(graph());
  const std::vector<Bytes> bytes = storage_bytes(graph(), sizes);
  Bytes largest = 0;
  for (std::size_t n = 0; n < graph().nodes.size(); ++n) {
    const Node& node = graph().nodes[n];
    if (hands_over(node)) continue;
    Bytes step = node.scratch.evaluate_integer(sizes);
    for (const ValueId root : flow.reads[n]) step += graph().is_input(root) ? 0 : bytes[root];
    for (const ValueId root : flow.writes[n]) step += node.writes.empty() ? bytes[root] : 0;
    if (!reusable_operands(graph(), node).empty()) step -= bytes[flow.writes[n].front()];
    largest = std::max(largest, step);
  }
  return largest;
}

void Variant::measure(const Bindings& sizes, const std::vector<c10::IValue>& inputs,
                      double scored) {
  Bindings trial = sizes;
  trial[kTrialChunks] = kChunksToMeasure;
  Measurements measurements = measure_ops(*executable, trial, inputs, poller());
  for (auto& [n, measured] : measurements) {
    if (graph().nodes[n].op != ops::kChunked) continue;
    const ChunkedNode loop = ChunkedNode::of(graph().nodes[n]);
    if (loop.mode != ChunkedNode::Mode::kRun) continue;
    const std::int64_t rows = std::max<std::int64_t>(loop.rows.evaluate_integer(sizes), 1);
    const std::int64_t tried = std::min(rows, kChunksToMeasure * loop.chunk_rows);
    measured.seconds *=
        (loop.mask == kNone ? 1 : scored) * static_cast<double>(rows) / static_cast<double>(tried);
  }
  costs.add(sizes, std::move(measurements));
  plans.forget_costs();
  // In its first run at new sizes, a Triton kernel tunes itself in a buffer of 256 MiB.
  opaque_measurements_due = executable->planned.is_cpu() ? 1 : 2;
}

std::vector<NodeId> same_nodes(const Graph& to, const Graph& from) {
  std::unordered_map<std::string, NodeId> named;
  for (NodeId n = 0; std::cmp_less(n, from.nodes.size()); ++n) {
    named.emplace(node_name(from, n) + ' ' + from.nodes[n].op, n);
  }
  std::vector<NodeId> same;
  for (NodeId n = 0; std::cmp_less(n, to.nodes.size()); ++n) {
    const auto found = named.find(node_name(to, n) + ' ' + to.nodes[n].op);
    same.push_back(found == named.end() ? kNone : found->second);
  }
  return same;
}

}  // namespace lowtide
