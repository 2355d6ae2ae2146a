"""What Lowtide needs of autograd's engine beyond its public interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def around_backward(
    outputs: Sequence[torch.Tensor], before: Callable[[], None], after: Callable[[], None]
) -> None:
    """Calls `before` whenever backward reaches one of `outputs`, and `after` when that ends."""

    def queue(_: Any) -> None:
        before()
        torch.autograd.Variable._execution_engine.queue_callback(after)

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
