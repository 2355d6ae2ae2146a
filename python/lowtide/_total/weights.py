"""A model's weights and buffers, as things that have a home."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import nn

from lowtide._errors import LowtideError
from lowtide._integrations.bitsandbytes import bring_scales, is_4bit, scales_of
from lowtide._runtime.moves import OptimizerState, move
from lowtide._subclasses import is_wrapper, leaves

HOST = torch.device("cpu")
SMALL_BYTES = 1 << 20  # Up to this size, PyTorch's allocator packs blocks closely anyway.
_BLOCK = 512


@dataclass(eq=False)
class Weight:
    name: str
    tensor: torch.Tensor
    owner: nn.Module

    def __post_init__(self) -> None:
        self.parts: list[torch.Tensor] = [*leaves(self.tensor)]  # What a graph takes as inputs.
        self.nbytes = sum(part.nbytes for part in self.parts)

    @property
    def can_stream(self) -> bool:
        """Any other subclass may keep its values where Lowtide cannot see them."""
        is_plain = type(self.tensor) in (torch.Tensor, nn.Parameter)
        is_dense = all(part.layout == torch.strided for part in self.parts)
        return is_dense and (is_plain or is_4bit(self.tensor) or is_wrapper(self.tensor))

    @property
    def is_resident(self) -> bool:
        return self.tensor.is_cuda

    def attached(self) -> list[torch.Tensor]:
        """What has to be on the GPU wherever the weight is."""
        return [*scales_of(self.tensor)] if is_4bit(self.tensor) else []

    def fixed_bytes(self) -> int:
        """What bring_fixed() would add to the GPU."""
        tensors = self.attached() if self.can_stream else self.parts
        return sum(tensor.nbytes for tensor in tensors if not tensor.is_cuda)

    def bring_fixed(self, home: torch.device) -> None:
        if is_4bit(self.tensor):
            if not all(scales := [t.is_cuda for t in self.attached()]) or not scales:
                bring_scales(self.tensor, home)
        elif not self.can_stream and not self.is_resident:
            self.owner.to(home)


def weights_of(model: nn.Module) -> list[Weight]:
    """Each once, under its first name."""
    found: dict[int, Weight] = {}
    for path, module in model.named_modules():
        for name, tensor in (*module._parameters.items(), *module._buffers.items()):
            if tensor is None or id(tensor) in found:
                continue
            label = f"{path}.{name}".removeprefix(".")
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise LowtideError(
                    f"total_memory needs every weight's values, and {label} has none. Load the "
                    "model on the CPU, without a device_map that offloads."
                )
            found[id(tensor)] = Weight(label, tensor, module)
    return [*found.values()]


def check_unshared(weights: Iterable[Weight]) -> None:
    """Two that overlap would no longer do so once one has moved."""
    spans = sorted(
        (part.data_ptr(), part.data_ptr() + part.nbytes, weight.name, weight.tensor.requires_grad)
        for weight in weights
        for part in weight.parts
        if weight.can_stream and part.numel() and part.is_contiguous()
    )
    for (_, end, first, is_trained), (begin, _, second, is_too) in itertools.pairwise(spans):
        if begin < end and (is_trained or is_too):
            raise LowtideError(
                f"total_memory cannot move {first}, since it shares its memory with {second}. "
                "Tie weights by using one Parameter in both places."
            )


def send_home(weights: Iterable[Weight], state: OptimizerState) -> None:
    """To the host, with their gradients and optimizer state."""
    for weight in weights:
        if weight.is_resident:
            state.moved.add(id(weight.tensor))
            move(weight.tensor, HOST)
    state.follow()


def bring_in(weights: Iterable[Weight], home: torch.device, state: OptimizerState) -> None:
    """To the GPU, where they take their exact size."""
    coming = [weight for weight in weights if not weight.is_resident]
    if not coming:
        return
    sizes = [
        tensor.nbytes
        for weight in coming
        for tensor in (*weight.parts, weight.tensor.grad, *state.of(weight.tensor))
        if tensor is not None and tensor.nbytes > SMALL_BYTES
    ]
    # PyTorch cuts them all from this one segment, where it would round each up to one of its own.
    torch.cuda.empty_cache()
    torch.empty(sum(-(-size // _BLOCK) * _BLOCK for size in sizes), dtype=torch.uint8, device=home)
    for weight in coming:
        state.moved.add(id(weight.tensor))
        move(weight.tensor, home)
    state.follow()
