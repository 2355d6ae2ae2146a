"""The plain Python values that a Function may read: a repeat must see what the first run saw."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

from lowtide._python_ops.invocation import Invocation

_PLAIN = (bool, int, float, str, type(None))


class Settings:
    """Attributes of the Function's class and of its object arguments, and globals that it names."""

    def __init__(self, invocation: Invocation, ignored: Collection[str] = ()) -> None:
        function = invocation.function
        owners = [
            c for c in function.__mro__ if not c.__module__.startswith(("torch.", "builtins"))
        ]
        places = [(owner, name) for owner in (*owners, *invocation.objects) for name in vars(owner)]
        if (code := getattr(function.forward, "__code__", None)) is not None:
            scope = function.forward.__globals__
            places += [(scope, name) for name in code.co_names if name in scope]
        self._places = [
            (owner, name)
            for owner, name in places
            if not name.startswith("__")
            and name not in ignored
            and type(_get(owner, name)) in _PLAIN
        ]

    def read(self) -> list[Any]:
        return [_get(*place) for place in self._places]

    def changed_since(self, before: list[Any]) -> set[str]:
        pairs = zip(self._places, before, strict=True)
        return {name for (owner, name), value in pairs if _get(owner, name) is not value}

    @contextlib.contextmanager
    def as_they_were(self, before: list[Any] | None) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for place, value in zip(self._places, before or (), strict=False):
                if (now := _get(*place)) is not value:
                    stack.callback(_set, *place, now)
                    _set(*place, value)
            yield


def _get(owner: Any, name: str) -> Any:
    return (owner if type(owner) is dict else vars(owner)).get(name)


def _set(owner: Any, name: str, value: Any) -> None:
    if isinstance(owner, type):
        setattr(owner, name, value)
    else:
        (owner if type(owner) is dict else vars(owner))[name] = value
