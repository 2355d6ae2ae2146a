"""What Lowtide needs of autograd's engine beyond its public interface."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import (
    _get_current_dispatch_mode,
    _pop_mode,
    _pop_mode_temporarily,
    _push_mode,
)


def around_backward(
    outputs: Sequence[torch.Tensor], before: Callable[[], None], after: Callable[[], None]
) -> None:
    """Calls `before` whenever backward reaches one of `outputs`, and `after` when that ends.

    `after` follows the callbacks that others queue during backward, such as DDP's and FSDP's.
    """
    engine = torch.autograd.Variable._execution_engine

    def queue(_: Any) -> None:
        before()
        engine.queue_callback(lambda: engine.queue_callback(after))

    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(queue)


def innermost_pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None


def backward_retains_graph() -> bool:
    return torch._C._autograd._get_current_graph_task_keep_graph()


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def active_transform() -> str | None:
    """The tracer or transform that this thread runs under, which must see each op itself."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    keys = torch._C._TorchDispatchModeKey
    is_faked = torch._C._len_torch_dispatch_stack() > 0 and any(
        torch._C._get_dispatch_mode(key) is not None for key in (keys.FAKE, keys.PROXY)
    )
    is_traced = torch._C._get_tracing_state() or torch.fx._symbolic_trace.is_fx_symbolic_tracing()
    return "a tracer" if is_faked or is_traced else None


@contextlib.contextmanager
def without_pack_hooks(is_ours: Callable[[Any], bool]) -> Iterator[None]:
    """Takes the innermost hooks for saved tensors away for a while, as far as they are ours."""
    autograd: Any = torch._C._autograd
    with contextlib.ExitStack() as stack:
        while (hooks := autograd._top_saved_tensors_default_hooks(False)) and is_ours(hooks[0]):
            autograd._pop_saved_tensors_default_hooks()
            stack.callback(autograd._push_saved_tensors_default_hooks, *hooks)
        yield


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
