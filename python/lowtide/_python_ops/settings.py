"""The Python values that a Function may read: a repeat must see what the first run saw."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Protocol

from lowtide._python_ops.surroundings import Place, Surroundings, read, write

_PLAIN = (bool, int, float, str, type(None))


class Remembered(Protocol):
    def restore(self) -> None: ...

    def again(self) -> Remembered:
        """The same state, as it is now."""


@contextlib.contextmanager
def as_it_was(before: Remembered | None) -> Iterator[None]:
    """What the block writes to that state is undone too."""
    now = before and before.again()
    try:
        if before:
            before.restore()
        yield
    finally:
        if now:
            now.restore()


class Settings:
    """The numbers, flags and strings alone, which are cheap enough to read on every call."""

    def __init__(self, places: list[Place]) -> None:
        self._places = places
        self._values = [read(*place) for place in places]

    @staticmethod
    def of(surroundings: Surroundings, ignored: Collection[str]) -> Settings:
        places = surroundings.places()
        return Settings([p for p in places if p[1] not in ignored and type(read(*p)) in _PLAIN])

    def again(self) -> Settings:
        return Settings(self._places)

    def restore(self) -> None:
        for place, value in zip(self._places, self._values, strict=True):
            if read(*place) is not value:
                write(*place, value)
