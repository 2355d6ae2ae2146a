# Finds the PyTorch that Python_EXECUTABLE imports, and defines
#   lowtide_torch          LibTorch
#   lowtide_torch_python   the same with Python, pybind11 and the casters for tensors
#   LOWTIDE_TORCH_VERSION  its torch.__version__
#
# TorchConfig.cmake is not used: with a CUDA build of PyTorch it demands a matching CUDA toolkit,
# and Lowtide reaches every device through c10's device-neutral interfaces.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)

execute_process(
  COMMAND ${Python_EXECUTABLE} -c "import torch; \
print(torch.__path__[0], torch.__version__, int(torch.compiled_with_cxx11_abi()), sep=';')"
  OUTPUT_VARIABLE torch_facts OUTPUT_STRIP_TRAILING_WHITESPACE
  ERROR_VARIABLE torch_error
  RESULT_VARIABLE torch_failed)
if(torch_failed)
  message(FATAL_ERROR "${Python_EXECUTABLE} cannot import torch. Install it first.\n${torch_error}")
endif()
list(POP_FRONT torch_facts torch_root LOWTIDE_TORCH_VERSION torch_cxx11_abi)
file(REAL_PATH ${torch_root} torch_root)  # Environments that link one PyTorch share a ccache.
if(LOWTIDE_TORCH_VERSION VERSION_LESS 2.11)
  message(FATAL_ERROR "Lowtide needs PyTorch 2.11 or later, and found ${LOWTIDE_TORCH_VERSION}.")
endif()
message(STATUS "PyTorch ${LOWTIDE_TORCH_VERSION}: ${torch_root}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${torch_root}/version.py)

function(lowtide_link_torch target)
  foreach(name IN LISTS ARGN)
    target_link_libraries(${target} INTERFACE
      ${torch_root}/lib/${CMAKE_SHARED_LIBRARY_PREFIX}${name}${CMAKE_SHARED_LIBRARY_SUFFIX})
  endforeach()
endfunction()

add_library(lowtide_torch INTERFACE)
# CMake refuses to export a plain path inside the checkout, which is where .venv is.
target_include_directories(lowtide_torch SYSTEM INTERFACE
  $<1:${torch_root}/include> $<1:${torch_root}/include/torch/csrc/api/include>)
target_compile_definitions(lowtide_torch INTERFACE _GLIBCXX_USE_CXX11_ABI=${torch_cxx11_abi})
lowtide_link_torch(lowtide_torch torch_cpu c10)

# pybind11 is the copy among PyTorch's headers. Any other may have a different ABI: PyTorch 2.11 and
# 2.16 already differ in theirs.
add_library(lowtide_torch_python INTERFACE)
target_link_libraries(lowtide_torch_python INTERFACE lowtide_torch Python::Module)
lowtide_link_torch(lowtide_torch_python torch_python)

# The events and pools of CUDA's allocator need its class, and so CUDA's headers, but no CUDA library.
# PyTorch's wheels bring those headers: the runtime's in nvidia/, and the compiler's with Triton.
if(EXISTS ${torch_root}/include/c10/cuda/impl/cuda_cmake_macros.h)
  file(GLOB folders ${torch_root}/../nvidia/*/include ${torch_root}/../triton/backends/nvidia/include)
  list(APPEND folders $ENV{CUDA_HOME}/include /usr/local/cuda/include)
  find_path(LOWTIDE_CUDA_API_INCLUDE cuda_runtime_api.h HINTS ${folders})
  find_path(LOWTIDE_CUDA_CRT_INCLUDE crt/host_defines.h HINTS ${folders})
  if(NOT LOWTIDE_CUDA_API_INCLUDE OR NOT LOWTIDE_CUDA_CRT_INCLUDE)
    message(WARNING "CUDA's headers were not found. On a GPU, Lowtide will not prevent "
      "fragmentation, and its profiles will give only totals.")
  endif()
endif()

function(lowtide_use_cuda_headers target)
  if(LOWTIDE_CUDA_API_INCLUDE AND LOWTIDE_CUDA_CRT_INCLUDE)
    target_include_directories(${target} SYSTEM PRIVATE
      ${LOWTIDE_CUDA_API_INCLUDE} ${LOWTIDE_CUDA_CRT_INCLUDE})
    target_compile_definitions(${target} PRIVATE LOWTIDE_CUDA_HEADERS)
  endif()
endfunction()
