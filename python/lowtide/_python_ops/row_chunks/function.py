"""A Function that runs another on one chunk of rows after another."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import once_differentiable

from lowtide._python_ops.invocation import (
    Context,
    HeldKey,
    as_tuple,
    call_backward,
    call_forward,
    held_tensors,
    replace_held,
)
from lowtide._state import Precision


@dataclass(frozen=True)
class RowLayout:
    """Where a Function's arguments have their rows. All its tensor results have them there too."""

    positions: tuple[int, ...]
    axis: int

    def count(self, arguments: Sequence[Any]) -> int:
        return int(arguments[self.positions[0]].shape[self.axis])

    def part(self, arguments: Sequence[Any], start: int, count: int) -> list[Any]:
        return [
            self.rows(item, start, count) if index in self.positions else item
            for index, item in enumerate(arguments)
        ]

    def rows(self, tensor: torch.Tensor | None, start: int, count: int) -> torch.Tensor | None:
        return None if tensor is None else tensor.narrow(self.axis, start, count).contiguous()


@dataclass(frozen=True)
class RowChunks:
    function: Any
    layout: RowLayout
    rows: int
    # What forward saves is small. Otherwise backward runs each chunk's forward again.
    keeps_contexts: bool

    def ranges(self, count: int) -> Iterator[tuple[int, int]]:
        for start in range(0, max(count, 1), self.rows):
            yield start, min(self.rows, count - start)

    def as_function(self) -> Any:
        """Under the same names, so that plans and reports know it."""
        names = {name: getattr(self.function, name) for name in ("__module__", "__qualname__")}
        members = {"chunks": self, "__wrapped__": self.function, **names}
        return type(self.function.__name__, (InRowChunks,), members)


@dataclass
class _Shell:
    """One chunk's ctx without its tensors, which the whole call's holds where a plan sees them."""

    context: Context
    arguments: dict[HeldKey, int]  # By key of held_tensors(): the argument that it is.
    own: dict[HeldKey, tuple[int, torch.Size]]  # Its offset in the table for its key, its shape.


class InRowChunks(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        chunks: RowChunks = ctx._forward_cls.chunks
        layout, count = chunks.layout, chunks.layout.count(arguments)
        results: list[Any] = []
        tables: dict[HeldKey, list[torch.Tensor]] = {}
        ctx.shells = []
        for start, size in chunks.ranges(count):
            given = layout.part(arguments, start, size)
            context, result = call_forward(chunks.function, given, ctx.needs_input_grad)
            pieces = as_tuple(result)
            results = results or [_with_rows(piece, layout, count) for piece in pieces]
            for whole, piece in zip(results, pieces, strict=True):
                if isinstance(piece, torch.Tensor):
                    whole.narrow(layout.axis, start, size).copy_(piece)
            constant = [any(p is t for t in context.non_differentiable) for p in pieces]
            if chunks.keeps_contexts:
                ctx.shells.append(_emptied(context, given, tables))
            del context

        ctx.keys, ctx.precision = list(tables), Precision.current()
        ctx.others = [None if isinstance(item, torch.Tensor) else item for item in arguments]
        ctx.results = [
            (r.shape, r.dtype, r.device) if torch.is_tensor(r) else None for r in results
        ]
        tensors = [item if isinstance(item, torch.Tensor) else None for item in arguments]
        ctx.save_for_backward(*tensors, *map(torch.cat, tables.values()))
        ctx.mark_non_differentiable(*(r for r, flag in zip(results, constant, strict=True) if flag))
        ctx.set_materialize_grads(False)
        return tuple(results) if isinstance(result, tuple) else results[0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        chunks: RowChunks = ctx._forward_cls.chunks
        saved, layout = ctx.saved_tensors, chunks.layout
        arguments = [b if a is None else a for a, b in zip(saved, ctx.others, strict=False)]
        tables = dict(zip(ctx.keys, saved[len(arguments) :], strict=True))
        totals: list[Any] = [None] * len(arguments)
        for number, (start, size) in enumerate(chunks.ranges(layout.count(arguments))):
            given = layout.part(arguments, start, size)
            if chunks.keeps_contexts:
                context = _refilled(ctx.shells[number], given, tables)
            else:
                with ctx.precision.applied():
                    context = call_forward(chunks.function, given, ctx.needs_input_grad)[0]
            kinds = [
                kind and (_resized(kind[0], layout.axis, size), *kind[1:]) for kind in ctx.results
            ]
            incoming = [layout.rows(gradient, start, size) for gradient in gradients]
            found = call_backward(context, incoming, kinds)
            del context
            for index, is_needed in enumerate(ctx.needs_input_grad):
                if is_needed and found[index] is not None:
                    rows = (layout.axis, start, size) if index in layout.positions else None
                    totals[index] = _added(totals[index], found[index], arguments[index], rows)
            del found
        return tuple(
            t if t is None else t.to(a.dtype) for t, a in zip(totals, arguments, strict=True)
        )


def _resized(shape: torch.Size, axis: int, size: int) -> torch.Size:
    return torch.Size((*shape[:axis], size, *shape[axis + 1 :]))


def _with_rows(piece: Any, layout: RowLayout, count: int) -> Any:
    is_tensor = isinstance(piece, torch.Tensor)
    return piece.new_empty(_resized(piece.shape, layout.axis, count)) if is_tensor else piece


def _added(
    total: torch.Tensor | None,
    piece: torch.Tensor,
    argument: torch.Tensor,
    rows: tuple[int, int, int] | None,
) -> torch.Tensor:
    wide = argument.dtype if rows else torch.promote_types(argument.dtype, torch.float32)
    total = argument.new_zeros(argument.shape, dtype=wide) if total is None else total
    target = total.narrow(*rows) if rows else total
    target += piece.sum_to_size(target.shape)
    return total


def _emptied(
    context: Context, given: list[Any], tables: dict[HeldKey, list[torch.Tensor]]
) -> _Shell:
    shell = _Shell(context, {}, {})
    for key, held in held_tensors(context).items():
        if places := [index for index, item in enumerate(given) if item is held]:
            shell.arguments[key] = places[0]
        elif held.is_contiguous():
            pieces = tables.setdefault(key, [])
            shell.own[key] = sum(map(len, pieces)), held.shape
            pieces.append(held.detach().view(-1))
        else:
            continue
        replace_held(context, key, None)
    context.non_differentiable = ()
    return shell


def _refilled(shell: _Shell, given: list[Any], tables: dict[HeldKey, torch.Tensor]) -> Context:
    context = copy.copy(shell.context)
    for key, index in shell.arguments.items():
        item, is_needed = given[index], context.needs_input_grad[index]
        replace_held(
            context,
            key,
            item if item.requires_grad == is_needed else item.detach().requires_grad_(is_needed),
        )
    for key, (offset, shape) in shell.own.items():
        replace_held(context, key, tables[key].narrow(0, offset, shape.numel()).view(shape))
    return context
