"""Runs one PythonOp for the C++ runtime."""

from __future__ import annotations

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._errors import CaptureError, StaleGraph
from lowtide._python_ops.invocation import (
    Context,
    HeldKey,
    Invocation,
    as_tuple,
    call_backward,
    held_tensors,
    replace_held,
)
from lowtide._python_ops.record import Record, TensorKind, shows
from lowtide._python_ops.registry import qualified_name, verdict
from lowtide._python_ops.settings import Settings, as_it_was
from lowtide._python_ops.sizes import Formula, features_of
from lowtide._python_ops.surroundings import Snapshot, Surroundings
from lowtide._state import Precision

_Layout = tuple[torch.Size, tuple[int, ...]]


@dataclass
class _Stash:
    """The ctx of one call. Saved tensors that are values of the graph are taken out of it, so that
    the plan decides whether they are kept or rebuilt."""

    context: Context
    loans: dict[HeldKey, tuple[_Layout, _Layout, bool]]  # Its layout, its carrier's, its flag.
    results: list[tuple[torch.Size, torch.dtype, torch.device] | None]
    operands: dict[int, tuple[torch.Size, torch.dtype]]  # By argument that gets a gradient.


@dataclass
class PythonOp:
    invocation: Invocation
    record: Record
    shapes: list[list[Formula | int]]  # By tensor result. An integer names a data-dependent size.
    precision: Precision

    @property
    def carriers(self) -> list[int]:
        """Those that backward is given, in order."""
        return sorted(set(self.record.lent.values()))

    @functools.cached_property
    def _settings(self) -> Settings:
        return Settings.of(Surroundings(self.invocation), ignored=self.record.written_names)

    def remember(self, _: list[Any]) -> list[Any]:
        # A Function that the user has declared recomputable may take note of its repeats.
        if self.record.left_behind and not verdict(qualified_name(self.invocation.function)):
            return [Snapshot(Surroundings(self.invocation))]
        return [self._settings.again()]

    def forward(self, arguments: list[Any]) -> list[Any]:
        remembered, *operands = arguments
        with self.precision.applied(), as_it_was(remembered):
            context, result = self.invocation.run(operands)
        results = as_tuple(result)
        tensors = [item for item in results if isinstance(item, torch.Tensor)]
        self._check(operands, results, tensors)

        carriers = [*operands, *tensors]
        loans = {}
        for key, saved in held_tensors(context).items():
            carrier = carriers[self.record.lent[key]] if key in self.record.lent else None
            if carrier is not None and shows(saved, carrier):
                loans[key] = _layout(saved), _layout(carrier), saved.requires_grad
                replace_held(context, key, None)
        context.dirty_tensors = context.non_differentiable = ()
        stash = _Stash(
            context,
            loans,
            [(r.shape, r.dtype, r.device) if torch.is_tensor(r) else None for r in results],
            {
                index: (operands[position].shape, operands[position].dtype)
                for index, position in self.invocation.differentiable.items()
            },
        )
        return [stash, *tensors]

    def backward(self, arguments: list[Any]) -> list[torch.Tensor | None]:
        stash: _Stash = arguments[0]
        carriers = dict(zip(self.carriers, arguments[1:], strict=False))
        context = copy.copy(stash.context)
        for key, (layout, carrier_layout, requires_grad) in stash.loans.items():
            saved = _rebuilt(carriers[self.record.lent[key]], layout, carrier_layout)
            if saved.requires_grad != requires_grad:
                saved = saved.detach().requires_grad_(requires_grad)
            replace_held(context, key, saved)

        given = iter(arguments[1 + len(carriers) :])
        gradients = [None if result is None else next(given) for result in stash.results]
        returned = call_backward(context, gradients, stash.results)
        return [
            None if returned[index] is None else returned[index].sum_to_size(shape).to(dtype)
            for index, (shape, dtype) in stash.operands.items()
        ]

    def _check(
        self, operands: list[Any], results: tuple[Any, ...], tensors: list[torch.Tensor]
    ) -> None:
        name = self.invocation.function.__name__
        recorded = self.record.results
        if len(results) != len(recorded) or not all(map(_is_as_recorded, results, recorded)):
            raise CaptureError(f"{name} returned other types or Python values than at capture")
        features = features_of(operands)
        unknown: dict[int, int] = {}
        for tensor, shape in zip(tensors, self.shapes, strict=True):
            for size, rule in zip(tensor.shape, shape, strict=True):
                if size != (
                    unknown.setdefault(rule, size) if isinstance(rule, int) else rule(features)
                ):
                    self.record.observe(operands, tensors)
                    raise StaleGraph(f"{name} returned sizes that its earlier runs did not suggest")


def _is_as_recorded(result: Any, recorded: Any) -> bool:
    if not isinstance(recorded, TensorKind):
        return type(result) is type(recorded) and bool(result == recorded)
    return isinstance(result, torch.Tensor) and (result.dtype, result.device, result.dim()) == (
        recorded.dtype,
        recorded.device,
        len(recorded.order),
    )


def _layout(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride()


def _rebuilt(carrier: torch.Tensor, layout: _Layout, carrier_layout: _Layout) -> torch.Tensor:
    if layout == carrier_layout == _layout(carrier) or (
        layout == carrier_layout and 0 in layout[1]
    ):
        return carrier
    if _layout(carrier) != carrier_layout:
        carrier = carrier.new_empty_strided(*carrier_layout).copy_(carrier)
    return carrier.as_strided(*layout)
