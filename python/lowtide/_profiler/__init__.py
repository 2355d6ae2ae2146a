"""`profile_memory()`: where the memory of any PyTorch code goes."""

from lowtide._profiler.block import profile_memory
from lowtide._profiler.meter import measure_memory
from lowtide._profiler.profile import MemoryProfile

__all__ = ["MemoryProfile", "measure_memory", "profile_memory"]
