"""Results that a graph has left out, and that a replay of the call computes if they are used."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowtide._capture.replay import Replay
from lowtide._errors import LowtideError
from lowtide._lazy.stand_in import StandIn, describe
from lowtide._native import C
from lowtide._torch.autograd import is_in_backward
from lowtide._torch.dispatch import without_subclass_functions
from lowtide._torch.pytree import tree_leaves, tree_map_only

_GONE = (
    "the keys and values of this cache were left out to keep the memory budget, and can no longer "
    "be computed: {} has been modified since. Later calls keep them, as does use_cache=True."
)


class Deferral:
    """For one wrapper.

    A program that reads its cache after the optimizer's step does so from the start. So what is
    alive at the first step is computed then, and later steps let go of it.
    """

    def __init__(self) -> None:
        self.is_used = False
        self.has_deferred = False
        self._has_seen_step = False
        self._alive: weakref.WeakSet[_Batch] = weakref.WeakSet()

    def stand_ins(self, replay: Replay, sizes: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        if not self.has_deferred:
            self.has_deferred = True
            weak: Any = weakref.ref(self)
            handle = register_optimizer_step_pre_hook(lambda o, *_: weak()._before_step(o))
            weakref.finalize(self, handle.remove)
        batch = _Batch(self, replay, list(sizes))
        self._alive.add(batch)
        with without_subclass_functions():
            made = LowtideDeferred.apply(batch, sizes, *replay.inputs)
        return dict(zip(sizes, made, strict=True))

    def _before_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = {id(weight) for group in optimizer.param_groups for weight in group["params"]}
        affected = [batch for batch in self._alive if batch.reads(stepped)]
        for batch in affected:
            # A step inside backward has no memory to spare for a replay.
            batch.let_go(keeps_values=not (self._has_seen_step or is_in_backward()))
        self._has_seen_step |= bool(affected)


class _Batch:
    """What one call has deferred."""

    def __init__(self, deferral: Deferral, replay: Replay, positions: list[int]) -> None:
        self._deferral, self.positions = deferral, positions
        self._replay: Replay | None = replay
        self.differentiable = replay.graph.differentiable
        self._values: dict[int, torch.Tensor] | None = None
        read = [i for i, item in enumerate(replay.inputs) if torch.is_tensor(item)]
        read = [i for i in read if i not in replay.graph.updated]
        labels = replay.graph.labels
        self._checksums: C.Checksums | None = C.Checksums(
            [replay.inputs[i] for i in read], lambda place: _GONE.format(labels[read[place]])
        )

    def reads(self, ids: set[int]) -> bool:
        return self._replay is not None and any(id(item) in ids for item in self._replay.inputs)

    def replay(self) -> Replay:
        if self._replay is not None:
            self._replay.restore()
        if self._replay is None or self._checksums is None:
            raise LowtideError(_GONE.format("a weight"))
        self._checksums.verify(True)
        return self._replay

    def value(self, position: int) -> torch.Tensor:
        self._deferral.is_used = True
        if self._values is None:
            self._values = self.replay().values(self.positions)
        return self._values[position]

    def let_go(self, keeps_values: bool) -> None:
        try:
            if keeps_values and self._values is None:
                self._values = self.replay().values(self.positions)
        except LowtideError:
            pass  # Whoever reads them is told.
        self._replay = self._checksums = None


class DeferredTensor(StandIn):
    _batch: _Batch
    _position: int

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        arguments = args, kwargs or {}
        own = [item for item in tree_leaves(arguments) if isinstance(item, cls)]
        if describe(function)[1] and all(item._dense is None for item in own):
            with without_subclass_functions():
                return function(*args, **arguments[1])
        args, kwargs = tree_map_only(cls, cls._with_history, arguments)
        return function(*args, **kwargs)

    def _build(self) -> torch.Tensor:
        if self._plain is None:
            self._plain = self._batch.value(self._position).to(self.device).contiguous()
        return self._plain


def settle(attributes: dict[str, Any]) -> None:
    """Puts ordinary tensors, which capture can take, in the place of deferred ones."""
    for name, item in attributes.items():
        if isinstance(item, DeferredTensor):
            attributes[name] = item._with_history()


class LowtideDeferred(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, batch: _Batch, sizes: dict[int, torch.Tensor], *inputs: Any
    ) -> tuple[torch.Tensor, ...]:
        ctx.batch = batch
        ctx.set_materialize_grads(False)
        made = {i: DeferredTensor._make(t.shape, t.dtype, t.device) for i, t in sizes.items()}
        for position, tensor in made.items():
            tensor._batch, tensor._position = batch, position
        ctx.mark_non_differentiable(*(made[i] for i in made if i not in batch.differentiable))
        return tuple(made.values())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        given = {i: g for i, g in zip(ctx.batch.positions, gradients, strict=True) if g is not None}
        needs = ctx.needs_input_grad[2:]
        if not given:
            return (None,) * len(ctx.needs_input_grad)
        replay: Replay = ctx.batch.replay()
        replay.graph.announce()
        inputs, results = replay.differentiable(list(given))
        found = iter(
            torch.autograd.grad(
                [results[position] for position in given],
                [item for item, is_needed in zip(inputs, needs, strict=True) if is_needed],
                list(given.values()),
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        )
        return None, None, *(next(found) if is_needed else None for is_needed in needs)
