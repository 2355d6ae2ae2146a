file(GLOB sources CONFIGURE_DEPENDS */*_test.cc)
add_executable(lowtide_tests ${sources})
target_link_libraries(lowtide_tests PRIVATE lowtide_onnx lowtide_optimizer GTest::gtest_main GTest::gmock)
target_compile_definitions(lowtide_tests PRIVATE LOWTIDE_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_source_files_properties(fusion/cuda_source_test.cc PROPERTIES
  COMPILE_DEFINITIONS LOWTIDE_COMPILER="${CMAKE_CXX_COMPILER}")
target_link_libraries(lowtide_tests PRIVATE lowtide_stretches)
add_test(NAME lowtide_tests COMMAND lowtide_tests --gtest_brief=1)
