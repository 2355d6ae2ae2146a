"""A tensor that has no values until something needs them."""

from __future__ import annotations

import weakref
from typing import Any, TypeVar

import torch

from lowtide._native import C
from lowtide._torch.dispatch import make_wrapper_subclass, without_subclass_functions
from lowtide._torch.pytree import tree_map_only

# These need no values. So does every attribute but the next ones.
_QUESTIONS = {
    "size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size",
    "is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj",
    "is_neg", "get_device", "_is_view", "__len__", "__dir__", "new_empty", "new_zeros", "new_ones",
    "new_full", "new_tensor", "sym_size.int", "sym_numel.default",
}  # fmt: skip
_VALUE_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "data", "__cuda_array_interface__"}

_Kind = TypeVar("_Kind", bound="StandIn")


def describe(function: Any) -> tuple[str, bool]:
    """The name of a function or attribute, and whether it can do without the tensor's values."""
    if function.__name__ != "__get__":
        return function.__name__, function.__name__ in _QUESTIONS
    name = getattr(function.__self__, "__name__", "")
    return name, name not in _VALUE_ATTRIBUTES


class StandIn(torch.Tensor):
    """Once its values are built, it stands for those."""

    _plain: torch.Tensor | None  # The values, once they are built.
    _dense: torch.Tensor | None  # The values, with history.

    @classmethod
    def _make(cls: type[_Kind], shape: Any, dtype: torch.dtype, device: torch.device) -> _Kind:
        made = make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        made._plain = made._dense = None
        weak: Any = weakref.ref(made)
        with without_subclass_functions():
            C.fill_on_access(made, lambda: weak()._memory())
        return made

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(cls, cls._build, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _build(self) -> torch.Tensor:
        raise NotImplementedError

    def _memory(self) -> torch.Tensor:
        """For code that takes the tensor's address."""
        return self._build().contiguous()

    def _with_history(self) -> torch.Tensor:
        with without_subclass_functions(), torch.inference_mode(False):
            with torch.set_grad_enabled(self.requires_grad):
                if self._dense is None:
                    self._dense = LowtideBuilt.apply(self) if self.requires_grad else self._build()
            return self._dense


class LowtideBuilt(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, stand_in: StandIn) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return stand_in._build().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def is_built_by_stand_in(tensor: torch.Tensor) -> bool:
    return getattr(tensor.grad_fn, "_forward_cls", None) is LowtideBuilt
