"""The tensor that stands for lazy rows."""

from __future__ import annotations

import contextlib
import contextvars
import functools
import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowtide._errors import LowtideError
from lowtide._lazy import handlers, loop
from lowtide._lazy.indexing import View
from lowtide._lazy.mapping import overlaid
from lowtide._lazy.rows import Rows
from lowtide._lazy.stand_in import StandIn, describe, is_built_by_stand_in
from lowtide._native import C
from lowtide._torch.dispatch import without_subclass_functions
from lowtide._torch.pytree import tree_leaves, tree_map_only

_WRITING_OPERATORS = {
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__",
    "__imod__", "__ipow__",
}  # fmt: skip
# The caller can write to what these return.
_EXPORTS = {"numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "data_ptr"}
_NO_GRADIENT = {"argmax", "argmin", "detach", "data"}

_View = Callable[[torch.Tensor], torch.Tensor]

_live_outputs: weakref.WeakSet[C.LazyOutput] = weakref.WeakSet()


_refuses_building = contextvars.ContextVar("refuses_building", default=False)


class WouldBuild(Exception):
    """An op needs all the rows of a lazy tensor at once."""


@contextlib.contextmanager
def without_building() -> Iterator[None]:
    token = _refuses_building.set(True)
    try:
        yield
    finally:
        _refuses_building.reset(token)


def as_tensors(outputs: list[torch.Tensor | C.LazyOutput]) -> list[torch.Tensor]:
    return [_stand_for(item) if isinstance(item, C.LazyOutput) else item for item in outputs]


def gradient_entries(outputs: Any) -> list[torch.Tensor]:
    """The tensors through which backward can enter the call that gave `outputs`."""
    entries = []
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, LazyTensor):  # Its gradient may go straight to the rows' sources.
            entries += leaf._ports()
        if torch.is_tensor(leaf) and leaf.requires_grad:
            entries.append(leaf)
    return entries


def _stand_for(output: C.LazyOutput) -> torch.Tensor:
    _watch_optimizers()
    _live_outputs.add(output)
    return _wrap(Rows.of(output))


@functools.cache
def _watch_optimizers() -> None:
    """An output that is still held when its weights are stepped keeps a copy of them."""

    def before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for output in list(_live_outputs):
            output.protect_from([p for group in optimizer.param_groups for p in group["params"]])

    register_optimizer_step_pre_hook(before_step)


@dataclass
class _Part:
    views: list[_View]
    values: torch.Tensor
    version: int

    def within(self, whole: torch.Tensor) -> torch.Tensor:
        return functools.reduce(lambda tensor, view: view(tensor), self.views, whole)

    def is_in_use(self) -> bool:
        """Something else holds the tensor, or a view of it."""
        return sys.getrefcount(self.values) > 2 or self.values._use_count() > 1


