"""Lets a model's code see every weight on one device, its home, wherever the weights really are."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from lowtide._errors import UnsupportedDataError
from lowtide._subclasses import is_wrapper, leaves, outline, rebuilt
from lowtide._torch.dispatch import without_torch_function
from lowtide._torch.pytree import tree_leaves, tree_map_only

_METADATA = {"size", "dim", "numel", "stride", "element_size", "is_floating_point", "__len__"}
_VIEWING_ATTRIBUTES = {"T", "mT", "H", "mH"}
_DEVICE_ATTRIBUTES = {"device", "is_cuda", "is_cpu"}
_ORIGINAL = "_lowtide_weight"


class RemoteWeights(TorchFunctionMode):
    """As a mode, it gives each eager op a copy at home of the weights that it reads.

    With `may_move`, a graph that is captured under it serves wherever those weights are later.
    """

    def __init__(
        self, weights: Iterable[torch.Tensor], home: torch.device, may_move: bool = False
    ) -> None:
        super().__init__()
        self.ids = {id(part) for weight in weights for part in (weight, *leaves(weight))}
        self.home, self.may_move = home, may_move

    @contextlib.contextmanager
    def for_capture(self) -> Iterator[None]:
        token = _capturing.set(self)
        try:
            yield
        finally:
            _capturing.reset(token)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__") and self._is_away(args[0]):
            attribute = getattr(func.__self__, "__name__", "")
            if attribute in _DEVICE_ATTRIBUTES:
                return func(torch.empty(0, device=self.home))
            if (name, attribute) == ("__get__", "data"):
                with torch.no_grad():
                    return self.at_home(args[0])
            if (name, attribute) == ("__set__", "data") and self.may_move:
                return self._assign(*args)
            if attribute not in _VIEWING_ATTRIBUTES:
                return func(*args)
        if name in _METADATA:
            return func(*args, **(kwargs or {}))
        args, kwargs = tree_map_only(torch.Tensor, self.at_home, (args, kwargs or {}))
        tensors = [item for item in tree_leaves((args, kwargs)) if isinstance(item, torch.Tensor)]
        bases = [tensor if tensor._base is None else tensor._base for tensor in tensors]
        copies = [(base, base._version) for base in bases if _ORIGINAL in vars(base)]
        result = func(*args, **kwargs)
        for copy, version in copies:
            original = vars(copy)[_ORIGINAL]
            if copy._version != version or _has_changed_unseen(original, copy):
                with torch.no_grad():
                    original.copy_(copy)
        return result

    def _assign(self, weight: torch.Tensor, data: torch.Tensor) -> None:
        """It stays where it lives. `weight.data += change` has already been written back."""
        if vars(data).get(_ORIGINAL) is not weight:
            weight.data = data.to(weight.device)

    def at_home(self, tensor: torch.Tensor) -> torch.Tensor:
        if not self._is_away(tensor):
            return tensor
        is_trained = tensor.requires_grad and torch.is_grad_enabled()
        with torch.inference_mode(False):  # An inference tensor counts no versions.
            copy = (tensor if is_trained else tensor.detach()).to(self.home, copy=True)
        vars(copy)[_ORIGINAL] = tensor
        return copy

    def _is_away(self, tensor: torch.Tensor) -> bool:
        if id(tensor) not in self.ids:
            return False
        with without_torch_function():
            return not (self.may_move and tensor.device == self.home)


def _has_changed_unseen(original: torch.Tensor, copy: torch.Tensor) -> bool:
    """Batch norm and its like update their statistics without counting a version."""
    is_statistic = type(original) is torch.Tensor and original.dim() == 1 and not original.is_meta
    return is_statistic and not torch.equal(original, copy.to(original.device))


_capturing: contextvars.ContextVar[RemoteWeights | None] = contextvars.ContextVar(
    "remote", default=None
)


def weights_at_home() -> contextlib.AbstractContextManager[Any]:
    """For real ops that run in the middle of a capture."""
    return _capturing.get() or contextlib.nullcontext()


def brought_home(value: Any) -> Any:
    """For a real value that capture hands to the model's code."""
    remote = _capturing.get()
    if remote is None or not isinstance(value, torch.Tensor):
        return value
    with without_torch_function():
        copy = remote.at_home(value)
    if copy is not value and not is_wrapper(value):
        vars(copy).clear()  # A trial's writes must not reach the weight.
        vars(copy).update(vars(value))
    return copy


def may_move(tensor: Any) -> bool:
    """The device that it is on now has no bearing on a graph."""
    remote = _capturing.get()
    return remote is not None and remote.may_move and id(tensor) in remote.ids


def fake_at_home(make_fake: Any, real: Any, *args: Any, **kwargs: Any) -> Any:
    """Stands in for Dynamo's maker of fake tensors."""
    fake, remote = make_fake(real, *args, **kwargs), _capturing.get()
    if remote is None or id(real) not in remote.ids or real.device == remote.home:
        return fake
    if is_wrapper(real) and not remote.may_move:
        raise UnsupportedDataError(f"a {type(real).__name__} is placed on another device")

    def moved(part: Any, _: Any) -> torch.Tensor:
        twins = vars(part)  # Dynamo makes a fake of a subclass's parts again, and gets the same.
        if "_lowtide_home" not in twins:
            twin = torch.empty_strided(
                part.shape, part.stride(), dtype=part.dtype, device=remote.home
            )
            is_weight = isinstance(part, torch.nn.Parameter)
            twins["_lowtide_home"] = (
                torch.nn.Parameter(twin, part.requires_grad) if is_weight else twin
            )
        return twins["_lowtide_home"]  # type: ignore[no-any-return]

    with next(leaves(fake)).fake_mode:
        return rebuilt(outline(fake, moved), lambda part: part)


def guard_anywhere(create: Any, guard: Any, builder: Any) -> Any:
    """Stands in for the making of Dynamo's guards, which would check a weight's device."""
    is_of_tensor = _capturing.get() is not None and guard.create_fn_name() == "TENSOR_MATCH"
    if not is_of_tensor or not may_move(weight := builder.get(guard)):
        return create(guard, builder)
    # Being the same object, it also shares its memory with the same others.
    same, then = weakref.ref(weight), _layout(weight)
    builder.get_guard_manager(guard).add_lambda_guard(
        lambda now: now is same() and _layout(now) == then, ["it is the same weight"], None
    )
    return None


def _layout(weight: torch.Tensor) -> tuple[Any, ...]:
    return type(weight), weight.dtype, weight.shape, weight.stride(), weight.requires_grad
