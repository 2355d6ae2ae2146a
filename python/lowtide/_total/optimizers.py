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


class _Keywords(dict[str, Any]):
    """A step that raises calls no hook, but its keyword arguments go with its frame."""


class _Step(threading.local):
    undo: Callable[[], Any] | None = None  # Only its first call has an effect.


class StepWatch:
    """Its hooks end with it."""

    def __init__(self, prepare: Prepare) -> None:
        self._prepare = weakref.WeakMethod(prepare)
        self._step = _Step()
        watch = weakref.ref(self)

        def before(optimizer: optim.Optimizer, args: Any, kwargs: Any) -> Any:
            return own._enter(optimizer, args, kwargs) if (own := watch()) else None

        def after(*_: Any) -> None:
            if own := watch():
                own.end()

        weakref.finalize(self, register_optimizer_step_pre_hook(before).remove)
        weakref.finalize(self, register_optimizer_step_post_hook(after).remove)

    def end(self) -> None:
        if self._step.undo is not None:
            self._step.undo()

    def _enter(self, optimizer: optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """`args` begins with the optimizer. The update follows its closure, if it has one."""
        self.end()
        keywords = kwargs if isinstance(kwargs, _Keywords) else _Keywords(kwargs)
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if not callable(closure):
            self._begin(optimizer, keywords)
            return args, keywords
        of_step = weakref.ref(keywords)

        def then_begin() -> Any:
            self.end()
            loss = closure()
            if (alive := of_step()) is not None:
                self._begin(optimizer, alive)
            return loss

        if len(args) > 1:
            return (args[0], then_begin, *args[2:]), keywords
        keywords["closure"] = then_begin
        return args, keywords

    def _begin(self, optimizer: optim.Optimizer, keywords: _Keywords) -> None:
        prepare = self._prepare()
        if prepare is None or (prepared := prepare(optimizer)) is None:
            return
        cap, free = prepared
        # `foreach` takes temporaries for all weights at once, and the plain loop for one at a time.
        switched = [
            (group, group["foreach"])
            for group in optimizer.param_groups
            if group.get("foreach", False) is not False
            and not group.get("fused")
            and _TEMPORARIES * sum(w.nbytes for w in group["params"] if w.is_cuda) > free
        ]
        self._step.undo = weakref.finalize(keywords, _undo, [cap], switched)
        for group, _ in switched:
            group["foreach"] = False


def _undo(caps: list[C.ReservedCap], switched: list[tuple[dict[str, Any], Any]]) -> None:
    caps.clear()
    for group, foreach in switched:
        group["foreach"] = foreach
