"""The functions that pick rows or columns, or overwrite them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from lowtide._lazy.loop import reduce
from lowtide._lazy.mapping import Function, elementwise, is_along_rows, mapped
from lowtide._lazy.reductions import narrowed
from lowtide._lazy.rows import Operand, RowCall, Rows

PERMUTATIONS = ("transpose", "permute", "movedim", "moveaxis", "swapaxes", "swapdims", "mT")
_ALL = slice(None)


@dataclass(frozen=True)
class View:
    """Rows that in eager would share the memory of the first argument."""

    rows: Rows


def regrouped(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A view. It is tried on the rows' numbers, repeated along each row without a copy."""
    if not isinstance(rows, Rows) or any(
        isinstance(a, torch.dtype) for a in (*args, *kwargs.values())
    ):
        return NotImplemented
    numbers = rows.numbers().unsqueeze(-1).expand(rows.shape).movedim(-1, rows.axis)
    name = function.__name__
    if name == "flatten" and is_along_rows(
        rows, args[1] if len(args) > 1 else kwargs.get("end_dim", -1)
    ):
        return NotImplemented
    try:
        result = (torch.Tensor.view if name == "reshape" else function)(numbers, *args, **kwargs)
    except (RuntimeError, TypeError):
        return NotImplemented
    may_move = name in (*PERMUTATIONS, "__get__") and rows.shape[-1] > 1
    views = []
    for part in [result] if isinstance(result, torch.Tensor) else result:
        spans = [*zip(part.shape, part.stride(), strict=True)]
        along = rows.shape[-1], 0
        if along not in (spans if may_move else spans[-1:]):
            return _in_columns(function, rows, args, kwargs)
        axis = -1 if spans[-1] == along else spans.index(along)
        views.append(View(rows.select(part.select(axis, 0), torch.is_grad_enabled(), axis)))
    return views[0] if isinstance(result, torch.Tensor) else tuple(views)


def _in_columns(function: Function, rows: Rows, args: Any, kwargs: Any) -> Any:
    """The same view, where it cuts each row."""
    if function.__name__ not in ("narrow", "split", "chunk", "split_with_sizes"):
        return NotImplemented
    columns = torch.arange(rows.shape[-1]).expand(rows.shape)
    result = function(columns, *args, **kwargs)
    parts = [result] if isinstance(result, torch.Tensor) else result
    ranges = [slice(p.storage_offset(), p.storage_offset() + p.shape[-1]) for p in parts]
    views = tuple(indexed(function, rows, (..., own)) for own in ranges)
    if NotImplemented in views:
        return NotImplemented
    return views[0] if isinstance(result, torch.Tensor) else views


def _dims_indexed(key: Any) -> int:
    if isinstance(key, torch.Tensor) and key.dtype in (torch.bool, torch.uint8):
        return key.dim()
    return int(key is not None and key is not Ellipsis)


def _split_key(rows: Any, key: Any) -> tuple[tuple[Any, ...], Any] | None:
    """The indices of the rows, and that of the columns."""
    if not isinstance(rows, Rows):
        return None
    keys = list(key) if isinstance(key, tuple) else [key]
    for place, item in enumerate(keys):
        if isinstance(item, (list, range)) and item and all(type(n) is int for n in item):
            keys[place] = torch.tensor(item, device=rows.device)
    known = (int, slice, torch.Tensor, type(None), type(Ellipsis))
    if not all(isinstance(k, known) and type(k) is not bool for k in keys):
        return None
    reaches_last = sum(map(_dims_indexed, keys)) >= len(rows.shape)
    column = keys.pop() if reaches_last or any(k is Ellipsis for k in keys[:-1]) else _ALL
    return (tuple(keys), column) if _dims_indexed(column) == 1 else None


def indexed(_: Function, rows: Any, key: Any) -> Any:
    if (found := _split_key(rows, key)) is None:
        return NotImplemented
    keys, column = found
    is_view = not any(map(torch.is_tensor, keys))
    if torch.is_tensor(column):
        return _picked(rows, keys, column)
    if isinstance(column, int) and not is_view:
        return _picked(rows, keys, torch.tensor(column, device=rows.device))
    chosen = rows.select(rows.numbers()[keys], torch.is_grad_enabled())
    if column != _ALL:
        if chosen.count == 0:
            return NotImplemented
        if len(chosen.shape) == 1:
            row = indexed(_, chosen.select(chosen.numbers()[None], True), (..., column))
            return row[0] if isinstance(column, int) else indexed(_, row.rows, 0)
        call = RowCall(lambda chunk: chunk[..., column], (chosen,), {})
        if isinstance(column, int):
            return reduce(call)
        chosen = mapped(call)
    return View(chosen) if is_view else chosen


