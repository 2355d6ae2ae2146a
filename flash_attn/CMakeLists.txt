lowtide_library(lowtide_flash_attn SOURCES *.cc USES lowtide_core)
