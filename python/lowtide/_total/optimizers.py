"""Keeps the step of the user's own optimizer within the limit."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from lowtide._native import C
from lowtide._runtime.optimizer import probe_step

_TEMPORARIES = 2  # Of a `foreach` step, as a multiple of its weights. AdamW's take half of that.
# Takes an optimizer that is about to step. Gives a cap for that step, and the memory free under it.
Prepare = Callable[[optim.Optimizer], "tuple[C.ReservedCap, int] | None"]


def state_copies(optimizer: optim.Optimizer) -> float | None:
    """Its state as a multiple of a weight's size. None for a class that cannot be tried out."""
    if not type(optimizer).__module__.startswith("torch.optim.") or isinstance(
        optimizer, (optim.LBFGS, optim.SparseAdam)
    ):
        return None
    most = 0.0
    for group in optimizer.param_groups:
        for dtype in {weight.dtype for weight in group["params"] if weight.is_floating_point()}:
            settings = {key: False for key in ("capturable", "differentiable") if key in group}
            twin, weight = probe_step(optimizer, group | settings, dtype, torch.device("cpu"))
            state = filter(torch.is_tensor, twin.state[weight].values())
            most = max(most, sum(tensor.nbytes for tensor in state) / weight.nbytes)
    return most


class _Step(threading.local):
    cap: C.ReservedCap | None = None
    switched: tuple[tuple[dict[str, Any], Any], ...] = ()  # Groups, with their own `foreach`.


class StepWatch:
    """Its hooks end with it."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = weakref.WeakMethod(prepare)
        self._step = _Step()
        watch = weakref.ref(self)

        def hook(method: Callable[..., None]) -> Callable[..., None]:
            return lambda optimizer, *_: method(own, optimizer) if (own := watch()) else None

        weakref.finalize(self, register_optimizer_step_pre_hook(hook(StepWatch._begin)).remove)
        weakref.finalize(self, register_optimizer_step_post_hook(hook(StepWatch.end)).remove)

    def end(self, *_: Any) -> None:
        """It also cleans up after a step that has raised, whose hook never ran."""
        for group, foreach in self._step.switched:
            group["foreach"] = foreach
        self._step.cap, self._step.switched = None, ()

    def _begin(self, optimizer: optim.Optimizer) -> None:
        self.end()
        prepare = self._prepare()
        if prepare is None or (prepared := prepare(optimizer)) is None:
            return
        self._step.cap, free = prepared
        # `foreach` takes temporaries for all weights at once, and the plain loop for one at a time.
        self._step.switched = tuple(
            (group, group["foreach"])
            for group in optimizer.param_groups
            if group.get("foreach", False) is not False
            and not group.get("fused")
            and _TEMPORARIES * sum(w.nbytes for w in group["params"] if w.is_cuda) > free
        )
        for group, _ in self._step.switched:
            group["foreach"] = False
