"""The functions that make rows from rows, so that their results are lazy too."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from lowtide._lazy.rows import Operand, RowCall, Rows
from lowtide._torch.pytree import tree_leaves, tree_map

Function = Callable[..., Any]

_MOST_STACKED = 8


def mapped(call: RowCall) -> Any:
    rows, sample = call.inputs[0], call.sample()
    if not isinstance(sample, torch.Tensor) or sample.device != rows.device:
        return NotImplemented
    origins = call.origins if sample.is_floating_point() else ()
    shape = (*rows.shape[:-1], sample.shape[-1])
    return Rows(call.outputs, origins, shape, sample.dtype, call.steps, call=call, axis=rows.axis)


def is_along_rows(rows: Rows, dim: Any) -> bool:
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    axis, rank = rows.axis % len(rows.shape), len(rows.shape)
    return len(dims) == 1 and type(dims[0]) is int and dims[0] in (axis, axis - rank)


def broadcast_call(function: Function, *args: Any, **kwargs: Any) -> RowCall | None:
    """For a function whose tensors broadcast against each other, but for their last dimension."""
    leaves = tree_leaves((args, kwargs))
    rows = next(item for item in leaves if isinstance(item, Rows))
    lead = rows.shape[:-1]
    for item in leaves:
        if isinstance(item, Rows) and (item.shape[:-1] != lead or item.device != rows.device):
            return None
        if torch.is_tensor(item):
            pairs = zip(item.shape[-2::-1], lead[::-1], strict=False)
            is_spread = item.dim() <= len(rows.shape) and all(a in (1, b) for a, b in pairs)
            if not is_spread or item.layout != torch.strided:
                return None

    def prepared(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        is_shared = item.dim() == 0 or item.numel() == item.shape[-1]
        return Operand.of(item) if is_shared else Operand.of(item, lead, tail=1)

    return RowCall(function, *tree_map(prepared, (args, kwargs)))


def elementwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    call = broadcast_call(function, *args, **kwargs)
    return NotImplemented if call is None else mapped(call)


def cast(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    if function.__name__ == "type_as" and isinstance(rows, Rows) and len(args) == 1:
        function, args = torch.Tensor.to, (args[0].device, args[0].dtype)
    others = tree_leaves((args, kwargs))
    if not isinstance(rows, Rows) or any(isinstance(a, (Rows, torch.Tensor)) for a in others):
        return NotImplemented
    sample = torch.zeros(1, dtype=rows.dtype, device=rows.device)
    result = function(sample, *args, **kwargs)
    if result is sample or not isinstance(result, torch.Tensor):
        return rows if result is sample else result
    return mapped(RowCall(function, (rows, *args), kwargs))


def scanned(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """As a softmax. Its first argument after the rows is `dim`."""
    if not isinstance(rows, Rows) or not is_along_rows(
        rows, args[0] if args else kwargs.get("dim")
    ):
        return NotImplemented
    args, kwargs = ((-1, *args[1:]), kwargs) if args else (args, kwargs | {"dim": -1})
    return mapped(RowCall(function, (rows, *args), kwargs))


def _reselected(join: Function, parts: Any, dim: Any) -> Any:
    if not all(isinstance(part, Rows) for part in parts):
        return NotImplemented
    tables, numbers = zip(*(part.selection(part.numbers()) for part in parts), strict=True)
    if len({*map(id, tables)}) > 1 or len({bool(part.origins) for part in parts}) > 1:
        return NotImplemented
    chosen = join([own.unsqueeze(-1) for own in numbers], dim)
    is_by_rows = dim % chosen.dim() < chosen.dim() - 1 and chosen.size(-1) == 1
    is_followed = bool(parts[0].origins) and torch.is_grad_enabled()
    return tables[0].select(chosen[..., 0], is_followed) if is_by_rows else NotImplemented


def joined(function: Function, parts: Any, dim: Any = 0) -> Any:
    """`cat` of columns, or of rows that are selected from the same table."""
    rows = next(part for part in parts if isinstance(part, Rows))
    if not is_along_rows(rows, dim):
        return _reselected(function, parts, dim)
    if any(tuple(p.shape[:-1]) != rows.shape[:-1] for p in parts):
        return NotImplemented
    given = [p if isinstance(p, Rows) else Operand.of(p, rows.shape[:-1]) for p in parts]
    return mapped(RowCall(function, (given, -1), {}))


def stacked(function: Function, parts: Any, dim: Any = 0) -> Any:
    """Rows of one table, or of several along a new first dimension, as in a mixture."""
    if (selected := _reselected(function, parts, dim)) is not NotImplemented:
        return selected
    rows = next(part for part in parts if isinstance(part, Rows))
    if dim != 0 or len(parts) > _MOST_STACKED or any(tuple(p.shape) != rows.shape for p in parts):
        return NotImplemented
    # An ordinary tensor passes for rows by way of a call that ignores the lazy ones.
    own = [
        part
        if isinstance(part, Rows)
        else elementwise(lambda _, plain: plain, rows.select(rows.numbers(), False), part)
        for part in parts
    ]
    if any(part is NotImplemented or part.dtype != rows.dtype for part in own):
        return NotImplemented
    numbers = rows.numbers().expand(len(own), *rows.shape[:-1])
    places = torch.arange(len(own), device=rows.device).view(-1, *[1] * len(rows.shape))
    result, *rest = (part.select(numbers, torch.is_grad_enabled()) for part in own)
    for place, part in enumerate(rest, 1):
        result = elementwise(torch.where, places == place, part, result)
    return dataclasses.replace(result, stacked=tuple(own))


def overlaid(old: Rows, new: Rows) -> Any:
    """What `old` is selected from, with the rows of `new` in the place of its own."""
    whole, numbers = old.parent, old.index
    assert whole is not None and numbers is not None
    places = torch.full((whole.count,), -1, device=whole.device)
    places[numbers] = torch.arange(len(numbers), device=whole.device)
    places = places.view(whole.shape[:-1])
    spread = new.select(places.clamp(min=0), torch.is_grad_enabled())
    return elementwise(torch.where, (places >= 0).unsqueeze(-1), spread, whole)
