lowtide_library(lowtide_recompute
  SOURCES
    # Plans as text.
    json_reader.cc
    ort_form.cc
    plan.cc
    plan_source.cc
    rule_form.cc
    # What a graph offers.
    activations.cc
    candidates.cc
    layers.cc
    op_names.cc
    operations.cc
    padding.cc
    # From a plan to a schedule.
    cluster_match.cc
    constraints.cc
    layerwise.cc
    memory_optimizer.cc
    offload.cc
    rule_match.cc
    scheduler.cc
    suggestions.cc
    # What a budget planner is given.
    cost_model.cc
    memory_budget.cc
    roofline.cc
    # Regions that run a chunk of rows at a time.
    chunking/*.cc
    # From a schedule back to a plan.
    pinned_schedule.cc
    plan_table.cc
    saved_plan.cc
  USES lowtide_core lowtide_flash_attn)
target_link_libraries(lowtide_recompute PRIVATE nlohmann_json::nlohmann_json)
