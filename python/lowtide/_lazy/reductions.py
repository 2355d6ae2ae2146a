"""The functions that make each row small, or all of them. Their results are ordinary tensors."""

from __future__ import annotations

import math
from typing import Any

import torch

from lowtide._lazy.loop import add_up, reduce
from lowtide._lazy.mapping import Function, broadcast_call, is_along_rows, mapped
from lowtide._lazy.rows import Operand, RowCall, Rows
from lowtide._torch.pytree import tree_leaves, tree_map_only

_NARROW = 8  # A result is computed at once if its rows are this many times shorter.


def narrowed(call: RowCall) -> Any:
    """For a call whose result may be as wide as its rows, and then stays lazy."""
    rows = mapped(call)
    is_narrow = isinstance(rows, Rows) and _NARROW * rows.shape[-1] <= call.inputs[0].shape[-1]
    return reduce(call) if is_narrow else rows


def along_rows(position: int = 0, default: Any = None) -> Function:
    """For a function whose `dim` is at this position after its first argument."""

    def handler(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
        dim = args[position] if position < len(args) else kwargs.get("dim", default)
        if not isinstance(rows, Rows):
            return NotImplemented
        if rows.stacked and dim == 0 and function.__name__ in ("logsumexp", "sum", "mean", "amax"):
            return _across_stack(function, rows, args, kwargs)
        lead, others = rows.shape[:-1], tree_leaves((args, kwargs))
        if not is_along_rows(rows, dim) or any(
            isinstance(item, Rows) or (torch.is_tensor(item) and item.shape[:-1] != lead)
            for item in others
        ):
            return NotImplemented
        args, kwargs = tree_map_only(torch.Tensor, lambda t: Operand.of(t, lead), (args, kwargs))
        return reduce(RowCall(function, (rows, *args), kwargs))

    return handler


def _across_stack(function: Function, rows: Rows, args: Any, kwargs: Any) -> Any:
    if args[1:] or kwargs.keys() - {"dim"}:
        return NotImplemented
    return mapped(RowCall(lambda *parts: function(torch.stack(parts), 0), rows.stacked, {}))


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def total(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A sum, mean, any or all, along any dimensions."""
    result = along_rows()(function, rows, *args, **kwargs)
    options = dict(zip(("dim", "keepdim"), args, strict=False)) | kwargs
    if (
        result is not NotImplemented
        or not isinstance(rows, Rows)
        or options.keys() - {"dim", "keepdim"}
    ):
        return result
    rank, dim = len(rows.shape), options.get("dim")
    named = [dim] if type(dim) is int else list(dim or range(rank))
    if not all(type(d) is int and -rank <= d < rank for d in named):
        return NotImplemented
    dims = sorted(d % rank for d in named)
    is_logical = function.__name__ in ("any", "all") or not rows.dtype.is_floating_point
    if dims[-1] == rank - 1:
        wider = {} if is_logical else {"dtype": _wide(rows.dtype)}
        sums = reduce(RowCall(function, (rows, -1, True), wider))
        result = function(sums, dims, options.get("keepdim", False))
    elif is_logical:
        return NotImplemented
    else:
        kept = [1 if d in dims else size for d, size in enumerate(rows.shape[:-1])]
        groups = torch.arange(math.prod(kept), device=rows.device).view(kept)
        result = add_up(rows, groups.expand(rows.shape[:-1]), groups.numel()).view(*kept, -1)
        if function.__name__ == "mean":
            result = result * (groups.numel() / rows.count)
        result = result if options.get("keepdim") else result.squeeze(dims)
    return result.to(function(torch.zeros(1, dtype=rows.dtype, device=rows.device)).dtype)


def extreme(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A maximum or minimum: along the rows, or of everything."""
    if args or kwargs or not isinstance(rows, Rows):
        return along_rows()(function, rows, *args, **kwargs)
    pick = torch.amax if "max" in function.__name__ else torch.amin

    def with_ties(chunk: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        best = pick(chunk, -1)
        return best, (chunk == best.unsqueeze(-1)).sum(-1)

    bests, ties = reduce(RowCall(with_ties, (rows,), {}))
    best = function(bests.detach())
    if not bests.requires_grad:
        return best
    # Eager divides the gradient evenly among all equal elements.
    shares = ties * (bests == best)
    zeros = (bests - bests.detach()).nan_to_num()
    return best + (zeros * (shares / shares.sum().clamp(min=1))).sum().to(best.dtype)


def spread(function: Function, rows: Any, *args: Any, **kwargs: Any) -> Any:
    """A variance or standard deviation: along the rows, or of everything."""
    if args or kwargs or not isinstance(rows, Rows) or not rows.dtype.is_floating_point:
        return along_rows()(function, rows, *args, **kwargs)
    wide, count = _wide(rows.dtype), math.prod(rows.shape)
    within, means = reduce(
        RowCall(lambda c: torch.var_mean(c.to(wide), -1, correction=0), (rows,), {})
    )
    variance = (within.mean() + means.var(correction=0)) * count / (count - 1)
    return (variance.sqrt() if function.__name__ == "std" else variance).to(rows.dtype)


def product(function: Function, rows: Any, matrix: Any, *rest: Any, **kwargs: Any) -> Any:
    others = (matrix, *rest, *kwargs.values())
    if not isinstance(rows, Rows) or any(isinstance(item, Rows) for item in others):
        return NotImplemented
    if matrix.dim() > 2 or matrix.layout != torch.strided:
        return NotImplemented
    args, kwargs = tree_map_only(torch.Tensor, Operand.of, ((matrix, *rest), kwargs))
    return (narrowed if matrix.dim() == 2 else reduce)(RowCall(function, (rows, *args), kwargs))


def _reduction(options: dict[str, Any]) -> Any:
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    return None if is_legacy else options.get("reduction", "mean")


def class_loss(function: Function, rows: Any, target: Any, **options: Any) -> Any:
    """`cross_entropy` or `nll_loss`, whose classes lie in the second dimension."""
    reduction, weight = _reduction(options), options.get("weight")
    if not isinstance(rows, Rows) or not is_along_rows(rows, 1) or isinstance(weight, Rows):
        return NotImplemented
    is_soft = target.dtype.is_floating_point
    if is_soft:
        fits = tuple(target.shape) == rows.shape == rows.tensor_shape
    else:
        fits = torch.is_tensor(target) and (target.shape, target.dtype) == (
            rows.shape[:-1],
            torch.long,
        )
    if reduction not in ("none", "sum", "mean") or not fits:
        return NotImplemented
    lead, numbers = rows.shape[:-1], rows.numbers().view(-1)
    if not is_soft:
        target = target.reshape(-1)
        if reduction != "none":
            scored = (target != options.get("ignore_index", -100)).nonzero().view(-1)
            numbers, target = scored.to(rows.device), target[scored]
        rows = rows.select(numbers, True)
    given = target if isinstance(target, Rows) else Operand.of(target, rows.shape[:-1])
    options |= {"reduction": "none", "weight": None if weight is None else Operand.of(weight)}
    losses = reduce(RowCall(function, (rows, given), options))
    if reduction == "none":
        return losses.view(lead)
    wide = _wide(losses.dtype)
    count = len(losses) if weight is None or is_soft else weight[target].sum(dtype=wide)
    return (losses.sum(dtype=wide) / (count if reduction == "mean" else 1)).to(losses.dtype)


def pointwise_loss(function: Function, first: Any, second: Any, **options: Any) -> Any:
    """As `kl_div`, which has a term for each element."""
    reduction = _reduction(options)
    is_weighted = (
        function.__name__ in ("mse_loss", "l1_loss", "huber_loss")
        and options.get("weight") is not None
    )
    counts = {"sum": 1, "mean": math.prod(first.shape), "none": None}
    counts |= {"batchmean": first.shape[0]} if function.__name__ == "kl_div" else {}
    if reduction not in counts or is_weighted or tuple(first.shape) != tuple(second.shape):
        return NotImplemented
    call = broadcast_call(function, first, second, **options | {"reduction": "none"})
    terms = NotImplemented if call is None else mapped(call)
    if terms is NotImplemented or reduction == "none":
        return terms
    sums = reduce(RowCall(torch.sum, (terms, -1), {"dtype": _wide(terms.dtype)}))
    return (sums.sum() / counts[reduction]).to(terms.dtype)
