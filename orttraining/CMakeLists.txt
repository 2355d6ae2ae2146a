# The passes, and the choice of each call's schedule. They need no LibTorch.
lowtide_library(lowtide_optimizer SOURCES forecast.cc pipeline.cc plan_cache.cc stored_results.cc
  USES lowtide_fuser lowtide_onnx)

lowtide_library(lowtide_stretches SOURCES graphs/stretches.cc USES lowtide_core)

if(NOT LOWTIDE_RUNTIME)
  return()
endif()

add_subdirectory(kernels/simd)
add_subdirectory(profiler)

lowtide_library(lowtide_cuda_pool SOURCES memory/cuda_pool.cc USES lowtide_profiler ${CMAKE_DL_LIBS})
lowtide_use_cuda_headers(lowtide_cuda_pool)

# Runs a graph and a schedule. It needs no optimizer and no Python.
lowtide_library(lowtide_executor
  SOURCES aten_kernel.cc autograd_glue.cc call.cc checksums.cc executable.cc exposure.cc frame.cc
    random_state.cc subprogram.cc tensors.cc
    graphs/graph_pass.cc graphs/recording.cc graphs/step_graphs.cc kernels/*.cc offload/*.cc
    memory/arena.cc memory/lazy_clone.cc memory/spill.cc memory/steering.cc
  USES lowtide_stretches lowtide_cuda_pool lowtide_tiles lowtide_torch ${CMAKE_DL_LIBS})

lowtide_library(lowtide_session
  SOURCES attention_probe.cc graphs/graph_cache.cc lazy_output.cc op_timer.cc session.cc
    variant.cc variants.cc
  USES lowtide_executor lowtide_optimizer)
