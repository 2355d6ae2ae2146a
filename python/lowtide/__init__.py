"""Lowtide: a training memory optimizer for PyTorch."""

from lowtide._errors import BudgetError, CaptureError, LowtideError, PlanError
from lowtide._module import HierarchicalORTModule, ORTModule
from lowtide._options import DebugOptions, FallbackPolicy, LogLevel
from lowtide._profiler import profile_memory
from lowtide._python_ops.registry import set_recomputable

__all__ = [
    "BudgetError",
    "CaptureError",
    "DebugOptions",
    "FallbackPolicy",
    "HierarchicalORTModule",
    "LogLevel",
    "LowtideError",
    "ORTModule",
    "PlanError",
    "profile_memory",
    "set_recomputable",
]
