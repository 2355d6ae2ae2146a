"""Dynamo, which reads a model's bytecode, and the FX graphs that it makes."""

from __future__ import annotations

import contextlib
import linecache
from collections.abc import Iterator

import torch
from torch import fx
from torch._dynamo import config, convert_frame, pgo, utils, variables
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.exc import RestartAnalysis
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.guards import _get_closure_vars as closure_vars
from torch._dynamo.hooks import Hooks
from torch._dynamo.source import GlobalSource, LocalSource
from torch._dynamo.symbolic_convert import InstructionTranslator, InstructionTranslatorBase
from torch._dynamo.utils import CleanupManager
from torch._dynamo.variables import TensorVariable
from torch._dynamo.variables.base import ValueMutationNew
from torch._dynamo.variables.builder import GraphArg, wrap_fx_proxy
from torch._dynamo.variables.misc import DebuggingVariable, StringFormatVariable
from torch._dynamo.variables.tensor import SymNodeVariable, UnspecializedPythonVariable
from torch._guards import Guard
from torch.fx.graph_module import _get_attr as attribute_of

__all__ = [
    "CleanupManager", "DebuggingVariable", "GlobalSource", "GraphArg", "Guard", "GuardBuilder",
    "Hooks", "InstructionTranslator", "InstructionTranslatorBase", "LocalSource", "RestartAnalysis",
    "StringFormatVariable", "SymNodeVariable", "TensorVariable", "UnspecializedPythonVariable",
    "ValueMutationNew", "attribute_of", "closure_vars", "config", "convert_frame",
    "create_call_function", "install_guard", "pgo", "utils", "variables", "wrap_fx_proxy",
]  # fmt: skip

# The functions that Dynamo answers with True, and Python with False.
COMPILING_TESTS = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    torch._dynamo.external_utils.is_compiling,
    torch._utils.is_compiling,
)


@contextlib.contextmanager
def forgetting_sources() -> Iterator[None]:
    """FX keeps each graph's Python source for ever, for tracebacks. Ours are never run."""
    sources = fx.graph_module._loader.eval_cache
    known = set(sources)
    try:
        yield
    finally:
        for name in sources.keys() - known:
            del sources[name]
            linecache.cache.pop(name, None)
