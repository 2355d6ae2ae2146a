"""State that must be the same when something runs again: tensors, generators and autocast."""

from __future__ import annotations

import contextlib
import random
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._native import C

_DEVICE_TYPES = ("cpu", "cuda")


def shared_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    """A copy of a large tensor that takes no memory until one of the two is written to."""
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return C.lazy_copy(tensor) if is_plain and tensor.nbytes > C.SNAPSHOT_LIMIT else None


def snapshot(tensor: torch.Tensor) -> torch.Tensor:
    copy = shared_copy(tensor)
    return tensor.detach().clone() if copy is None else copy


def host_random_state() -> Any:
    """The state of Python's and NumPy's global generators, comparable with ==."""
    numpy = sys.modules.get("numpy.random")
    name, keys, *rest = numpy.get_state() if numpy else ("", None)
    return random.getstate(), (name, None if keys is None else keys.tolist(), *rest)


class RandomState:
    """PyTorch's default generators, and `others`, as they are now."""

    def __init__(self, others: Sequence[torch.Generator] = ()) -> None:
        self._others = others
        generators = (torch.default_generator, *torch.cuda.default_generators, *others)
        self._clones = [(generator, generator.clone_state()) for generator in generators]

    def again(self) -> RandomState:
        return RandomState(self._others)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and all(
            torch.equal(mine.get_state(), theirs.get_state())
            for (_, mine), (_, theirs) in zip(self._clones, other._clones, strict=False)
        )

    def restore(self) -> None:
        for generator, clone in self._clones:
            generator.set_state(clone.get_state())


@contextlib.contextmanager
def preserved_generators(start: RandomState | None) -> Iterator[None]:
    """Inside, the generators repeat what they drew after `start`. Then they go on as before."""
    resume = start.again() if start else None
    try:
        if start:
            start.restore()
        yield
    finally:
        if resume:
            resume.restore()


@contextlib.contextmanager
def preserved_randomness(generators: Sequence[torch.Generator] = ()) -> Iterator[None]:
    python, numpy = host_random_state()
    state = RandomState(generators)
    try:
        yield
    finally:
        state.restore()
        random.setstate(python)
        if numpy[0]:
            sys.modules["numpy.random"].set_state(numpy)


@dataclass(frozen=True)
class Precision:
    """For each type of device: whether autocast is on, and its dtype."""

    settings: tuple[tuple[bool, torch.dtype], ...]

    @staticmethod
    def current() -> Precision:
        return Precision(
            tuple(
                (torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in _DEVICE_TYPES
            )
        )

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Autocast's cache is off inside: it would hold on to casts that have no history."""
        outer, cached = Precision.current(), torch.is_autocast_cache_enabled()
        depth = _autocast_depth()
        self._set(cached=False)
        try:
            yield
        finally:
            outer._set(cached)
            for _ in range(_autocast_depth() - depth):  # Blocks that were entered and not left.
                torch.autocast_decrement_nesting()

    @contextlib.contextmanager
    def kept(self) -> Iterator[None]:
        cached = torch.is_autocast_cache_enabled()
        try:
            yield
        finally:
            self._set(cached)

    def _set(self, cached: bool) -> None:
        for device, (enabled, dtype) in zip(_DEVICE_TYPES, self.settings, strict=True):
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(cached)


def _autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return torch.autocast_decrement_nesting()
