"""The PyTorch functions that need only a chunk of lazy rows at a time.

Each handler takes the function and its arguments, with Rows in place of lazy tensors. It returns
Rows, a View, a tuple of these, an ordinary result, or NotImplemented.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._lazy.loop import reduce
from lowtide._lazy.rows import PerRow, RowCall, Rows
from lowtide._torch.pytree import tree_leaves, tree_map

Function = Callable[..., Any]


@dataclass(frozen=True)
class View:
    """Rows that in eager would share the memory of the first argument."""

    rows: Rows


def _per_row(rows: Rows, tensor: torch.Tensor) -> PerRow:
    """A copy, since the rows are computed later."""
    tail = tensor.shape[len(rows.shape) - 1 :]
    return PerRow(tensor.reshape(rows.count, *tail).clone())


def _mapped(call: RowCall) -> Any:
    rows = call.inputs[0]
    device = rows.output.placeholder.device
    samples = {
        id(r): torch.zeros(1, r.shape[-1], dtype=r.dtype, device=device) for r in call.inputs
    }
    sample = call.run(torch.zeros(1, dtype=torch.long, device=device), lambda r: samples[id(r)])
    if not isinstance(sample, torch.Tensor) or sample.device != device:
        return NotImplemented
    shape = (*rows.shape[:-1], sample.shape[-1])
    differentiable = call.differentiable and sample.is_floating_point()
    return Rows(rows.output, shape, sample.dtype, differentiable, call.steps, call=call)


def _cast(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    others = tree_leaves((args, kwargs))
    if not isinstance(rows, Rows) or any(isinstance(a, (Rows, torch.Tensor)) for a in others):
        return NotImplemented
    sample = torch.zeros(1, dtype=rows.dtype, device=rows.output.placeholder.device)
    result = function(sample, *args, **kwargs)
    if result is sample or not isinstance(result, torch.Tensor):
        return rows if result is sample else result
    return _mapped(RowCall(function, (rows, *args), kwargs))


def _elementwise(function: Function, *args: Any, **kwargs: Any) -> Any:
    leaves = tree_leaves((args, kwargs))
    rows = next(item for item in leaves if isinstance(item, Rows))
    lead = rows.shape[:-1]
    for item in leaves:
        if isinstance(item, Rows) and (item.shape != rows.shape or item.output is not rows.output):
            return NotImplemented
        if isinstance(item, torch.Tensor):
            is_wide = item.dim() > 1 and item.shape[-1] > 1 and item.numel() > item.shape[-1]
            if is_wide or torch.broadcast_shapes(item.shape, rows.shape) != rows.shape:
                return NotImplemented

    def prepared(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        is_shared = item.dim() == 0 or item.numel() == item.shape[-1]
        return item.clone() if is_shared else _per_row(rows, item.expand(*lead, 1))

    return _mapped(RowCall(function, *tree_map(prepared, (args, kwargs))))


def _is_last(rows: Rows, dim: Any) -> bool:
    dims = list(dim) if isinstance(dim, (tuple, list)) else [dim]
    return len(dims) == 1 and type(dims[0]) is int and dims[0] in (-1, len(rows.shape) - 1)


def _along_rows(then: Callable[[RowCall], Any], position: int = 0, default: Any = None) -> Function:
    """For a function whose `dim` is at this position after its first argument."""

    def handler(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
        dim = args[position] if position < len(args) else kwargs.get("dim", default)
        if not isinstance(rows, Rows) or not _is_last(rows, dim):
            return NotImplemented
        for item in tree_leaves((args, kwargs)):
            if isinstance(item, Rows) or (
                torch.is_tensor(item) and item.shape[:-1] != rows.shape[:-1]
            ):
                return NotImplemented
        args, kwargs = tree_map(
            lambda a: _per_row(rows, a) if torch.is_tensor(a) else a, (args, kwargs)
        )
        return then(RowCall(function, (rows, *args), kwargs))

    return handler


def _total(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A sum, mean, any or all: along the rows, or of everything."""
    if args or kwargs or not isinstance(rows, Rows):
        return _along_rows(reduce)(function, rows, *args, **kwargs)
    if rows.dtype not in (torch.float16, torch.bfloat16) or function.__name__ in ("any", "all"):
        return function(reduce(RowCall(function, (rows, -1), {})))
    dtype = function(torch.zeros(1, dtype=rows.dtype, device=rows.output.placeholder.device)).dtype
    return function(reduce(RowCall(function, (rows, -1), {"dtype": torch.float32}))).to(dtype)


