"""The memory of optimizers, as PyTorch and bitsandbytes run them on a GPU."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_SMALLEST_QUANTIZED = 4096  # Elements. bitsandbytes keeps float32 moments for smaller weights.
_QUANTIZATION_BLOCK = 256


class Optimizer(NamedTuple):
    state_bytes: Callable[[Tensor], int]  # For one trained weight.
    # Its update holds this many temporary copies of all the trained weights at once.
    temporary_copies: int = 0


def _eight_bit_moments(weight: Tensor) -> int:
    count = weight.numel()
    if count < _SMALLEST_QUANTIZED:
        return 2 * 4 * count
    return 2 * (count + 4 * math.ceil(count / _QUANTIZATION_BLOCK))


def _factored_moment(weight: Tensor) -> int:
    if weight.dim() < 2:
        return weight.nbytes
    return weight.nbytes // weight.size(-1) + weight.nbytes // weight.size(-2)


OPTIMIZERS = {
    "adamw": Optimizer(lambda weight: 2 * weight.nbytes, temporary_copies=1),
    "adamw-fused": Optimizer(lambda weight: 2 * weight.nbytes),
    "adamw-8bit": Optimizer(_eight_bit_moments),
    "adafactor": Optimizer(_factored_moment, temporary_copies=1),
    "sgd-momentum": Optimizer(lambda weight: weight.nbytes),
    "sgd": Optimizer(lambda _: 0),
}
