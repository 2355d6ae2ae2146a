"""Stand-ins for flash-attn's four autograd Functions, which run on the CPU and CUDA.

They take the same arguments, save the same tensors and return the same views as those of
flash-attn 2.8. Like its kernels, their bodies cannot be traced, and never hold a whole score
matrix. Sliding windows, soft-capping, ALiBi and paged caches are refused.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

_BLOCK_ROWS = 32
_HEAD_ALIGNMENT = 8
_NO_WINDOW = (-1, -1)

_F = TypeVar("_F", bound=Callable[..., Any])


def _untraceable(function: _F) -> _F:
    return cast(_F, torch.compiler.disable(function))


@dataclass(frozen=True)
class _Kernel:
    """Attention over (batch, position, head, feature) tensors, a block of queries at a time.

    In the einsum formulas, h is a key-value head and g one of the query heads that share it.
    """

    dropout_p: float
    scale: float
    causal: bool

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, rng: torch.Generator
    ) -> None:
        q, out, lse = _group_heads(k, q, out, lse)
        for rows, keys, scores in self._score_blocks(q, k):
            lse[..., rows] = row_lse = scores.logsumexp(-1)
            weights = scores.sub_(row_lse[..., None]).exp_().mul_(self._dropout(scores, rng))
            out[:, rows] = torch.einsum("bhgqk,bkhd->bqhgd", weights.to(v.dtype), v[:, keys])

    def backward(
        self, dout: Tensor, saved: list[Tensor], grads: list[Tensor], rng: torch.Generator
    ) -> None:
        """`saved` is q, k, v, out and lse. Adds to `grads`, those of q, k and v."""
        (q, k, v, out, lse), (dq, dk, dv) = saved, grads
        q, out, dout, dq, lse = _group_heads(k, q, out, dout, dq, lse)
        for rows, keys, scores in self._score_blocks(q, k):
            weights = scores.sub_(lse[..., rows, None]).exp_()
            kept = weights * self._dropout(weights, rng)
            dv[:, keys] += torch.einsum("bhgqk,bqhgd->bkhd", kept.to(v.dtype), dout[:, rows])
            row_dots = (dout[:, rows].to(lse.dtype) * out[:, rows]).sum(-1).permute(0, 2, 3, 1)
            kept.mul_(torch.einsum("bqhgd,bkhd->bhgqk", dout[:, rows], v[:, keys]))
            dscores = kept.sub_(weights.mul_(row_dots[..., None])).mul_(self.scale).to(q.dtype)
            dq[:, rows] += torch.einsum("bhgqk,bkhd->bqhgd", dscores, k[:, keys])
            dk[:, keys] += torch.einsum("bhgqk,bqhgd->bkhd", dscores, q[:, rows])

    def _score_blocks(self, q: Tensor, k: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
        """Gives each block's queries, the keys that they see, and their scores."""
        earlier_keys = k.size(1) - q.size(1)  # The causal mask ends in the bottom right corner.
        if self.causal and earlier_keys < 0:
            raise NotImplementedError("Causal attention needs at least as many keys as queries.")
        block_rows = max(_BLOCK_ROWS, q.size(1) // 16)
        for start in range(0, q.size(1), block_rows):
            rows = slice(start, start + block_rows)
            keys = slice(earlier_keys + rows.stop if self.causal else None)
            scores = torch.einsum("bqhgd,bkhd->bhgqk", q[:, rows], k[:, keys])
            scores = scores.to(_statistics_dtype(q)).mul_(self.scale)
            if self.causal:
                everything = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device)
                scores.masked_fill_(everything.triu_(earlier_keys + start + 1), -torch.inf)
            yield rows, keys, scores

    def _dropout(self, weights: Tensor, rng: torch.Generator) -> Tensor | float:
        if self.dropout_p == 0:
            return 1.0
        draws = torch.rand(weights.shape, generator=rng, dtype=weights.dtype, device=weights.device)
        return draws.ge_(self.dropout_p).div_(1 - self.dropout_p)


