lowtide_library(lowtide_profiler SOURCES *.cc USES lowtide_core lowtide_torch)
lowtide_use_cuda_headers(lowtide_profiler)
