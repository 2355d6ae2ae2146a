#include <pybind11/stl.h>

#include <set>

#include "core/fusion/cuda_source.h"
#include "core/fusion/decompose.h"
#include "core/graph_text.h"
#include "orttraining/kernels/nvrtc.h"
#include "python/bindings/bindings.h"

namespace py = pybind11;

namespace lowtide {
namespace {

constexpr int kMultiprocessors = 132;  // An H100's.

void collect_sources(const Graph& graph, const Bindings& sizes, std::set<std::string>& sources) {
  for (const Node& node : graph.nodes) {
    if (!node.body) continue;
    const Graph& body = node.body->graph;
    if (node.op != ops::kFused) {
      collect_sources(body, complete_bindings(body, sizes), sources);
      continue;
    }
    const fusion::Formula formula = decompose(body, fusion::whole_body(body), sizes);
    for (fusion::CudaLaunch& launch :
         plan_for_cuda(lower_to_loops(formula), {}, kMultiprocessors).launches) {
      sources.insert(std::move(launch.source));
    }
  }
}

}  // namespace

// These let a machine with no GPU compile the kernels that one would run.
void bind_fusion(py::module_& module) {
  module.def("cuda_sources", [](const std::string& graph_text) {
    const Graph graph = parse_graph(graph_text);
    std::set<std::string> sources;
    collect_sources(graph, complete_bindings(graph), sources);
    return sources;
  });
  module.def("compile_cuda", [](const std::string& source, int capability) {
    return py::bytes(cuda::compile(source, capability));
  });
}

}  // namespace lowtide