def _group_heads(k: Tensor, *tensors: Tensor) -> list[Tensor]:
    """Splits the query heads, which are every tensor's second dimension from the end."""
    return [tensor.unflatten(-2, (k.size(-2), -1)) for tensor in tensors]


def _statistics_dtype(q: Tensor) -> torch.dtype:
    return torch.promote_types(q.dtype, torch.float32)


def _generator(rng_state: Tensor) -> torch.Generator:
    return torch.Generator(rng_state.device).manual_seed(int(rng_state[0]))


def _pad_heads(tensor: Tensor) -> Tensor:
    missing = -tensor.size(-1) % _HEAD_ALIGNMENT
    return torch.nn.functional.pad(tensor, (0, missing)) if missing else tensor


def _sequences(offsets: list[Tensor]) -> Iterator[tuple[Any, Any, Any]]:
    """Gives indices that take a dense batch out of the queries, the keys and the row statistics.

    `offsets` is empty if they are one already, else the cumulative query and key lengths.
    """
    if not offsets:
        yield ..., ..., ...
        return
    for queries, keys in zip(*(pairwise(ends.tolist()) for ends in offsets), strict=True):
        yield (None, slice(*queries)), (None, slice(*keys)), (None, ..., slice(*queries))


def _make_kernel(
    q: Tensor, dropout_p: float, scale: float | None, causal: bool, return_softmax: bool
) -> _Kernel:
    if return_softmax and dropout_p > 0:
        raise NotImplementedError("The dropped attention weights cannot be returned.")
    return _Kernel(dropout_p, q.size(-1) ** -0.5 if scale is None else scale, causal)


def _refuse_options(window_size: tuple[int, int], softcap: float, *tensors: Tensor | None) -> None:
    if tuple(window_size) != _NO_WINDOW or softcap or any(t is not None for t in tensors):
        raise NotImplementedError("No sliding window, soft-capping, ALiBi or paged cache.")


@_untraceable
def _attention_forward(
    ctx: Any,
    kernel: _Kernel,
    qkv: tuple[Tensor, Tensor, Tensor],
    offsets: list[Tensor],
    return_softmax: bool,
    is_grad_enabled: bool,
) -> Any:
    needs_backward = is_grad_enabled and any(tensor.requires_grad for tensor in qkv)
    q, k, v = map(_pad_heads, qkv)
    out = torch.empty_like(q)
    lse = q.new_empty((*q.shape[:-3], q.size(-2), q.size(-3)), dtype=_statistics_dtype(q))
    rng_state = q.new_zeros(2, dtype=torch.int64)  # A seed, and an offset that stays zero.
    if kernel.dropout_p > 0:
        rng_state[0].random_()
    rng = _generator(rng_state)
    with torch.autocast(q.device.type, enabled=False):
        for at_q, at_k, at_lse in _sequences(offsets):
            kernel.forward(q[at_q], k[at_k], v[at_k], out[at_q], lse[at_lse], rng)
    if needs_backward:
        ctx.save_for_backward(q, k, v, out, lse, *offsets, rng_state)
        ctx.kernel = kernel
    unpadded = out[..., : qkv[0].size(-1)]
    return (unpadded, lse, q.new_empty(0)) if return_softmax else unpadded


@_untraceable
def _attention_backward(ctx: Any, dout: Tensor) -> list[Tensor]:
    q, k, v, out, lse, *offsets, rng_state = ctx.saved_tensors
    features, dout = dout.size(-1), _pad_heads(dout)
    dq, dk, dv = (torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v))
    rng = _generator(rng_state)
    with torch.autocast(q.device.type, enabled=False):
        for at_q, at_k, at_lse in _sequences(offsets):
            saved = [q[at_q], k[at_k], v[at_k], out[at_q], lse[at_lse]]
            ctx.kernel.backward(dout[at_q], saved, [dq[at_q], dk[at_k], dv[at_k]], rng)
    return [grad.to(q.dtype)[..., :features] for grad in (dq, dk, dv)]


