"""Finds the Functions that hold a head, and how many rows the budget lets each take at once."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._native import C
from lowtide._python_ops.row_chunks.function import RowChunks, RowLayout
from lowtide._python_ops.row_chunks.probe import RowCosts, probe
from lowtide._state import Precision
from lowtide._torch.patches import patched

# Until it is measured: a score, its softmax and their gradients, in float32.
_BYTES_PER_SCORE = 16
_WIDENING, _LIKE_TENSORS = 2, 2


@dataclass(frozen=True)
class Head:
    """A Function's argument that has rows, and a weight that makes them much wider."""

    position: int
    rows: Any  # How many, which may be a symbol.
    row_bytes: int
    weight_bytes: int


def find_head(arguments: Sequence[Any]) -> Head | None:
    """The tensors may be fake."""
    tensors = {
        i: a for i, a in enumerate(arguments) if torch.is_tensor(a) and a.is_floating_point()
    }
    for place, weight in tensors.items():
        if weight.dim() != 2 or not all(type(size) is int for size in weight.shape):
            continue
        narrow, wide = sorted(weight.shape)
        for position, rows in tensors.items():
            is_factor = position < place and rows.dim() > 1 and type(rows.shape[-1]) is int
            if is_factor and rows.shape[-1] == narrow and wide > _WIDENING * narrow:
                count = functools.reduce(lambda a, b: a * b, rows.shape[:-1])
                return Head(
                    position, count, wide * _BYTES_PER_SCORE, wide * narrow * weight.itemsize
                )
    return None


class RowChunker:
    """For one wrapper."""

    def __init__(self, budget: C.Budget) -> None:
        self._budget = budget
        self._known: dict[Any, tuple[RowLayout, RowCosts] | None] = {}
        self._functions: dict[RowChunks, Any] = {}

    def most_rows(self, head: Head) -> int:
        """With more, its Function should run in chunks."""
        return self._budget.rows_at_once(head.row_bytes, 0, head.weight_bytes)

    def is_too_large(self, nbytes: int) -> bool:
        """For a tensor that eager PyTorch makes on the way to a trial, beside a few like it."""
        return self._budget.is_pressed_by(_LIKE_TENSORS * nbytes)

    def chunked(
        self,
        function: Any,
        head: Head,
        outline: Sequence[Any],
        real_arguments: Callable[[], contextlib.AbstractContextManager[Sequence[Any]]],
    ) -> Any:
        """A Function to call in its place, or itself. `outline` has the arguments, real or fake."""
        needs = tuple(
            torch.is_grad_enabled() and getattr(a, "requires_grad", False) for a in outline
        )
        key = function, needs, Precision.current(), *map(_kind_of, outline)
        if key not in self._known:
            with real_arguments() as arguments:
                layouts = _layouts(arguments, head.position)
                if not layouts:
                    return function
                tried = ((layout, probe(function, arguments, needs, layout)) for layout in layouts)
                self._known[key] = next(((layout, costs) for layout, costs in tried if costs), None)
        if (known := self._known[key]) is None:
            return function
        layout, costs = known
        rows = self._budget.rows_at_once(costs.row_bytes, costs.fixed_bytes, head.weight_bytes)
        chunks = RowChunks(function, layout, rows, costs.saves_little)
        if chunks not in self._functions:
            self._functions[chunks] = chunks.as_function()
        return self._functions[chunks]

    def for_call(self, function: Any, arguments: Sequence[Any]) -> Any:
        """The same, for a call that Python makes."""
        is_plain = all(
            type(a) in (torch.Tensor, torch.nn.Parameter) for a in arguments if torch.is_tensor(a)
        )
        head = find_head(arguments) if is_plain else None
        if head is None or head.rows <= self.most_rows(head):
            return function
        return self.chunked(function, head, arguments, lambda: contextlib.nullcontext(arguments))


def _kind_of(argument: Any) -> Any:
    if torch.is_tensor(argument):
        return argument.dtype, argument.device, argument.dim(), *map(str, argument.shape[1:][-1:])
    if isinstance(argument, (tuple, list)):
        return tuple(map(_kind_of, argument))
    # Numbers may change from call to call, but which of them are zero often chooses the formula.
    return bool(argument) if isinstance(argument, (int, float)) else type(argument)


def _layouts(arguments: Sequence[Any], position: int) -> list[RowLayout]:
    """Along each leading dimension, the longest first. A row may depend on its neighbors in one."""
    shape = arguments[position].shape

    def along(axis: int) -> RowLayout:
        has_rows = (
            index
            for index, item in enumerate(arguments)
            if torch.is_tensor(item) and not isinstance(item, torch.nn.Parameter)
            if item.shape[: axis + 1] == shape[: axis + 1]
        )
        return RowLayout(tuple(has_rows), axis)

    axes = sorted(
        (axis for axis in range(len(shape) - 1) if shape[axis] > 1), key=lambda a: -shape[a]
    )
    return [layout for layout in map(along, axes) if position in layout.positions]


class _Interception:
    """`Function.apply` is replaced for as long as some thread has a chunker."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._chunkers: dict[int, RowChunker] = {}
        self._patch = contextlib.ExitStack()

    @contextlib.contextmanager
    def using(self, chunker: RowChunker | None) -> Iterator[None]:
        """The Functions that this thread applies in Python go through that chunker, if any."""
        outer = self._exchange(chunker)
        try:
            yield
        finally:
            self._exchange(outer)

    def _exchange(self, chunker: RowChunker | None) -> RowChunker | None:
        with self._lock:
            was_patched = bool(self._chunkers)
            outer = self._chunkers.pop(threading.get_ident(), None)
            if chunker is not None:
                self._chunkers[threading.get_ident()] = chunker
            if not self._chunkers:
                self._patch.close()
            elif not was_patched:
                self._patch.enter_context(patched({"apply_function": self._apply}))
        return outer

    def _apply(self, original: Any, function: Any, *args: Any, **kwargs: Any) -> Any:
        chunker = self._chunkers.get(threading.get_ident())
        if chunker is not None and not kwargs and not function.__module__.startswith("lowtide."):
            with self.using(None):
                function = chunker.for_call(function, args)
        return original(function, *args, **kwargs)


chunking_functions = _Interception().using
