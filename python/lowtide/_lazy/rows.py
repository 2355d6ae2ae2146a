"""Tables of rows that follow from lazy outputs, and can be computed a few rows at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._native import C
from lowtide._state import snapshot
from lowtide._torch.pytree import tree_leaves, tree_map


@dataclass(frozen=True, eq=False)
class Operand:
    """An ordinary tensor among a call's arguments, as it was at that call."""

    values: torch.Tensor
    rank: int  # So many of its first dimensions run over the rows. With none, all rows share it.
    history: torch.Tensor | None  # If it gets a gradient.

    @staticmethod
    def of(tensor: torch.Tensor, lead: tuple[int, ...] = (), tail: int | None = None) -> Operand:
        """With `tail`, all but its last `tail` dimensions are broadcast to `lead`."""

        def spread(item: torch.Tensor) -> torch.Tensor:
            return item if tail is None else item.expand(*lead, *item.shape[item.dim() - tail :])

        is_followed = tensor.requires_grad and torch.is_grad_enabled()
        history = C.with_same_history(spread(tensor.view_as(tensor))) if is_followed else None
        return Operand(spread(snapshot(tensor)), len(lead), history)

    def places(self, index: torch.Tensor) -> tuple[torch.Tensor, ...]:
        """Indexing with these copies those rows alone, whatever its strides."""
        found: list[torch.Tensor] = []
        for size in reversed(self.values.shape[: self.rank]):
            found.insert(0, index % size)
            index = index // size
        return tuple(found)


Origin = C.LazyOutput | Operand  # What a gradient of rows ends in.


@dataclass(frozen=True, eq=False)
class Rows:
    """The first of `outputs` itself, unless `parent` or `call` is set."""

    outputs: tuple[C.LazyOutput, ...]
    origins: tuple[Origin, ...]
    shape: tuple[int, ...]  # The last dimension runs along a row.
    dtype: torch.dtype
    # The calls that lead here and their wide operands, each of which makes rows of its own.
    steps: frozenset[int] = frozenset()
    parent: Rows | None = None
    index: torch.Tensor | None = None  # For each row, its number in `parent`.
    call: RowCall | None = None
    axis: int = -1  # Where the tensor that stands for them has that last dimension.
    stacked: tuple[Rows, ...] = ()  # If they are these, along a new first dimension.

    @staticmethod
    def of(output: C.LazyOutput) -> Rows:
        model = output.placeholder
        return Rows((output,), (output,) if output.ports else (), tuple(model.shape), model.dtype)

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def device(self) -> torch.device:
        return self.outputs[0].placeholder.device

    @property
    def tensor_shape(self) -> tuple[int, ...]:
        *lead, width = self.shape
        lead.insert(self.axis % len(self.shape), width)
        return tuple(lead)

    def numbers(self) -> torch.Tensor:
        """The number of each row, in the shape of all dimensions but the last."""
        return torch.arange(self.count, device=self.device).view(self.shape[:-1])

    def select(self, numbers: torch.Tensor, differentiable: bool, axis: int = -1) -> Rows:
        return dataclasses.replace(
            self,
            shape=(*numbers.shape, self.shape[-1]),
            origins=self.origins if differentiable else (),
            parent=self,
            index=numbers.reshape(-1),
            call=None,
            axis=axis,
            stacked=(),
        )

    def selection(self, numbers: torch.Tensor) -> tuple[Rows, torch.Tensor]:
        """The table that these rows are first selected from, and their numbers in it."""
        if self.parent is not None and self.index is not None:
            return self.parent.selection(self.index[numbers])
        return self, numbers