class FlashAttnFunc(torch.autograd.Function):
    """Attention over (batch, position, head, feature) tensors."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        dropout_p: float,
        softmax_scale: float | None,
        causal: bool,
        window_size: tuple[int, int],
        softcap: float,
        alibi_slopes: Tensor | None,
        deterministic: bool,
        return_softmax: bool,
        is_grad_enabled: bool,
    ) -> Any:
        _refuse_options(window_size, softcap, alibi_slopes)
        kernel = _make_kernel(q, dropout_p, softmax_scale, causal, return_softmax)
        return _attention_forward(ctx, kernel, (q, k, v), [], return_softmax, is_grad_enabled)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *_attention_backward(ctx, dout), *[None] * 9


class FlashAttnVarlenFunc(torch.autograd.Function):
    """Attention over (token, head, feature) tensors that hold one sequence after another."""

    @staticmethod
    def forward(
        ctx: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cu_seqlens_q: Tensor,
        cu_seqlens_k: Tensor,
        max_seqlen_q: int,
        max_seqlen_k: int,
        dropout_p: float,
        softmax_scale: float | None,
        causal: bool,
        window_size: tuple[int, int],
        softcap: float,
        alibi_slopes: Tensor | None,
        deterministic: bool,
        return_softmax: bool,
        block_table: Tensor | None,
        is_grad_enabled: bool,
    ) -> Any:
        _refuse_options(window_size, softcap, alibi_slopes, block_table)
        kernel = _make_kernel(q, dropout_p, softmax_scale, causal, return_softmax)
        offsets = [cu_seqlens_q, cu_seqlens_k]
        # The real kernel sizes its grid by these, so a stale one would lose tokens.
        for ends, claimed in zip(offsets, (max_seqlen_q, max_seqlen_k), strict=True):
            if not isinstance(claimed, int) or claimed < ends.diff().max():
                raise ValueError(f"{claimed!r} is not the longest of the lengths {ends.diff()}.")
        return _attention_forward(ctx, kernel, (q, k, v), offsets, return_softmax, is_grad_enabled)

    @staticmethod
    def backward(ctx: Any, dout: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *_attention_backward(ctx, dout), *[None] * 14


@_untraceable
def _take_rows(rows: Tensor, indices: Tensor) -> Tensor:
    return rows.index_select(0, indices)


@_untraceable
def _spread_rows(rows: Tensor, indices: Tensor, count: int) -> Tensor:
    return rows.new_zeros(count, *rows.shape[1:]).index_copy_(0, indices, rows)


class IndexFirstAxis(torch.autograd.Function):
    """Takes the rows at `indices`, which must differ from each other."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, indices: Tensor) -> Tensor:
        ctx.save_for_backward(indices)
        ctx.first_axis_dim = input.size(0)
        # The result is a view, as flash-attn's is.
        return _take_rows(input.flatten(1), indices).view(-1, *input.shape[1:])

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None]:
        (indices,) = ctx.saved_tensors
        return _spread_rows(grad_output, indices, ctx.first_axis_dim), None


class IndexPutFirstAxis(torch.autograd.Function):
    """Puts rows at `indices` among `first_axis_dim` rows of zeros."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
        ctx.save_for_backward(indices)
        return _spread_rows(values, indices, first_axis_dim)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor, None, None]:
        (indices,) = ctx.saved_tensors
        return _take_rows(grad_output, indices), None, None


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    options = (dropout_p, softmax_scale, causal, _NO_WINDOW, 0.0, None, False, False)
    out: Tensor = FlashAttnFunc.apply(q, k, v, *options, torch.is_grad_enabled())
    return out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    lengths = (cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = (dropout_p, softmax_scale, causal, _NO_WINDOW, 0.0, None, False, False, None)
    out: Tensor = FlashAttnVarlenFunc.apply(q, k, v, *lengths, *options, torch.is_grad_enabled())
    return out
