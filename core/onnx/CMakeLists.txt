# Saved graphs: ONNX, the optimizer's decisions, and their replay.
lowtide_library(lowtide_onnx SOURCES *.cc USES lowtide_core)
target_include_directories(lowtide_onnx SYSTEM PRIVATE ${PROTOZERO_INCLUDE_DIR})
