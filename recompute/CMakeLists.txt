lowtide_library(lowtide_recompute
  SOURCES chunking/*.cc cost/*.cc offload/*.cc ort/*.cc plans/*.cc rewrite/*.cc select/*.cc
  USES lowtide_core lowtide_flash_attn)
target_link_libraries(lowtide_recompute PRIVATE nlohmann_json::nlohmann_json)

lowtide_library(lowtide_packing SOURCES packing/*.cc USES lowtide_core)

add_subdirectory(budget)
add_subdirectory(fusion)

# The passes in their order, and the choice of each call's schedule.
lowtide_library(lowtide_optimizer SOURCES segments/*.cc step/*.cc USES lowtide_fuser lowtide_onnx)
