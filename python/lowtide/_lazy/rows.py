"""Tables of rows that follow from one lazy output, and can be computed a few rows at a time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._native import C
from lowtide._torch.pytree import tree_leaves, tree_map


@dataclass(frozen=True, eq=False)
class Rows:
    """The output itself, unless `parent` or `call` is set."""

    output: C.LazyOutput
    shape: tuple[int, ...]  # The last dimension runs along a row.
    dtype: torch.dtype
    differentiable: bool
    steps: int = 0  # The ops that lead here, each of which makes rows of its own.
    parent: Rows | None = None
    index: torch.Tensor | None = None  # For each row, its number in `parent`.
    call: RowCall | None = None

    @property
    def count(self) -> int:
        return math.prod(self.shape[:-1])

    def numbers(self) -> torch.Tensor:
        """The number of each row, in the shape of all dimensions but the last."""
        return torch.arange(self.count, device=self.output.placeholder.device).view(self.shape[:-1])

    def select(self, numbers: torch.Tensor, differentiable: bool) -> Rows:
        return dataclasses.replace(
            self,
            shape=(*numbers.shape, self.shape[-1]),
            differentiable=differentiable and self.differentiable,
            parent=self,
            index=numbers.reshape(-1),
            call=None,
        )

    def in_output(self, index: torch.Tensor) -> torch.Tensor | None:
        """Where these rows are in the output, if they are its own."""
        if self.parent is not None and self.index is not None:
            return self.parent.in_output(self.index[index])
        return index if self.call is None else None


@dataclass(frozen=True)
class PerRow:
    """An ordinary tensor among a call's arguments, with one entry for each row."""

    entries: torch.Tensor


class RowCall:
    """A PyTorch function that treats rows independently, with Rows and PerRow for arguments."""

    def __init__(self, function: Callable[..., Any], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, (args, kwargs)
        self.inputs = [item for item in tree_leaves(self._arguments) if isinstance(item, Rows)]
        self.steps = 1 + sum({id(rows): rows.steps for rows in self.inputs}.values())
        self.differentiable = torch.is_grad_enabled() and any(r.differentiable for r in self.inputs)
        kind = self._device_type = self.inputs[0].output.placeholder.device.type
        self._autocast = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def run(self, index: torch.Tensor, rows_of: Callable[[Rows], torch.Tensor]) -> Any:
        """The chunks have as many dimensions as the whole, so that `dim` keeps its meaning."""
        lead = (1,) * (len(self.inputs[0].shape) - 2) + (len(index),)

        def chunk_of(item: Any) -> Any:
            if not isinstance(item, (Rows, PerRow)):
                return item
            chunk = rows_of(item) if isinstance(item, Rows) else item.entries[index]
            return chunk.view(*lead, *chunk.shape[1:])

        args, kwargs = tree_map(chunk_of, self._arguments)
        with torch.autocast(self._device_type, *self._autocast):
            return self._function(*args, **kwargs)


class Chunk:
    """Computes some rows. With gradients enabled, the output's rows are leaves of autograd."""

    def __init__(self, whole: torch.Tensor | None = None) -> None:
        """With `whole`, a matrix of all the output's rows, they are taken from there instead."""
        self._whole = whole
        self.leaves: list[tuple[torch.Tensor, torch.Tensor]] = []  # Row numbers and rows.
        self._known: dict[tuple[int, int], tuple[torch.Tensor, torch.Tensor]] = {}

    def call(self, call: RowCall, index: torch.Tensor) -> Any:
        return call.run(index, lambda rows: self.matrix(rows, index))

    def matrix(self, rows: Rows, index: torch.Tensor) -> torch.Tensor:
        key = id(rows), id(index)
        if key not in self._known:
            with torch.set_grad_enabled(torch.is_grad_enabled() and rows.differentiable):
                matrix = self._compute(rows, index)
            self._known[key] = index, matrix if rows.differentiable else matrix.detach()
        return self._known[key][1]

    def _compute(self, rows: Rows, index: torch.Tensor) -> torch.Tensor:
        if rows.parent is not None and rows.index is not None:
            return self.matrix(rows.parent, rows.index[index])
        if rows.call is not None:
            result: torch.Tensor = self.call(rows.call, index)
            return result.reshape(len(index), rows.shape[-1])
        if self._whole is not None:
            return self._whole[index]
        matrix = rows.output.rows(index)
        if torch.is_grad_enabled():
            self.leaves.append((index, matrix.requires_grad_()))
        return matrix
