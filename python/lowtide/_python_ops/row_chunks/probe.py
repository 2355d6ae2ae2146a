"""Tries a Function on a few of its rows, together and apart, to see if it keeps them apart."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._native import C
from lowtide._profiler import measure_memory
from lowtide._python_ops.invocation import (
    Invocation,
    Shared,
    as_tuple,
    call_backward,
    call_forward,
    held_tensors,
)
from lowtide._python_ops.row_chunks.function import RowLayout
from lowtide._python_ops.surroundings import Surroundings
from lowtide._python_ops.trial import copies_of, undone
from lowtide._state import Precision, RandomState, host_random_state, preserved_randomness
from lowtide._torch.dispatch import TorchDispatchMode
from lowtide._torch.pytree import tree_leaves
from lowtide._torch.schemas import bind_arguments, written_tensors

# No other size is likely to equal the first, so a dimension of that size is known to be the rows.
_ROWS, _FEWER_ROWS = 13, 5
# A product rounds differently with another number of rows.
_TOLERANCE, _TOLERANCE_16_BIT = 1e-4, 2e-2
_SMALL = 8  # What a Function saves or returns for a row is so many times less than it works in.


@dataclass(frozen=True)
class RowCosts:
    row_bytes: int
    fixed_bytes: int
    saves_little: bool


@dataclass
class _Run:
    by_row: list[torch.Tensor]  # The results, and the gradients of the arguments that have rows.
    sums: list[torch.Tensor]  # A projection of each other gradient.
    constants: list[Any]
    peak: int
    saved: int
    peak_of_rows: int = 0  # Of the tensors that have them.


class _Mixes(Exception):
    pass


def probe(
    function: Any, arguments: Sequence[Any], needs: tuple[bool, ...], layout: RowLayout
) -> RowCosts | None:
    """None unless chunks are safe and would save memory. Nothing is left changed."""
    count = layout.count(arguments)
    picks = torch.arange(_ROWS, device=arguments[layout.positions[0]].device) * count // _ROWS
    sample = [
        item.index_select(layout.axis, picks.to(item.device)) if index in layout.positions else item
        for index, item in enumerate(arguments)
    ]
    objects = tuple(Shared(item) for item in arguments if not isinstance(item, torch.Tensor))
    with (
        torch.no_grad(),
        preserved_randomness(),
        undone(Surroundings(Invocation(function, objects, ()))) as (before, has_spread),
    ):
        random = RandomState(), host_random_state()
        try:
            # The first run lets a Triton kernel tune itself.
            whole, *parts = (
                _run(function, sample, needs, layout, start, size)
                for start, size in (
                    (0, _ROWS),
                    (0, _FEWER_ROWS),
                    (_FEWER_ROWS, _ROWS - _FEWER_ROWS),
                )
            )
        except Exception:  # An argument may state the number of rows, for one.
            return None
        has_effects = has_spread() or before.changed_places() or before.changed_containers()
        if has_effects or random != (RandomState(), host_random_state()):
            return None
    is_coarse = any(enabled for enabled, _ in Precision.current().settings) or any(
        torch.is_tensor(item) and item.is_floating_point() and item.itemsize < 4 for item in sample
    )
    if not _agree(whole, parts, layout.axis, _TOLERANCE_16_BIT if is_coarse else _TOLERANCE):
        return None
    # With so few rows the peak may come at another op than with many, so its growth is too little.
    growth = (parts[1].peak - parts[0].peak) // (_ROWS - 2 * _FEWER_ROWS)
    row = max(growth, whole.peak_of_rows // _ROWS)
    returned = sum(tensor.nbytes for tensor in whole.by_row) // _ROWS
    if row <= 2 * returned:
        return None
    return RowCosts(
        row, max(parts[0].peak - _FEWER_ROWS * growth, 0), _SMALL * whole.saved < _ROWS * row
    )


def _run(
    function: Any,
    sample: list[Any],
    needs: tuple[bool, ...],
    layout: RowLayout,
    start: int,
    size: int,
) -> _Run:
    with copies_of(layout.part(sample, start, size)) as given, measure_memory() as profile:
        versions = [getattr(item, "_version", None) for item in given]
        with (watch := _RowsStayApart(size)):
            context, result = call_forward(function, given, needs)
        results = as_tuple(result)
        tensors = [item for item in results if isinstance(item, torch.Tensor)]
        lead = given[layout.positions[0]].shape[: layout.axis + 1]
        is_written = versions != [getattr(item, "_version", None) for item in given]
        if (
            is_written
            or context.dirty_tensors
            or any(t.shape[: len(lead)] != lead for t in tensors)
        ):
            raise _Mixes
        held = held_tensors(context).values()
        saved = sum(t.nbytes for t in held if not any(t is item for item in given))
        run = _Run(
            [t.clone() for t in tensors],
            [],
            [r for r in results if not torch.is_tensor(r)],
            0,
            saved,
        )
        if any(needs):
            incoming = [_gradient_for(item, context, layout.axis, start) for item in results]
            kinds = [(r.shape, r.dtype, r.device) if torch.is_tensor(r) else None for r in results]
            watch.may_sum = any(needs[i] for i in range(len(needs)) if i not in layout.positions)
            with watch:
                found = call_backward(context, incoming, kinds)
            for index, gradient in enumerate(found[: len(needs)]):
                if needs[index] and gradient is not None and index in layout.positions:
                    run.by_row.append(gradient)
                elif needs[index] and gradient is not None:
                    gradient = torch.atleast_1d(gradient)
                    run.sums.append((gradient @ _pattern(gradient, -1, 0)).float())
    run.peak, run.peak_of_rows = profile.peak_bytes, watch.peak
    return run


def _pattern(like: torch.Tensor, axis: int, start: int) -> torch.Tensor:
    numbers = torch.arange(start, start + like.shape[axis], device=like.device)
    return (numbers.float().sin() + 0.25).to(like.dtype)


def _gradient_for(result: Any, context: Any, axis: int, start: int) -> torch.Tensor | None:
    is_constant = any(result is item for item in context.non_differentiable)
    if not torch.is_tensor(result) or not result.is_floating_point() or is_constant:
        return None
    pattern = _pattern(result, axis, start).view(-1, *[1] * (result.dim() - axis - 1))
    return pattern.expand_as(result).contiguous()


def _agree(whole: _Run, parts: list[_Run], axis: int, tolerance: float) -> bool:
    outlines = [(len(run.by_row), len(run.sums), run.constants) for run in (whole, *parts)]
    if not whole.by_row or any(outline != outlines[0] for outline in outlines):
        return False
    joined = [torch.cat(pieces, axis) for pieces in zip(*(p.by_row for p in parts), strict=True)]
    added = [a + b for a, b in zip(*(p.sums for p in parts), strict=True)]
    pairs = [
        (a.double(), b.double())
        for a, b in zip([*whole.by_row, *whole.sums], [*joined, *added], strict=True)
    ]
    # Rows that all give zero, such as ignored ones, would show nothing.
    return bool(pairs[0][0].any()) and all(
        a.shape == b.shape and bool((a - b).norm() <= tolerance * a.norm()) for a, b in pairs
    )


class _RowsStayApart(TorchDispatchMode):
    """Refuses an op that reduces the rows. A clip by their norm might not act on a sample."""

    def __init__(self, rows: int) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._is_watching = rows == _ROWS
        self.may_sum = False  # As for a weight's gradient.
        self.peak = 0  # Of the tensors with rows that the ops have made.
        self._alive: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if C.is_collective(str(func)):
            raise _Mixes
        result = func(*args, **(kwargs or {}))
        name = func.overloadpacket.__name__
        is_sum = name.removesuffix("_") in ("mm", "addmm", "bmm", "sum", "index_add", "add")
        is_harmless = func.is_view or name.startswith("new_") or (self.may_sum and is_sum)
        if self._is_watching and not is_harmless and _has_rows(args) and not _has_rows(result):
            raise _Mixes
        is_new = not (
            func.is_view or written_tensors(func, bind_arguments(func, args, kwargs or {}))
        )
        self._alive.update(
            t.untyped_storage() for t in tree_leaves(result) if is_new and _has_rows(t)
        )
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self._alive))
        return result


def _has_rows(tree: Any) -> bool:
    sizes = (size for item in tree_leaves(tree) if torch.is_tensor(item) for size in item.shape)
    return _ROWS in sizes
