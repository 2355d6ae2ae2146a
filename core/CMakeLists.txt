# actions/ carries out the optimizer's records, so the minimal build has it too.
lowtide_library(lowtide_core SOURCES *.cc actions/*.cc fusion/*.cc memory/*.cc providers/*.cc)
add_subdirectory(onnx)
