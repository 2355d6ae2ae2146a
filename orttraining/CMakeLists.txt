add_subdirectory(profiler)

# Runs a graph and a schedule. It needs no optimizer and no Python.
lowtide_library(lowtide_executor
  SOURCES aten_kernel.cc autograd_glue.cc call.cc executable.cc frame.cc random_state.cc tensors.cc
  USES lowtide_core lowtide_torch)

lowtide_library(lowtide_session SOURCES session.cc USES lowtide_executor lowtide_recompute)