class LazyTensor(StandIn):
    """Computes the rows that an op needs, a chunk at a time where handlers.py knows how.

    Any other op makes it build its values, and from then on it stands for those.
    """

    _rows: Rows
    _history: Any  # Its grad_fn, unless a Function of the caller's has returned it since.
    _parent: tuple[LazyTensor, _View] | None  # If it is a view.
    _parts: list[_Part]  # If it is no view: its views whose values have been built on their own.
    _views: list[weakref.ref[LazyTensor]]
    _is_bypassed: bool  # Some of its gradient goes straight to the rows' sources.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name, is_question = describe(function)
        with without_subclass_functions():
            lazies = _lazies((args, kwargs))
            for lazy in () if is_question else lazies:
                lazy._lineage()[-1]._take_in_parts()
            if name == "register_hook" and _is_fsdps(args[1]):
                return [port.register_hook(args[1]) for port in args[0]._ports()]
            if name in ("register_hook", "retain_grad") or function is torch.autograd.grad:
                for lazy in _lazies((args[1:], kwargs)) if name == "grad" else lazies:
                    lazy._watch()
            if is_question and not any(lazy._is_built() for lazy in lazies):
                return function(*args, **kwargs)
            attempt = _written_lazily if _writes(name, kwargs) else _lazily
            if (result := attempt(name, function, args, kwargs)) is not NotImplemented:
                return result
            for lazy in lazies:
                if _writes(name, kwargs):
                    lazy._lineage()[-1]._build()
                elif name in _EXPORTS:
                    lazy._memory()
            args, kwargs = tree_map_only(LazyTensor, LazyTensor._with_history, (args, kwargs))
        return function(*args, **kwargs)

    def _ports(self) -> list[torch.Tensor]:
        """Backward enters the calls that it comes from at one of these."""
        return [port for o in self._rows.outputs if o.ports for port in (o.anchor, *o.ports)]

    def _stays_lazy(self) -> bool:
        """Where the budget has room for the whole, every use takes eager's path."""
        return not (self._is_built() or all(output.fits_whole for output in self._rows.outputs))

    def _lineage(self) -> list[LazyTensor]:
        return [self] if self._parent is None else [self, *self._parent[0]._lineage()]

    def _is_built(self) -> bool:
        return any(lazy._plain is not None for lazy in self._lineage())

    def _build(self) -> torch.Tensor:
        if self._parent is not None and self._parent[0]._is_built():
            return self._parent[1](self._parent[0]._build())
        if self._plain is None:
            rows = self._rows
            large = [
                o
                for o in rows.outputs
                if math.prod(rows.shape) > o.chunk_rows * o.placeholder.size(-1)
            ]
            if large and _refuses_building.get() and self._stays_lazy():
                raise WouldBuild
            self._plain = loop.build(rows)
            for output in large:
                output.note_built()
        return self._plain

    def _memory(self) -> torch.Tensor:
        """A write through it must show in the whole, unless the whole would break the budget."""
        whole = self._lineage()[-1]
        if 2 * self._rows.count > whole._rows.count:
            whole._build()
        return super()._memory()

    def _with_history(self) -> torch.Tensor:
        if self._parent and self._parent[0]._is_built() and self.grad_fn is self._history:
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                return self._parent[1](self._parent[0]._with_history())
        is_new = self._dense is None
        dense = super()._with_history()
        if is_new and self._parent:
            self._parent[0]._note_part(self._parent[1], dense)
        return dense

    def _note_part(self, view: _View, values: torch.Tensor) -> None:
        *between, whole = self._lineage()
        views = [lazy._parent[1] for lazy in reversed(between) if lazy._parent]
        whole._parts.append(_Part([*views, view], values, values._version))

    def _take_in_parts(self) -> None:
        """In eager they share its memory, so a write to one of them is a write to this."""
        for part in self._parts:
            if part.values._version != part.version:
                part.version = part.values._version
                with torch.set_grad_enabled(part.values.requires_grad):
                    part.within(self._with_history()).copy_(part.values)
        self._parts = [part for part in self._parts if part.is_in_use()]

    def _watch(self) -> None:
        """Has all of its gradient pass through the tensor that hooks are put on."""
        rows = self._rows
        if rows.parent is None and rows.call is None and self.grad_fn is self._history:
            # Once it has been watched, or changed in place, its values have the right history.
            is_as_built = self._dense is None or is_built_by_stand_in(self._dense)
            if is_as_built and (self._is_bypassed or rows.outputs[0].has_inner_gradient):
                self._dense = rows.outputs[0].watch(self._build())
        elif self._is_bypassed:
            raise LowtideError(
                "the gradient of this tensor cannot be watched any more: to keep the memory "
                "budget, a result has been computed from it a chunk of rows at a time. Watch it "
                "before that, or watch the model's output itself."
            )


def _wrap(rows: Rows, parent: Any = None) -> LazyTensor:
    def make() -> torch.Tensor:
        lazy = LazyTensor._make(rows.tensor_shape, rows.dtype, rows.device)
        lazy._rows, lazy._parent, lazy._is_bypassed, lazy._history = rows, parent, False, None
        lazy._parts, lazy._views = [], []
        return lazy

    with without_subclass_functions():
        lazy = loop.stand_in(rows, make)
        assert isinstance(lazy, LazyTensor)
        lazy._history = lazy.grad_fn
    if parent is not None:
        parent[0]._views.append(weakref.ref(lazy))
    return lazy


def _is_fsdps(hook: Any) -> bool:
    """Such a hook does not look at the gradient, and must only run before the call's backward."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def _lazies(tree: Any) -> list[LazyTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, LazyTensor)]


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _has_other_history(lazy: LazyTensor) -> bool:
    """Its gradient has to go somewhere else than to the rows' sources."""
    return torch.is_grad_enabled() and lazy.grad_fn is not lazy._history


