"""Gives a packed output the shape that eager's has, with zeros at the padded positions."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from lowtide._lazy.stand_in import StandIn, describe
from lowtide._lazy.tensor import LazyTensor
from lowtide._torch.dispatch import without_subclass_functions
from lowtide._torch.pytree import tree_map_only


@dataclass(frozen=True)
class Spreading:
    """Between the two forms of one output."""

    dim: int  # Of the positions, after the batch. With 0, one dimension runs over both.
    index: torch.Tensor  # By packed row: its place among all the rows.
    slots: torch.Tensor  # By row: its packed row.
    shown: torch.Tensor  # By sequence and position: it is no padding.

    def shape(self, packed: torch.Tensor) -> list[int]:
        sizes = list(packed.shape)
        sizes[0], sizes[self.dim] = self.shown.shape if self.dim else 2 * [self.shown.numel()]
        return sizes

    def spread(self, packed: torch.Tensor) -> torch.Tensor:
        """By ops that keep a lazy tensor lazy."""
        lead = self.shown.shape if self.dim else (self.shown.numel(),)
        table = self._positions_first(packed)[0] if self.dim else packed
        padding = ~self.shown.view(*lead, *[1] * (table.dim() - 1))
        rows = table[self.slots.view(lead)]
        # A lazy tensor holds no memory to save, and any other is a private copy by now.
        fill = rows.masked_fill if isinstance(rows, LazyTensor) else rows.masked_fill_
        return fill(padding, 0).movedim(1, self.dim) if self.dim > 1 else fill(padding, 0)

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        """It has zeros for the padded positions too."""
        if self.dim:
            length = self.shown.size(1)
            rows = self._positions_first(padded)[self.index // length, self.index % length]
        else:
            rows = padded[self.index]
        padding = ~self.shown.view(-1)[self.index]
        rows = rows.masked_fill_(padding.view(-1, *[1] * (rows.dim() - 1)), 0)
        return rows.unsqueeze(0).movedim(1, self.dim) if self.dim else rows

    def _positions_first(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.movedim(self.dim, 1) if self.dim > 1 else tensor


def padded_output(packed: torch.Tensor, spreading: Spreading) -> torch.Tensor:
    """It takes no memory of its own until its values are used."""
    if isinstance(packed, LazyTensor) and packed._stays_lazy():
        return spreading.spread(packed)
    with without_subclass_functions():
        return LowtideSpread.apply(packed, spreading)  # type: ignore[no-any-return]


class SpreadTensor(StandIn):
    _packed: torch.Tensor
    _spreading: Spreading

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        def values(tensor: SpreadTensor) -> torch.Tensor:
            return tensor if is_question and tensor._dense is None else tensor._with_history()

        _, is_question = describe(function)
        with without_subclass_functions():
            args, kwargs = tree_map_only(SpreadTensor, values, (args, kwargs or {}))
            if is_question:
                return function(*args, **kwargs)
        return function(*args, **kwargs)

    def _build(self) -> torch.Tensor:
        if self._plain is None:
            with torch.inference_mode(False), torch.no_grad():
                packed = self._packed
                packed = packed._build() if isinstance(packed, StandIn) else packed
                self._plain = self._spreading.spread(packed.detach()).contiguous()
            del self._packed
        return self._plain


class LowtideSpread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, packed: torch.Tensor, spreading: Spreading) -> torch.Tensor:
        ctx.spreading = spreading
        ctx.set_materialize_grads(False)
        output = SpreadTensor._make(spreading.shape(packed), packed.dtype, packed.device)
        output._packed, output._spreading = packed, spreading
        return output

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> tuple[torch.Tensor | None, None]:
        return None if gradient is None else ctx.spreading.pack(gradient), None
