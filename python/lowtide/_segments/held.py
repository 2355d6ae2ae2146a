"""The tensors that a recomputation in backward will start from, and the check that they stay so."""

from __future__ import annotations

from collections.abc import Callable
from typing import NoReturn

import torch

from lowtide._errors import LowtideError
from lowtide._native import C
from lowtide._torch.autograd import is_in_backward

MODIFIED = (
    "one of the variables needed for gradient computation has been modified by an inplace operation"
)


class HeldInput:
    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor = tensor
        self.version = _version(tensor)
        self.is_copy = False

    @property
    def has_changed(self) -> bool:
        return not self.is_copy and _version(self.tensor) != self.version

    def copy(self) -> None:
        """From now on the caller may change the tensor."""
        tensor = self.tensor
        empty = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        storage = tensor.untyped_storage().clone()
        self.tensor = empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        self.is_copy = True

    def settle(self) -> None:
        """Lets go of its history, which may lead back to its holder. A small one is copied."""
        tensor = self.tensor
        is_weight = any(isinstance(t, torch.nn.Parameter) for t in (tensor, tensor._base))
        self.tensor = tensor.detach()
        if (
            not (is_weight or self.is_copy)
            and 0 < tensor.untyped_storage().nbytes() <= C.SNAPSHOT_LIMIT
        ):
            self.copy()


class Watch:
    """Notices any later change to the inputs that are not copies."""

    def __init__(self, inputs: list[HeldInput], name_of: Callable[[torch.Tensor], str]) -> None:
        watched = [held for held in inputs if not (held.is_copy or held.tensor.is_inference())]
        self._watched, self._name_of = watched, name_of
        tensors = [held.tensor for held in watched]
        self._checksums = C.Checksums(tensors, lambda i: _refuse(name_of(tensors[i])))

    def check(self) -> None:
        for held in self._watched:
            if held.has_changed:
                _refuse(self._name_of(held.tensor))
        self._checksums.verify(not is_in_backward())


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _refuse(name: str) -> NoReturn:
    advice = "Change it after backward, or change a clone."
    raise LowtideError(f"{MODIFIED}: {name}, which recomputation reads. {advice}")
