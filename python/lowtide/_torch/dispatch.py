"""The dispatcher: ops, the modes that watch them, and the switches that choose their kernels."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch._ops import HigherOrderOperator, OpOverload
from torch._prims_common import suggest_memory_format
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
    is_traceable_wrapper_subclass,
)
from torch.utils._python_dispatch import _disable_current_modes as disable_current_modes

__all__ = [
    "HigherOrderOperator",
    "OpOverload",
    "TorchDispatchMode",
    "disable_current_modes",
    "enable_python_dispatcher",
    "is_traceable_wrapper_subclass",
    "suggest_memory_format",
]

make_wrapper_subclass = torch.Tensor._make_wrapper_subclass
without_autocast = torch._C._DisableAutocast
without_dispatch = torch._C._DisableTorchDispatch
without_subclass_functions = torch._C.DisableTorchFunctionSubclass

_OLD_VMAP = torch._C.DispatchKeySet(torch._C._dispatch_key_parse("VmapMode"))


def without_torch_function() -> Any:
    """Neither a mode nor a subclass sees the calls inside."""
    return torch._C.DisableTorchFunction()


def has_modes() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


@contextlib.contextmanager
def without_mode(mode: Any) -> Iterator[None]:
    """Takes one dispatch mode off the stack for a while, and leaves the others as they are."""
    with contextlib.ExitStack() as stack:
        above = []
        while _get_current_dispatch_mode() is not None:
            if (top := stack.enter_context(_pop_mode_temporarily())) is mode:
                break
            above.append(top)
        for other in reversed(above):
            _push_mode(other)
            stack.callback(_pop_mode)
        yield


def active_transform() -> str | None:
    """The tracer or transform that this thread runs under, which must see each op itself."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    keys = torch._C._TorchDispatchModeKey
    is_faked = has_modes() and any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )
    is_traced = torch._C._get_tracing_state() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return "a tracer" if is_faked or is_traced else None


@contextlib.contextmanager
def outside_transforms() -> Iterator[None]:
    with temporarily_clear_interpreter_stack(), torch._C._ExcludeDispatchKeyGuard(_OLD_VMAP):
        yield


def dispatch_keys(tensor: torch.Tensor) -> int:
    return torch._C._dispatch_keys(tensor).raw_repr()


def is_alias_of(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    return bool(torch._C._is_alias_of(tensor, other))  # type: ignore[attr-defined]


def is_unwritten_copy(a: torch.Tensor, b: torch.Tensor) -> bool:
    """The two still share their memory, as they do until one is written to."""
    native: Any = torch._C
    is_plain = all(type(t) in (torch.Tensor, torch.nn.Parameter) for t in (a, b))
    is_shared = is_plain and native._is_cow_tensor(a) and native._is_cow_tensor(b)
    return (
        is_shared
        and native._data_address(a) == native._data_address(b)
        and (a.stride(), a.storage_offset()) == (b.stride(), b.storage_offset())
    )


def attention_switches() -> tuple[Any, ...]:
    """What decides which kernel `scaled_dot_product_attention` calls."""
    cuda = torch.backends.cuda
    return (
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
        cuda.cudnn_sdp_enabled(),
        tuple(torch._C._get_sdp_priority_order()),
    )
