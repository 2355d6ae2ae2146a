"""The Python state within a Function's reach, which its trial runs and repeats must not change."""

from __future__ import annotations

import collections
import contextlib
import io
import logging
import operator
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from lowtide._capture.sources import is_library
from lowtide._python_ops.invocation import Invocation, Shared

_MAX_DEPTH = 3  # Of references from the Function.
_MAX_ITEMS = 1000  # Of a container whose items are followed.
_CONTAINERS = (list, dict, set, collections.deque)
_ABSENT = object()

Place = tuple[Any, str]  # An object, a class, a cell or a module's globals, and a name in it.


def read(owner: Any, name: str) -> Any:
    if type(owner) is types.CellType:
        return owner.cell_contents if owner != types.CellType() else _ABSENT
    return (owner if type(owner) is dict else vars(owner)).get(name, _ABSENT)


def write(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, (type, types.CellType)):
        name = name if isinstance(owner, type) else "cell_contents"
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)
    elif value is _ABSENT:
        del (owner if type(owner) is dict else vars(owner))[name]
    else:
        (owner if type(owner) is dict else vars(owner))[name] = value


class Surroundings:
    """Its class, its object arguments, what its code names, and the user's objects behind those."""

    def __init__(self, invocation: Invocation) -> None:
        self.containers: list[Any] = []
        self.tensors: list[torch.Tensor] = []
        self._owners: list[Any] = []  # All of whose attributes count.
        self._named: list[Place] = []
        self._seen: set[int] = set()
        function = invocation.original
        for base in function.__mro__:
            if not base.__module__.startswith(("torch.", "builtins")):
                self._follow(base, _MAX_DEPTH, is_own=True)
        self._follow(function.forward, _MAX_DEPTH, is_own=True)
        for item in invocation.template:
            if isinstance(item, Shared):
                self._follow(item.value, _MAX_DEPTH, is_own=True)

    def places(self) -> list[Place]:
        attributes = [(owner, name) for owner in self._owners for name in vars(owner)]
        return [place for place in (*attributes, *self._named) if not place[1].startswith("__")]

    def _follow(self, item: Any, depth: int, is_own: bool = False) -> None:
        kind = type(item)
        if depth < 0 or id(item) in self._seen:
            return
        self._seen.add(id(item))
        found: list[Any] = []
        if issubclass(kind, torch.Tensor):
            self.tensors += [] if item.requires_grad or item.layout != torch.strided else [item]
        elif issubclass(kind, _CONTAINERS):
            self.containers.append(item)
            found = list(item.values() if issubclass(kind, dict) else item)
        elif kind is types.FunctionType:
            if is_own or not is_library(item.__module__):
                named = _named_by(item)
                self._named += named
                found = [read(*place) for place in named]
        elif hasattr(item, "__dict__") and (is_own or _is_users(item)):
            self._owners.append(item)
            found = [value for name, value in vars(item).items() if not name.startswith("_")]
        for value in found if len(found) <= _MAX_ITEMS else ():
            self._follow(value, depth - 1)


def _is_users(item: Any) -> bool:
    kind = item if isinstance(item, type) else type(item)
    return kind is types.SimpleNamespace or not is_library(kind.__module__)


def _named_by(function: types.FunctionType) -> list[Place]:
    scope, code = function.__globals__, function.__code__
    cells = zip(function.__closure__ or (), code.co_freevars, strict=True)
    return [*((scope, name) for name in code.co_names if name in scope), *cells]


class Snapshot:
    def __init__(self, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._values = {
            (id(o), name): (o, name, read(o, name)) for o, name in surroundings.places()
        }
        self._contents = [(item, _contents(item)) for item in surroundings.containers]

    def again(self) -> Snapshot:
        return Snapshot(self._surroundings)

    def changed_places(self) -> list[tuple[Any, str, Any]]:
        """Each with the value that it had."""
        now = {(id(o), name): (o, name, _ABSENT) for o, name in self._surroundings.places()}
        entries = (now | self._values).values()
        return [(owner, name, old) for owner, name, old in entries if read(owner, name) is not old]

    def changed_containers(self) -> list[tuple[Any, list[Any]]]:
        return [
            (item, old)
            for item, old in self._contents
            if len(now := _contents(item)) != len(old) or any(map(operator.is_not, now, old))
        ]

    def restore(self) -> None:
        for owner, name, old in self.changed_places():
            write(owner, name, old)
        for item, old in self.changed_containers():
            item.clear()
            if isinstance(item, dict):
                for key, value in zip(old[::2], old[1::2], strict=True):
                    item[key] = value
            else:
                item.update(old) if isinstance(item, set) else item.extend(old)


def _contents(container: Any) -> list[Any]:
    if isinstance(container, dict):
        return [part for pair in container.items() for part in pair]
    return list(container)


class _Muted(io.StringIO):
    """Takes what its maker's thread prints, and passes on what others do."""

    def __init__(self) -> None:
        super().__init__()
        self.thread, self._stream = threading.get_ident(), sys.stdout

    def write(self, text: str) -> int:
        is_own = threading.get_ident() == self.thread
        return super().write(text) if is_own else self._stream.write(text)


@contextlib.contextmanager
def silenced() -> Iterator[io.StringIO]:
    """Collects what this thread prints, or logs to the user's own loggers."""
    said, handle = _Muted(), logging.Logger.handle

    def collect(logger: logging.Logger, record: logging.LogRecord) -> None:
        if threading.get_ident() == said.thread and not is_library(logger.name):
            said.write("logged")
        else:
            handle(logger, record)

    with contextlib.redirect_stdout(said), mock.patch.object(logging.Logger, "handle", collect):
        yield said
