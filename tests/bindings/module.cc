// What the tests and benchmarks need of the C++ code, and users do not.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "core/fusion/graph_kernels.h"
#include "core/memory/offsets.h"
#include "core/ops/op_table.h"
#include "core/text/graph_text.h"
#include "orttraining/session/session.h"
#include "python/bindings/bindings.h"
#include "tests/bindings/trace.h"

namespace py = pybind11;

namespace lowtide {
namespace {

// The fields of budget::TraceNode, in order.
using NodeTuple = std::tuple<std::vector<int>, std::vector<int>, double, Bytes, bool, bool>;

std::pair<std::vector<int>, Bytes> plan_trace(std::vector<Bytes> bytes, std::vector<int> inputs,
                                              std::vector<int> outputs,
                                              const std::vector<NodeTuple>& nodes,
                                              std::optional<Bytes> budget) {
  budget::Trace trace{std::move(bytes), std::move(inputs), std::move(outputs)};
  for (const auto& [reads, writes, seconds, scratch, backward, random] : nodes) {
    trace.nodes.push_back({reads, writes, seconds, scratch, backward, random});
  }
  budget::TracePlan plan = budget::plan_trace(trace, budget, check_signals);
  return {std::move(plan.schedule), plan.peak};
}

std::tuple<std::vector<Bytes>, Bytes, Bytes> place(
    const std::vector<std::tuple<std::int64_t, std::int64_t, Bytes>>& buffers) {
  std::vector<BufferRequest> requests;
  requests.reserve(buffers.size());
  for (const auto& [begin, end, bytes] : buffers) requests.push_back({begin, end, bytes});
  BlockLayout layout = plan_offsets(requests);
  return {std::move(layout.offsets), layout.bytes, layout.bound};
}

py::list cuda_launches(const std::string& text, int multiprocessors, int shared_bytes) {
  const Graph graph = parse_graph(text);
  py::list found;
  const auto describe = [&](const Node& node, const fusion::CallSizes& sizes) {
    const fusion::Lowering lowering(node.body->graph, sizes, {multiprocessors, shared_bytes});
    const std::vector<fusion::CudaLaunch> launches = lowering.bind(sizes).value().cuda.launches;
    std::vector<std::string> ops;
    for (const Node& inner : node.body->graph.nodes) ops.push_back(inner.op);
    for (std::size_t i = 0; i < launches.size(); ++i) {
      const fusion::CudaLaunch& launch = launches[i];
      found.append(py::make_tuple(ops, lowering.cuda_sources()[i], std::int64_t{launch.moved},
                                  std::int64_t{launch.moved_narrowly},
                                  std::int64_t{launch.needed}));
    }
  };
  fusion::for_each_cuda_body(graph, complete_bindings(graph), describe);
  return found;
}

}  // namespace
}  // namespace lowtide

PYBIND11_MODULE(_lowtide_testing, module) {
  py::module_::import("lowtide");  // It registers Session.
  lowtide::bind_errors(module);
  module.def("plan_trace", &lowtide::plan_trace);
  module.def("plan_offsets", &lowtide::place);
  module.def("cuda_launches", &lowtide::cuda_launches);
  module.def("op_table", [] {
    py::list rows;
    for (const lowtide::OpInfo& row : lowtide::op_table()) {
      rows.append(py::make_tuple(row.name, row.out.replaces, row.out.name));
    }
    return rows;
  });
  module.def("graph_text", [](const lowtide::Session& session) {
    return lowtide::to_text(session.variant()->graph());
  });
}
