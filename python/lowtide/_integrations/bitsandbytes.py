"""What Lowtide knows of the quantized weights of bitsandbytes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch


def is_4bit(weight: torch.Tensor) -> bool:
    """Its packed values are an ordinary tensor. Its scales are attributes, which no graph sees."""
    kind = type(weight)
    return kind.__name__ == "Params4bit" and kind.__module__.startswith("bitsandbytes.")


def scales_of(weight: Any) -> Iterator[torch.Tensor]:
    state = weight.quant_state
    while state is not None:
        yield from filter(torch.is_tensor, (state.absmax, state.code, state.offset))
        state = state.state2


def bring_scales(weight: Any, device: torch.device) -> None:
    """The packed values stay where they are. A weight is quantized first if it has yet to be."""
    if not weight.bnb_quantized or getattr(weight.quant_state, "packing_format_for_cpu", False):
        before = weight.device
        weight.data = weight.cuda(device).data.to(before)
    weight.quant_state.to(device)
