# The fused loops' arithmetic, once for each instruction set that PyTorch tells apart. The plain one
# comes first, so that the linker takes any inline function that they share from it.
set(capabilities DEFAULT)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  list(APPEND capabilities AVX2 AVX512)
endif()
set(flags_AVX2 -mavx2 -mfma -mf16c)
set(flags_AVX512 -mavx512f -mavx512bw -mavx512vl -mavx512dq -mfma -mf16c)

foreach(capability IN LISTS capabilities)
  set(target lowtide_tiles_${capability})
  add_library(${target} OBJECT tile_math.cc)
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(${target} PRIVATE lowtide_options lowtide_torch)
  target_compile_definitions(${target} PRIVATE
    CPU_CAPABILITY=${capability} CPU_CAPABILITY_${capability})
  # GCC 12 sees uninitialized values in its own AVX-512 intrinsics (its bug 105593).
  target_compile_options(${target} PRIVATE -O3 ${flags_${capability}}
    $<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized -Wno-uninitialized>)
  list(APPEND objects $<TARGET_OBJECTS:${target}>)
endforeach()
if(TARGET lowtide_tiles_AVX512)
  target_sources(lowtide_tiles_AVX512 PRIVATE sgemm.cc)
endif()
add_library(lowtide_tiles STATIC ${objects})
set_target_properties(lowtide_tiles PROPERTIES LINKER_LANGUAGE CXX)
target_link_libraries(lowtide_tiles INTERFACE lowtide_torch)
