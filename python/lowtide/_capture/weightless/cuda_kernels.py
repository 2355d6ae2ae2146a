"""What PyTorch does on a GPU that fake tensors do not show: attention's kernel, and workspaces.

The workspaces follow those measured on an H200, with cuDNN 9.
"""

from __future__ import annotations

import contextlib
import math
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention as _unfused_attention

aten = torch.ops.aten

_EFFICIENT_GQA = torch.__version__ >= "2.16"  # In 2.11 that kernel refuses shared keys.
_PRODUCT_WORKSPACE = 32 << 20 if torch.__version__ >= "2.16" else 0  # 2.11 keeps one for good.
_LARGEST_FUSED_HEAD = 256
_HEAD_ALIGNMENT = 8
# A reduction over rows stages partial sums, in an amount that the GPU's thread count bounds.
_REDUCTION_STAGING_BYTES = 132 << 20


@contextlib.contextmanager
def as_an_h100() -> Iterator[None]:
    """Answers the model code that asks what the GPU is."""
    properties = types.SimpleNamespace(
        name="NVIDIA H100",
        major=9,
        minor=0,
        total_memory=80 << 30,
        multi_processor_count=132,
        memory_clock_rate=2_619_000,
        memory_bus_width=5120,
        is_integrated=0,
    )
    with mock.patch.multiple(
        torch.cuda,
        get_device_properties=lambda *_, **__: properties,
        is_bf16_supported=lambda *_, **__: True,
        is_current_stream_capturing=lambda: False,
    ):
        yield


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention, whose own choice of kernel would ask the device."""
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    width = query.size(-1)
    fits = query.dim() == 4 and width % _HEAD_ALIGNMENT == 0
    is_half = dtype in (torch.float16, torch.bfloat16)
    if fits and is_half and width <= _LARGEST_FUSED_HEAD:
        kernel = aten._scaled_dot_product_cudnn_attention
    elif fits and dtype != torch.float64 and (_EFFICIENT_GQA or query.size(1) == key.size(1)):
        kernel = aten._scaled_dot_product_efficient_attention
    else:
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            return _unfused_attention(
                query, key, value, attn_mask, dropout_p, is_causal, scale=scale,
                enable_gqa=enable_gqa,
            )  # fmt: skip
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    if attn_mask is not None:
        if attn_mask.dtype == torch.bool:
            kept, dropped = (
                torch.scalar_tensor(x, dtype=dtype, device=query.device) for x in (0, -math.inf)
            )
            attn_mask = torch.where(attn_mask, kept, dropped)
        attn_mask = attn_mask.to(dtype).expand(*query.shape[:-1], key.size(-2))
    results = kernel(query, key, value, attn_mask, True, dropout_p, is_causal, scale=scale)
    output: Tensor = results[0]
    return output


def workspace(op: Any, arguments: dict[str, Any], result: Any) -> Any:
    """The bytes that `op` takes on a GPU while it runs, beside its results."""
    rule = _WORKSPACES.get(op.overloadpacket)
    return rule(arguments, result) if rule else 0


def _bytes(tensor: Tensor) -> Any:
    return tensor.numel() * tensor.element_size()


def _attention_backward(arguments: dict[str, Any], _: Any) -> Any:
    """The queries' gradient adds up in float32. Shared keys and values get one per query head."""
    query, key, value = (arguments[name] for name in ("query", "key", "value"))
    sharing = query.size(1) // key.size(1)
    per_head = sharing * (_bytes(key) + _bytes(value)) if sharing > 1 else 0
    return 4 * query.numel() + 4 * math.prod(query.shape[:-1]) + per_head


def _sum(arguments: dict[str, Any], _: Any) -> Any:
    source, dimensions = arguments["self"], arguments.get("dim")
    if not dimensions or {-1, source.dim() - 1} & set(dimensions):
        return 0
    return torch.sym_min(_REDUCTION_STAGING_BYTES, 4 * source.numel())


def _embedding_backward(arguments: dict[str, Any], _: Any) -> Any:
    """Partial sums in float32, for up to one segment of the sorted indices per row, and a tenth."""
    return 44 * arguments["grad_output"].numel() // 10


def _convolution(arguments: dict[str, Any], result: Any) -> Any:
    """cuDNN's kernels want channels last, and get copies of whatever is not."""
    source, weight = arguments["input"], arguments["weight"]
    is_backward = "grad_output" in arguments
    needed = 4 * weight.numel() if is_backward else 0
    layout = torch.channels_last
    if weight.dim() != 4 or not any(
        t.is_contiguous(memory_format=layout) for t in (source, weight)
    ):
        needed += _bytes(source) + _bytes(arguments["grad_output"] if is_backward else result)
    return needed


_WORKSPACES: dict[Any, Callable[[dict[str, Any], Any], Any]] = {
    aten._scaled_dot_product_cudnn_attention_backward: _attention_backward,
    aten._scaled_dot_product_efficient_attention_backward: _attention_backward,
    aten._softmax_backward_data: lambda _, result: _bytes(result),  # The gradient times the output.
    aten.convolution: _convolution,
    aten.convolution_backward: _convolution,
    aten.embedding_dense_backward: _embedding_backward,
    aten.sum: _sum,
    **dict.fromkeys((aten.mm, aten.addmm, aten.bmm, aten.baddbmm), lambda *_: _PRODUCT_WORKSPACE),
}
