"""Where PyTorch's fake results are known to differ from those of its kernels."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import torch

from lowtide._torch.dispatch import OpOverload, enable_python_dispatcher, suggest_memory_format

aten = torch.ops.aten

# On a CPU, their first result has the memory format that this argument suggests, not its strides.
_FOLLOW_SUGGESTED_FORMAT = {
    aten.native_batch_norm.default: 0,
    aten.native_batch_norm_backward.default: 1,
}
# On a CPU, their statistics are float32 if any argument is, even for a 16-bit input.
_NORMS = {
    aten.native_batch_norm.default,
    aten.native_group_norm.default,
    aten.native_layer_norm.default,
}
_RESIZES_BACKWARD = re.compile(r"_?upsample_\w+_backward")


def fake_result(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if not any(map(_is_symbolic, args)):
        return _corrected(func, args, func(*args, **kwargs))
    if _RESIZES_BACKWARD.fullmatch(func._opname):
        return _resized_gradient(func, args, kwargs)
    # Without the Python dispatcher a few ops, `F.pad`'s among them, fix their sizes in silence.
    with enable_python_dispatcher():
        return _corrected(func, args, func(*args, **kwargs))


def _is_symbolic(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return any(map(_is_symbolic, item))
    return isinstance(item, torch.SymInt) or getattr(item, "_has_symbolic_sizes_strides", False)


def _resized_gradient(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Most of these have no fake form for symbolic sizes. A small case gives the layout."""
    gradient, _, input_size, *rest = args
    options = {"dtype": gradient.dtype, "device": gradient.device}
    small = [2] * gradient.dim()
    probe = torch.empty(small, **options, memory_format=suggest_memory_format(gradient))
    layout = suggest_memory_format(func(probe, small[2:], small, *rest, **kwargs))
    return torch.empty(input_size, **options, memory_format=layout)


def _corrected(func: OpOverload, args: Sequence[Any], result: Any) -> Any:
    if func is aten.rrelu_with_noise.default and not args[0].is_contiguous():
        return torch.empty_like(result, memory_format=torch.contiguous_format)
    if func in _NORMS and args[0].is_cpu and _mixes_types(args):
        result = result[0], *(torch.empty_like(item, dtype=torch.float32) for item in result[1:])
    if func is aten.native_group_norm_backward.default and result[0] is not None:
        result = torch.empty_like(result[0], dtype=args[1].dtype), *result[1:]
    if func not in _FOLLOW_SUGGESTED_FORMAT or result[0] is None or not result[0].is_cpu:
        return result
    source = args[_FOLLOW_SUGGESTED_FORMAT[func]]
    if source.is_contiguous():
        return result
    return torch.empty_like(result[0], memory_format=suggest_memory_format(source)), *result[1:]


def _mixes_types(args: Sequence[Any]) -> bool:
    return any(isinstance(item, torch.Tensor) and item.dtype != args[0].dtype for item in args)
