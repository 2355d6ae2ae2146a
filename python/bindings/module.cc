#include "python/bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  lowtide::bind_errors(module);
  lowtide::bind_export(module);
  lowtide::bind_files(module);
  lowtide::bind_forecast(module);
  lowtide::bind_graphs(module);
  lowtide::bind_kernels(module);
  lowtide::bind_lazy_output(module);
  lowtide::bind_ops(module);
  lowtide::bind_placement(module);
  lowtide::bind_memory(module);
  lowtide::bind_plan(module);
  lowtide::bind_profiler(module);
  lowtide::bind_session(module);
  lowtide::bind_packing(module);
  lowtide::bind_segments(module);
}