class RowCall:
    """A PyTorch function that treats rows independently, with Rows and Operands for tensors."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)
        leaves = tree_leaves(self._arguments)
        self.inputs = [item for item in leaves if isinstance(item, Rows)]
        operands = [item for item in leaves if isinstance(item, Operand)]
        self.outputs = _joined(rows.outputs for rows in self.inputs)
        followed = [operand for operand in operands if operand.history is not None]
        origins = _joined([*(rows.origins for rows in self.inputs), followed])
        self.origins: tuple[Origin, ...] = origins if torch.is_grad_enabled() else ()
        first = self.inputs[0]
        wide = [id(o) for o in operands if o.rank and o.values.shape[o.rank :] == first.shape[-1:]]
        self.steps = frozenset({id(self), *wide}).union(*(rows.steps for rows in self.inputs))
        kind = self._device_type = first.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(self, count: int, chunk_of: Callable[[Rows | Operand], torch.Tensor]) -> Any:
        """The chunks have as many dimensions as the whole, so that `dim` keeps its meaning."""
        lead = (1,) * (len(self.inputs[0].shape) - 2) + (count,)

        def given(item: Any) -> Any:
            if not isinstance(item, (Rows, Operand)):
                return item
            chunk = chunk_of(item)
            is_shared = isinstance(item, Operand) and not item.rank
            return chunk if is_shared else chunk.view(*lead, *chunk.shape[1:])

        args, kwargs = tree_map(given, self._arguments)
        with torch.autocast(self._device_type, *self._autocast, cache_enabled=False):
            return self._function(*args, **kwargs)

    def sample(self) -> Any:
        """Its result for one row of zeros."""

        def zeros(item: Rows | Operand) -> torch.Tensor:
            if isinstance(item, Rows):
                return torch.zeros(1, item.shape[-1], dtype=item.dtype, device=item.device)
            values = item.values
            return values.new_zeros(1, *values.shape[item.rank :]) if item.rank else values

        return self.run(1, zeros)


def _joined(groups: Iterable[Iterable[Any]]) -> tuple[Any, ...]:
    return tuple(dict.fromkeys(item for group in groups for item in group))


class Chunk:
    """Computes some rows. With gradients enabled, those of the origins are leaves of autograd."""

    def __init__(self, wholes: Mapping[Origin, torch.Tensor] | None = None) -> None:
        """The origins among `wholes` take their rows from there, with history."""
        self._wholes = wholes or {}
        self.leaves: list[tuple[Origin, torch.Tensor, torch.Tensor]] = []  # With their numbers.
        self._known: dict[tuple[int, ...], tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, call: RowCall, index: torch.Tensor) -> Any:
        return call.run(
            len(index),
            lambda item: (self.matrix if isinstance(item, Rows) else self._operand)(item, index),  # type: ignore[arg-type]
        )

    def matrix(self, rows: Rows, index: torch.Tensor) -> torch.Tensor:
        key = id(rows), id(index), torch.is_grad_enabled()
        if key not in self._known:
            with torch.set_grad_enabled(torch.is_grad_enabled() and bool(rows.origins)):
                matrix = self._compute(rows, index)
            self._known[key] = index, matrix if rows.origins else matrix.detach()
        return self._known[key][1]

    def _compute(self, rows: Rows, index: torch.Tensor) -> torch.Tensor:
        if rows.parent is not None and rows.index is not None:
            return self.matrix(rows.parent, rows.index[index])
        if rows.call is not None:
            result: torch.Tensor = self.call(rows.call, index)
            return result.reshape(len(index), rows.shape[-1])
        (output,) = rows.outputs
        if output in self._wholes:
            return self._wholes[output].flatten(0, -2)[index]
        return self._leaf(output, index, output.rows(index))

    def _operand(self, operand: Operand, index: torch.Tensor) -> torch.Tensor:
        chunk = self._wholes.get(operand, operand.values)[operand.places(index)]
        is_leaf = operand.history is not None and operand not in self._wholes
        return self._leaf(operand, index, chunk.detach()) if is_leaf else chunk

    def _leaf(self, origin: Origin, index: torch.Tensor, chunk: torch.Tensor) -> torch.Tensor:
        if torch.is_grad_enabled():
            self.leaves.append((origin, index, chunk.requires_grad_()))
        return chunk
