file(GLOB bindings CONFIGURE_DEPENDS bindings/*.cc)
Python_add_library(lowtide_python MODULE WITH_SOABI ${bindings})
set_target_properties(lowtide_python PROPERTIES OUTPUT_NAME _C)
target_link_libraries(lowtide_python PRIVATE
  lowtide_budget lowtide_packer lowtide_session lowtide_profiler lowtide_torch_python)
set_target_properties(lowtide_python PROPERTIES UNITY_BUILD_BATCH_SIZE 0)
# The bindings are mostly templates that do little work.
target_compile_options(lowtide_python PRIVATE $<$<CONFIG:Release>:-O1>)

# They are installed with it.
add_dependencies(lowtide_python lowtide-opt lowtide-run)

# lowtide/_native.py reads this before it loads the library.
set(version_file ${CMAKE_CURRENT_BINARY_DIR}/_C.torch-version)
file(CONFIGURE OUTPUT ${version_file} CONTENT "${LOWTIDE_TORCH_VERSION}\n")

install(TARGETS lowtide_python LIBRARY DESTINATION lowtide COMPONENT python)
install(FILES ${version_file} DESTINATION lowtide COMPONENT python)
