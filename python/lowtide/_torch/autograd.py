"""What Lowtide needs of autograd's engine beyond its public interface."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

next_sequence_number = torch._C._autograd._get_sequence_nr  # That of the next node to be made.
running_node = torch._C._current_autograd_node
set_grad_enabled = torch._C._set_grad_enabled  # The call that Dynamo puts into its graphs.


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
def pack_hooks_ignored() -> Iterator[None]:
    before = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(before)