def _as_rows(arguments: Any) -> Any:
    return tree_map_only(
        LazyTensor,
        lambda lazy: lazy._rows if lazy._stays_lazy() else lazy._with_history(),
        arguments,
    )


def _note_bypass(lazies: list[LazyTensor]) -> None:
    for lazy in lazies:
        for relative in lazy._lineage():
            relative._is_bypassed = True


def _written_lazily(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """A change in place replaces the rows, and those of what the tensor is a view of."""
    if not args or not isinstance(args[0], LazyTensor):
        return NotImplemented
    lineage, others = args[0]._lineage(), _lazies((args[1:], kwargs))
    for lazy, child in zip(lineage, [None, *lineage], strict=False):
        is_seen = lazy._parts or any(
            view() is not None and view() is not child for view in lazy._views
        )
        is_untracked = lazy.requires_grad and not torch.is_grad_enabled()
        selects = lazy._parent is None or lazy._rows.parent is lazy._parent[0]._rows
        if (
            is_seen
            or is_untracked
            or not selects
            or lazy.requires_grad != lineage[-1].requires_grad
        ):
            return NotImplemented
    if not all(
        _is_table(lazy)
        and lazy._stays_lazy()
        and lazy._rows.axis == -1
        and not _has_other_history(lazy)
        for lazy in (*lineage, *others)
    ):
        return NotImplemented
    given, named = _as_rows((args, kwargs))
    changed = [handlers.written(name, function, *given, **named)]
    if changed[0] is NotImplemented:
        return NotImplemented
    for view in lineage[:-1]:
        changed.append(overlaid(view._rows, changed[-1]))
    for lazy, rows in zip(lineage, changed, strict=True):
        loop.overwrite(lazy, rows)
        lazy._rows, lazy._history, lazy._is_bypassed = rows, lazy.grad_fn, False
    _note_bypass([*others, *lineage[1:2]])
    return None if name == "__setitem__" else args[0]


def _is_basic(key: Any) -> bool:
    """Such an index gives a view in eager."""
    return not any(
        isinstance(k, (torch.Tensor, list, range))
        for k in (key if isinstance(key, tuple) else [key])
    )


def _is_table(lazy: LazyTensor) -> bool:
    return lazy.dim() > 1 and lazy.numel() > 0


def _lazily(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    lazies = [lazy for lazy in _lazies((args, kwargs)) if lazy._stays_lazy()]
    if name == "broadcast_tensors":
        shape = torch.broadcast_shapes(*(tensor.shape for tensor in args))
        if all(lazy.shape == shape for lazy in _lazies(args)):
            return tuple(t if t.shape == shape else t.expand(shape) for t in args)
    is_transposed = any(lazy._rows.axis != -1 for lazy in lazies)
    handler = (handlers.TRANSPOSED if is_transposed else handlers.HANDLERS).get(name)
    if handler is None or not lazies or not args:
        return NotImplemented
    if name not in handlers.SELECTIONS and not all(map(_is_table, lazies)):
        return NotImplemented
    if name not in _NO_GRADIENT and any(map(_has_other_history, lazies)):
        return NotImplemented
    if name == "contiguous" and not kwargs and args[0]._parent is None:
        return args[0]
    given, named = _as_rows((args, kwargs))
    result = handler(function, *given, **named)
    if result is lazies[0]._rows:
        return lazies[0]

    def view_of(parent: torch.Tensor, part: int | None) -> Any:
        whole = function(parent, *rest, **kwargs)
        return whole if part is None else whole[part]

    rest = args[1:]
    if isinstance(result, View):
        return _wrap(result.rows, (args[0], functools.partial(view_of, part=None)))
    if type(result) is tuple and all(isinstance(part, View) for part in result):
        return tuple(
            _wrap(part.rows, (args[0], functools.partial(view_of, part=i)))
            for i, part in enumerate(result)
        )
    if name == "__getitem__" and torch.is_tensor(result) and _is_basic(rest[0]):
        args[0]._note_part(functools.partial(view_of, part=None), result)
    result = _wrap(result) if isinstance(result, Rows) else result
    if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_leaves(result)):
        _note_bypass(lazies)
    return result
