"""Lets a model's code see every weight on one device, its home, wherever the weights really are."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lowtide._errors import UnsupportedDataError
from lowtide._subclasses import is_wrapper
from lowtide._torch.pytree import tree_leaves, tree_map_only

_METADATA = {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "__len__"}
_VIEWING_ATTRIBUTES = {"T", "mT", "H", "mH"}
_DEVICE_ATTRIBUTES = {"device", "is_cuda", "is_cpu"}


class RemoteWeights(TorchFunctionMode):
    """As a mode, it gives each eager op a copy at home of the weights that it reads."""

    def __init__(self, weights: list[torch.nn.Parameter], home: torch.device) -> None:
        super().__init__()
        self.ids = {id(weight) for weight in weights}
        self.home = home

    @contextlib.contextmanager
    def for_capture(self) -> Iterator[None]:
        token = _capturing.set(self)
        try:
            yield
        finally:
            _capturing.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and id(args[0]) in self.ids:
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in _DEVICE_ATTRIBUTES:
                return func(torch.empty(0, device=self.home))
            if attribute not in _VIEWING_ATTRIBUTES:
                return func(*args)
        if name in _METADATA:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self._at_home, (args, kwargs or {}))
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
        copies = [(base, base._version) for base in bases if hasattr(base, "_lowtide_weight")]
        result = func(*args, **kwargs)
        for copy, version in copies:
            if copy._version != version:
                vars(copy)["_lowtide_weight"].copy_(copy)
        return result

    def _at_home(self, tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in self.ids:
            return tensor
        with torch.inference_mode(False):  # An inference tensor counts no versions.
            copy = tensor.detach().to(self.home, copy=True)
        vars(copy)["_lowtide_weight"] = tensor
        return copy


_capturing: contextvars.ContextVar[RemoteWeights | None] = contextvars.ContextVar(
    "remote", default=None
)


def weights_at_home() -> contextlib.AbstractContextManager[Any]:
    """For real ops that run in the middle of a capture."""
    return _capturing.get() or contextlib.nullcontext()


def fake_at_home(make_fake: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for Dynamo's maker of fake tensors. Its guards still check the real device."""
    fake, remote = make_fake(real, *args, **kwargs), _capturing.get()
    if remote is None or id(real) not in remote.ids:
        return fake
    if is_wrapper(real):
        raise UnsupportedDataError(f"a {type(real).__name__} is placed on another device")
    with fake.fake_mode:
        moved = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device=remote.home)
        return torch.nn.Parameter(moved, fake.requires_grad)
