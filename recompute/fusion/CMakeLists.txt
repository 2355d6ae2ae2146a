# Decides what to fuse. core/ has the kernels' side.
lowtide_library(lowtide_fuser SOURCES *.cc USES lowtide_budget lowtide_recompute)
