"""What Lowtide needs of autograd's engine beyond its public interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch


def after_backward(outputs: Sequence[torch.Tensor], callback: Callable[[], None]) -> None:
    """Calls `callback` at the end of each backward that passes through one of `outputs`."""

    def queue(_: Any) -> None:
        torch.autograd.Variable._execution_engine.queue_callback(callback)

    for output in outputs:
        if output.grad_fn is not None:
            output.grad_fn.register_prehook(queue)


def innermost_pack_hook() -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks[0] if hooks else None
