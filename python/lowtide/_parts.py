"""Sends to a wrapper the calls that a trainer makes of a part of its model, as the backbone."""

from __future__ import annotations

import contextlib
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from lowtide._segments.layers import CONTAINERS, find_layers, forward_replaced, is_head
from lowtide._torch.autograd import is_in_backward
from lowtide._torch.modules import (
    NeverRedirected,
    Redirection,
    call_with_hooks,
    has_hooks,
    redirect_calls,
)

# Takes the part, its path and its arguments, and runs its forward.
Run = Callable[[nn.Module, str, tuple[Any, ...], dict[str, Any]], Any]


def find_parts(model: nn.Module) -> dict[str, nn.Module]:
    """The children that have parts, whatever holds layers, and the heads outside the layers."""
    layers = [path for path, _ in find_layers(model)]
    holders = {path[:end] for path in layers for end, c in enumerate(path) if c == "."}
    found = {}
    for path in ("", *holders):
        for name, child in model.get_submodule(path).named_children():
            own = f"{path}.{name}".removeprefix(".")
            is_block = (not path and child._modules) or own in holders
            if is_head(child) or (
                is_block and own not in layers and not isinstance(child, CONTAINERS[:2])
            ):
                found[own] = child
    # A part that has a wrapper of its own keeps its own budget.
    wrapped = tuple(f"{p}." for p, m in model.named_modules() if isinstance(m, NeverRedirected))
    return {path: part for path, part in found.items() if not f"{path}.".startswith(wrapped)}


class _Thread(threading.local):
    # While a wrapper's call is under way: the parts that it still takes, by id.
    taken: frozenset[int] | None = None


_thread = _Thread()


@contextlib.contextmanager
def inside_call(but: frozenset[int] = frozenset()) -> Iterator[None]:
    """Meanwhile a part runs as it does without a wrapper, unless its id is given."""
    outer, _thread.taken = _thread.taken, but
    try:
        yield
    finally:
        _thread.taken = outer


class Parts:
    """For one wrapper. Once that is gone, the parts run as before."""

    def __init__(self, model: nn.Module, run: Run) -> None:
        self._run = weakref.WeakMethod(run)
        self._model = weakref.ref(model)
        self._paths: dict[int, str] = {}
        self._replacing = threading.RLock()  # Held while a part's `forward` is not its own.
        self.heads: frozenset[int] = frozenset()

    def watch(self) -> None:
        """It may be called again, for the parts that have been replaced since."""
        parts = find_parts(model) if (model := self._model()) is not None else {}
        self._paths = {id(part): path for path, part in parts.items()}
        self.heads = frozenset(id(part) for part in parts.values() if is_head(part))
        for part in parts.values():
            redirect_calls(part, _Redirection(self, part))

    def call(self, part: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        run, thread = self._run(), threading.get_ident()
        if run is None or id(part) not in self._paths or not self._is_taken(part):
            return call_with_hooks(part, *args, **kwargs)
        path = self._paths[id(part)]
        if not has_hooks(part):
            return run(part, path, args, kwargs)
        with self._replacing:
            own, plain = vars(part).get("forward"), part.forward

            def forward(*given: Any, **named: Any) -> Any:
                if threading.get_ident() != thread:
                    return plain(*given, **named)
                with forward_replaced(part, own):
                    return run(part, path, given, named)

            with forward_replaced(part, forward):
                return call_with_hooks(part, *args, **kwargs)

    def _is_taken(self, part: nn.Module) -> bool:
        if _thread.taken is not None:
            return id(part) in _thread.taken
        return not is_in_backward() and not self._is_in_plain_model(part, sys._getframe())

    def _is_in_plain_model(self, part: nn.Module, frame: types.FrameType | None) -> bool:
        """Whoever calls the model itself, and not its wrapper, asks for eager PyTorch."""
        model = self._model()
        while frame is not None:
            if frame.f_code.co_name in ("forward", "_call_impl") and frame.f_code.co_argcount:
                owner = frame.f_locals.get(frame.f_code.co_varnames[0])
                if owner is model or (owner is not part and id(owner) in self._paths):
                    return True
            frame = frame.f_back
        return False


class _Redirection(Redirection):
    """A part holds this, so it must keep neither the part nor the wrapper alive."""

    def __init__(self, parts: Parts, part: nn.Module) -> None:
        self._parts, self._part = weakref.ref(parts), weakref.ref(part)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        parts, part = self._parts(), self._part()
        assert part is not None
        if parts is None or torch.compiler.is_compiling():
            return call_with_hooks(part, *args, **kwargs)
        return parts.call(part, args, kwargs)
