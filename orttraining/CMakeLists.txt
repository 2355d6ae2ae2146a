add_subdirectory(profiler)

# Runs a graph and a schedule. It needs no optimizer and no Python.
lowtide_library(lowtide_executor
  SOURCES aten_kernel.cc autograd_glue.cc call.cc content_sample.cc executable.cc frame.cc
    random_state.cc tensors.cc
  USES lowtide_core lowtide_profiler lowtide_torch)

# Chooses each call's schedule. It needs no LibTorch.
lowtide_library(lowtide_plan_cache SOURCES plan_cache.cc USES lowtide_budget lowtide_recompute)

lowtide_library(lowtide_session SOURCES op_timer.cc session.cc
  USES lowtide_executor lowtide_plan_cache)
