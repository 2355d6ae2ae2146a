lowtide_library(lowtide_recompute
  SOURCES
    json_reader.cc
    ort_form.cc
    plan.cc
    plan_source.cc
    rule_form.cc
  USES lowtide_core lowtide_flash_attn)
target_link_libraries(lowtide_recompute PRIVATE nlohmann_json::nlohmann_json)