def _picked(rows: Rows, keys: tuple[Any, ...], column: torch.Tensor) -> Any:
    """The same columns of some rows, or one element for each entry of the indices."""
    if column.dim() == 1 and not any(map(torch.is_tensor, keys)):
        chosen = rows.select(rows.numbers()[keys], torch.is_grad_enabled())
        if len(chosen.shape) > 1 and chosen.count:
            return narrowed(RowCall(lambda c, own: c[..., own], (chosen, Operand.of(column)), {}))
    numbers = rows.numbers().unsqueeze(-1).expand(rows.shape)[(*keys, column)]
    columns = torch.arange(rows.shape[-1], device=rows.device).expand(rows.shape)[(*keys, column)]
    if not 0 < numbers.numel() <= 2 * rows.count:  # Each element costs a row.
        return NotImplemented
    chosen = rows.select(numbers.reshape(-1), torch.is_grad_enabled())
    given = chosen, -1, Operand.of(columns.reshape(-1, 1), chosen.shape[:-1])
    return reduce(RowCall(torch.gather, given, {})).reshape(numbers.shape).clone()


def selected(function: Function, rows: Any, dim: Any, index: Any) -> Any:
    if not isinstance(rows, Rows) or not torch.is_tensor(index) or index.dim() != 1:
        return NotImplemented
    if is_along_rows(rows, dim):
        return narrowed(RowCall(function, (rows, -1, Operand.of(index)), {}))
    numbers = rows.numbers().unsqueeze(-1).index_select(dim, index).squeeze(-1)
    return rows.select(numbers, torch.is_grad_enabled())


def assigned(rows: Rows, key: Any, value: Any) -> Any:
    """What the rows are after `rows[key] = value`."""
    is_number = isinstance(value, (int, float)) or (torch.is_tensor(value) and value.dim() == 0)
    if isinstance(key, (Rows, torch.Tensor)) and (key.dtype, tuple(key.shape)) == (
        torch.bool,
        rows.shape,
    ):
        return elementwise(torch.masked_fill, rows, key, value) if is_number else NotImplemented
    if (found := _split_key(rows, key)) is None:
        return NotImplemented
    keys, column = found
    if is_number and not (torch.is_tensor(column) and any(map(torch.is_tensor, keys))):
        lead = torch.zeros(rows.shape[:-1], dtype=torch.bool, device=rows.device)
        columns = lead.new_zeros(rows.shape[-1])
        lead[keys] = columns[column] = True
        return elementwise(
            lambda chunk, a, b, fill: chunk.masked_fill(a & b, fill),
            rows,
            lead.unsqueeze(-1),
            columns,
            value,
        )
    if is_number or not all(k is Ellipsis or (isinstance(k, slice) and k == _ALL) for k in keys):
        return NotImplemented
    if isinstance(column, int) and torch.is_tensor(value):
        value, column = value.unsqueeze(-1), [column]
    if not isinstance(value, (Rows, torch.Tensor)) or isinstance(column, int):
        return NotImplemented
    places = torch.arange(rows.shape[-1], device=rows.device)[column]

    def overwritten(chunk: torch.Tensor, new: torch.Tensor) -> torch.Tensor:
        chunk = chunk.clone()
        chunk[..., places] = new.to(chunk.dtype)
        return chunk

    return elementwise(overwritten, rows, value) if places.dim() == 1 else NotImplemented


def detached(_: Function, rows: Rows) -> View:
    return View(rows.select(rows.numbers(), False, rows.axis))


def copied(_: Function, rows: Rows, **layout: Any) -> Any:
    plain = (torch.contiguous_format, torch.preserve_format)
    if layout.get("memory_format", plain[0]) not in plain:
        return NotImplemented
    return rows.select(rows.numbers(), torch.is_grad_enabled(), rows.axis)