def _loss(function: Function, rows: Any, target: Any, **options: Any) -> Any:
    reduction, weight = options.get("reduction", "mean"), options.get("weight")
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if not isinstance(rows, Rows) or not torch.is_tensor(target) or isinstance(weight, Rows):
        return NotImplemented
    if is_legacy or (len(rows.shape), target.shape, target.dtype) != (
        2,
        rows.shape[:1],
        torch.long,
    ):
        return NotImplemented
    if reduction not in ("none", "sum", "mean"):
        return NotImplemented
    if reduction != "none":
        scored = (target != options.get("ignore_index", -100)).nonzero().view(-1)
        rows, target = rows.select(scored.to(rows.output.placeholder.device), True), target[scored]
    options |= {"reduction": "none", "weight": None if weight is None else weight.clone()}
    losses = reduce(RowCall(function, (rows, _per_row(rows, target)), options))
    if reduction == "none":
        return losses
    wide = torch.promote_types(losses.dtype, torch.float32)
    count = len(target) if weight is None else weight[target].sum(dtype=wide)
    return (losses.sum(dtype=wide) / (count if reduction == "mean" else 1)).to(losses.dtype)


def _regrouped(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A view. It is tried on the rows' numbers, repeated along each row without a copy."""
    if not isinstance(rows, Rows) or any(
        isinstance(a, torch.dtype) for a in (*args, *kwargs.values())
    ):
        return NotImplemented
    numbers = rows.numbers().unsqueeze(-1).expand(rows.shape)
    name = function.__name__
    if name == "flatten" and _is_last(
        rows, args[1] if len(args) > 1 else kwargs.get("end_dim", -1)
    ):
        return NotImplemented
    try:
        result = (torch.Tensor.view if name == "reshape" else function)(numbers, *args, **kwargs)
    except (RuntimeError, TypeError):
        return NotImplemented
    parts = [result] if isinstance(result, torch.Tensor) else result
    for part in parts:
        if part.shape[-1:] != rows.shape[-1:] or part.stride(-1) != 0:
            return NotImplemented
    views = tuple(View(rows.select(part[..., 0], torch.is_grad_enabled())) for part in parts)
    return views[0] if isinstance(result, torch.Tensor) else views


def _dims_indexed(key: Any) -> int:
    if isinstance(key, torch.Tensor) and key.dtype in (torch.bool, torch.uint8):
        return key.dim()
    return int(key is not None and key is not Ellipsis)


def _indexed(_: Function, rows: Any, key: Any) -> Any:
    keys = list(key) if isinstance(key, tuple) else [key]
    known = (int, slice, torch.Tensor, type(None), type(Ellipsis))
    if not isinstance(rows, Rows) or not all(
        isinstance(k, known) and type(k) is not bool for k in keys
    ):
        return NotImplemented
    column: Any = slice(None)
    reaches_last = sum(map(_dims_indexed, keys)) >= len(rows.shape)
    if reaches_last or any(k is Ellipsis for k in keys[:-1]):
        column = keys.pop()
    is_view = not any(isinstance(k, torch.Tensor) for k in keys)
    if not isinstance(column, slice) and not (is_view and isinstance(column, int)):
        return NotImplemented
    chosen = rows.select(rows.numbers()[tuple(keys)], torch.is_grad_enabled())
    if column != slice(None):
        if chosen.count == 0:
            return NotImplemented
        if len(chosen.shape) == 1:
            row = _indexed(_, chosen.select(chosen.numbers()[None], True), (..., column))
            return row[0] if isinstance(column, int) else _indexed(_, row.rows, 0)
        call = RowCall(lambda chunk: chunk[..., column], (chosen,), {})
        if isinstance(column, int):
            return reduce(call)
        chosen = _mapped(call)
    return View(chosen) if is_view else chosen


def _detached(_: Function, rows: Rows) -> View:
    return View(rows.select(rows.numbers(), differentiable=False))


def _copied(_: Function, rows: Rows, **layout: Any) -> Any:
    plain = (torch.contiguous_format, torch.preserve_format)
    if layout.get("memory_format", plain[0]) not in plain:
        return NotImplemented
    return rows.select(rows.numbers(), torch.is_grad_enabled())


def _for_each(names: str, handler: Function) -> dict[str, Function]:
    return dict.fromkeys(names.split(), handler)


# These work on a single row too. For the rest, that row is simply computed.
SELECTIONS: dict[str, Function] = {
    "__getitem__": _indexed,
    **_for_each("detach data", _detached),
    **_for_each("clone contiguous", _copied),
    **_for_each(
        "view reshape flatten unflatten squeeze unsqueeze narrow select split chunk unbind "
        "split_with_sizes transpose permute",
        _regrouped,
    ),
}
HANDLERS: dict[str, Function] = {
    **SELECTIONS,
    **_for_each("to type float double half bfloat16 cpu", _cast),
    **_for_each(
        "add sub mul div true_divide neg pow square abs exp log tanh sigmoid clamp clamp_min "
        "clamp_max masked_fill nan_to_num isnan isinf isfinite __radd__ __rsub__ __rmul__ "
        "__rdiv__ __truediv__ __rtruediv__ __pow__ __neg__",
        _elementwise,
    ),
    **_for_each("softmax log_softmax", _along_rows(_mapped)),
    **_for_each("argmax argmin max min amax amin logsumexp gather", _along_rows(reduce)),
    "take_along_dim": _along_rows(reduce, position=1),
    "topk": _along_rows(reduce, position=1, default=-1),
    **_for_each("sum mean any all", _total),
    **_for_each("cross_entropy nll_loss", _loss),
}
