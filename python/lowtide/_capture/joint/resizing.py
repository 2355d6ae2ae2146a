"""`F.interpolate` on symbolic sizes, with the kernel that eager calls.

PyTorch's C++ front to these kernels fixes every size of its input, so that each size would need a
graph. Its Python front keeps them symbolic, but replaces the kernel by ops that round differently.
"""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SIGNATURE = inspect.signature(functional.interpolate)
_KERNELS = {
    "nearest": "upsample_nearest",
    "nearest-exact": "_upsample_nearest_exact",
    **{mode: f"upsample_{mode}" for mode in ("linear", "bilinear", "trilinear", "bicubic")},
}


def interpolate(*args: Any, **kwargs: Any) -> Tensor:
    """Dynamo has already checked the arguments."""
    given = _SIGNATURE.bind(*args, **kwargs).arguments
    source, mode = given["input"], given.get("mode", "nearest")
    rank = source.dim() - 2
    sizes, scales = (_for_each_axis(given.get(name), rank) for name in ("size", "scale_factor"))
    if (
        not source._has_symbolic_sizes_strides
        or mode not in _KERNELS
        or given.get("antialias")
        or not all(isinstance(size, int | torch.SymInt | None) for size in sizes)
        or not all(isinstance(scale, int | float | None) for scale in scales)
        or (source.is_cuda and torch.are_deterministic_algorithms_enabled())
    ):
        unchanged: Tensor = functional.interpolate(*args, **kwargs)
        return unchanged
    if sizes[0] is None:
        sizes = [_scaled(*pair) for pair in zip(source.shape[2:], scales, strict=True)]
    if given.get("recompute_scale_factor"):
        scales = [None] * rank
    corners = [] if mode.startswith("nearest") else [bool(given.get("align_corners"))]
    kernel = getattr(torch.ops.aten, f"{_KERNELS[mode]}{rank}d").default
    result: Tensor = kernel(source, sizes, *corners, *scales)
    return result


def _for_each_axis(value: Any, rank: int) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value] * rank


def _scaled(size: Any, scale: float) -> Any:
    return size * int(scale) if scale == int(scale) else torch.sym_int(size * scale)
