#include <pybind11/stl.h>

#include <tuple>
#include <utility>

#include "core/io/disk_cache.h"
#include "core/onnx/annotate.h"
#include "core/onnx/saved_graph.h"
#include "orttraining/session/session.h"
#include "python/bindings/bindings.h"

namespace py = pybind11;

namespace lowtide {
namespace {

using WeightType = std::tuple<int, std::string, std::vector<std::int64_t>>;

void save(const std::string& path, SavedGraph saved, const WeightSource& source = {}) {
  with_os_errors(path, [&] { save_graph(path, std::move(saved), source); });
}

SavedGraph saved_from(const Session& session) {
  const py::gil_scoped_release unlocked;
  return session.saved();
}

void export_graph(const Session& session, const std::string& path,
                  const std::vector<WeightType>& weights, const py::function& bytes_of) {
  SavedGraph saved = saved_from(session);
  if (saved.decisions.forward.empty() && saved.decisions.backward.empty()) {
    throw Error("there is no plan: none fitted the latest call");
  }
  for (const auto& [index, dtype, shape] : weights) {
    const Input& input = saved.graph.inputs.at(index);
    const Value& value = saved.graph.values[input.value];
    if (dtype != value.dtype || !may_have_shape(value, shape)) {
      throw Error(
          concat(input.label, " has changed its type since the latest call; call the model again"));
    }
    saved.weights.push_back({.input = index, .shape = shape});
  }
  py::buffer_info held;
  save(path, std::move(saved), [&](const Weight& weight) {
    held = {};
    held = bytes_of(weight.input).cast<py::buffer>().request();
    return std::string_view(static_cast<const char*>(held.ptr), held.size);
  });
}

void save_debug_graphs(const Session& session, const std::string& before,
                       const std::string& after) {
  SavedGraph saved = saved_from(session);
  saved.decisions = {.records = std::move(saved.decisions.records)};
  save(before, std::move(saved));
  save(after, {session.variant()->graph()});
}

AnnotationCounts annotate_file(const std::string& source, const std::string& config,
                               const std::string& target) {
  const std::vector<AnnotationRule> rules = read_annotation_config(config);
  SavedGraph saved = load_graph(source);
  AnnotationCounts counts = annotate(saved.graph, rules);
  save(target, std::move(saved));
  return counts;
}

}  // namespace

void bind_export(py::module_& module) {
  module.def("export_graph", &export_graph);
  module.def("save_debug_graphs", &save_debug_graphs);
  py::class_<AnnotationCounts>(module, "AnnotationCounts")
      .def_readonly("nodes", &AnnotationCounts::nodes)
      .def_readonly("annotated", &AnnotationCounts::annotated)
      .def_readonly("unmatched", &AnnotationCounts::unmatched);
  module.def("annotate", &annotate_file);
  py::class_<DiskCache, std::shared_ptr<DiskCache>>(module, "DiskCache")
      .def(py::init<std::string, std::string, Bytes>())
      .def("counts", [](const DiskCache& cache) {
        const auto [hits, misses, failed_writes] = cache.counts();
        return std::tuple(hits, misses, failed_writes);
      });
}

}  // namespace lowtide
