lowtide_library(lowtide_profiler SOURCES *.cc USES lowtide_core lowtide_torch)

# The events of CUDA's allocator need its class, and so CUDA's headers, but no CUDA library.
# PyTorch's wheels bring those headers: the runtime's in nvidia/, and the compiler's with Triton.
if(EXISTS ${torch_root}/include/c10/cuda/impl/cuda_cmake_macros.h)
  file(GLOB folders ${torch_root}/../nvidia/*/include ${torch_root}/../triton/backends/nvidia/include)
  list(APPEND folders $ENV{CUDA_HOME}/include /usr/local/cuda/include)
  find_path(LOWTIDE_CUDA_API_INCLUDE cuda_runtime_api.h HINTS ${folders})
  find_path(LOWTIDE_CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${folders})
  if(LOWTIDE_CUDA_API_INCLUDE AND LOWTIDE_CUDA_CRT_INCLUDE)
    target_include_directories(lowtide_profiler SYSTEM PRIVATE
      ${LOWTIDE_CUDA_API_INCLUDE} ${LOWTIDE_CUDA_CRT_INCLUDE})
    target_compile_definitions(lowtide_profiler PRIVATE LOWTIDE_CUDA_HEADERS)
  else()
    message(WARNING "CUDA's headers were not found: profiles of a GPU will give only totals.")
  endif()
endif()
