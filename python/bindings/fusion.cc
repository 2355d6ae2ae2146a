#include <pybind11/stl.h>

#include <set>

#include "core/fusion/cuda_source.h"
#include "core/fusion/decompose.h"
#include "core/graph_text.h"
#include "orttraining/kernels/nvrtc.h"
#include "orttraining/pipeline.h"
#include "python/bindings/bindings.h"
#include "recompute/chunking/ladder.h"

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

// A graph as it was captured goes through the pipeline first, whole and chunked in every way.
std::set<std::string> cuda_sources(const std::string& text, bool captured) {
  std::vector<Graph> graphs{parse_graph(text)};
  if (captured) {
    const Graph start = simplified(std::move(graphs.front()));
    PipelineOptions options{.has_budget = true};
    const Optimized whole = optimize(start, options);
    graphs.front() = whole.graph;
    const Bindings sizes = complete_bindings(whole.plain);
    for (auto& chunks : chunk_ladder(whole.plain, find_wide_regions(whole.plain), sizes)) {
      options.chunks = std::move(chunks);
      graphs.push_back(optimize(start, options).graph);
    }
  }
  std::set<std::string> sources;
  for (const Graph& graph : graphs) collect_sources(graph, complete_bindings(graph), sources);
  return sources;
}

}  // namespace

// These let a machine with no GPU compile the kernels that one would run.
void bind_fusion(py::module_& module) {
  module.def("cuda_sources", &cuda_sources, py::arg("graph"), py::arg("captured") = false);
  module.def("compile_cuda", [](const std::string& source, int capability) {
    return py::bytes(cuda::compile(source, capability));
  });
}

}  // namespace lowtide
