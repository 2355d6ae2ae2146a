lowtide_library(lowtide_profiler
  SOURCES allocation_meter.cc device_watch.cc host_watch.cc phase_detection.cc
  USES lowtide_torch)
