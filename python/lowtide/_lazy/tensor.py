"""The tensor that stands for lazy rows."""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from lowtide._errors import LowtideError
from lowtide._lazy import loop, ops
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


def as_tensors(outputs: list[torch.Tensor | C.LazyOutput]) -> list[torch.Tensor]:
    return [_stand_for(item) if isinstance(item, C.LazyOutput) else item for item in outputs]


def gradient_entries(outputs: Any) -> list[torch.Tensor]:
    """The tensors through which backward can enter the call that gave `outputs`."""
    entries = []
    for leaf in tree_leaves(outputs):
        if isinstance(leaf, LazyTensor):  # Its gradient may go straight to the rows' sources.
            entries += leaf._rows.output.ports
        if torch.is_tensor(leaf) and leaf.requires_grad:
            entries.append(leaf)
    return entries


def _stand_for(output: C.LazyOutput) -> torch.Tensor:
    _watch_optimizers()
    _live_outputs.add(output)
    model = output.placeholder
    return _wrap(Rows(output, tuple(model.shape), model.dtype, bool(output.ports)))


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
    """Computes the rows that an op needs, a chunk at a time where ops.py knows how.

    Any other op makes it build its values, and from then on it stands for those.
    """

    _rows: Rows
    _history: Any  # Its grad_fn, unless a Function of the caller's has returned it since.
    _parent: tuple[LazyTensor, _View] | None  # If it is a view.
    _parts: list[_Part]  # If it is no view: its views whose values have been built on their own.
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
                return [port.register_hook(args[1]) for port in args[0]._rows.output.ports]
            if name in ("register_hook", "retain_grad") or function is torch.autograd.grad:
                for lazy in _lazies((args[1:], kwargs)) if name == "grad" else lazies:
                    lazy._watch()
            if not any(lazy._is_built() for lazy in lazies):
                if is_question:
                    return function(*args, **kwargs)
                if (result := _lazily(name, function, args, kwargs)) is not NotImplemented:
                    return result
            for lazy in lazies:
                if _writes(name, kwargs):
                    lazy._lineage()[-1]._build()
                elif name in _EXPORTS:
                    lazy._memory()
            args, kwargs = tree_map_only(LazyTensor, LazyTensor._with_history, (args, kwargs))
        return function(*args, **kwargs)

    def _lineage(self) -> list[LazyTensor]:
        return [self] if self._parent is None else [self, *self._parent[0]._lineage()]

    def _is_built(self) -> bool:
        return any(lazy._plain is not None for lazy in self._lineage())

    def _build(self) -> torch.Tensor:
        if self._parent is not None and self._parent[0]._is_built():
            return self._parent[1](self._parent[0]._build())
        if self._plain is None:
            self._plain = loop.build(self._rows)
            if self._rows.count > self._rows.output.chunk_rows:
                self._rows.output.note_built()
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
            if is_as_built and (self._is_bypassed or rows.output.has_inner_gradient):
                self._dense = rows.output.watch(self._build())
        elif self._is_bypassed:
            raise LowtideError(
                "the gradient of this tensor cannot be watched any more: to keep the memory "
                "budget, a result has been computed from it a chunk of rows at a time. Watch it "
                "before that, or watch the model's output itself."
            )


def _wrap(rows: Rows, parent: Any = None) -> LazyTensor:
    def make() -> torch.Tensor:
        lazy = LazyTensor._make(rows.shape, rows.dtype, rows.output.placeholder.device)
        lazy._rows, lazy._parent, lazy._is_bypassed, lazy._history = rows, parent, False, None
        lazy._parts = []
        return lazy

    with without_subclass_functions():
        lazy = loop.stand_in(rows, make)
        assert isinstance(lazy, LazyTensor)
        lazy._history = lazy.grad_fn
    return lazy


def _is_fsdps(hook: Any) -> bool:
    """Such a hook does not look at the gradient, and must only run before the call's backward."""
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")


def _lazies(tree: Any) -> list[LazyTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, LazyTensor)]


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _has_other_history(argument: Any) -> bool:
    """Its gradient has to go somewhere else than to the rows' sources."""
    if isinstance(argument, LazyTensor):
        return argument.grad_fn is not argument._history
    return isinstance(argument, torch.Tensor) and argument.requires_grad


def _lazily(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    lazies = _lazies((args, kwargs))
    if name not in ops.HANDLERS or not lazies or not args or _writes(name, kwargs):
        return NotImplemented
    if any(lazy._rows.output.is_roomy for lazy in lazies):  # Every use then takes eager's path.
        return NotImplemented
    if name not in ops.SELECTIONS and any(lazy.dim() < 2 or lazy.numel() == 0 for lazy in lazies):
        return NotImplemented
    leaves = tree_leaves((args, kwargs))
    if (
        torch.is_grad_enabled()
        and name not in _NO_GRADIENT
        and any(map(_has_other_history, leaves))
    ):
        return NotImplemented
    if name == "contiguous" and not kwargs and args[0]._parent is None:
        return args[0]
    given, named = tree_map_only(LazyTensor, lambda lazy: lazy._rows, (args, kwargs))
    result = ops.HANDLERS[name](function, *given, **named)
    if result is lazies[0]._rows:
        return lazies[0]

    def view_of(parent: torch.Tensor, part: int | None) -> Any:
        whole = function(parent, *rest, **kwargs)
        return whole if part is None else whole[part]

    rest = args[1:]
    if isinstance(result, ops.View):
        return _wrap(result.rows, (args[0], functools.partial(view_of, part=None)))
    if type(result) is tuple and all(isinstance(part, ops.View) for part in result):
        return tuple(
            _wrap(part.rows, (args[0], functools.partial(view_of, part=i)))
            for i, part in enumerate(result)
        )
    if name == "__getitem__" and torch.is_tensor(result):  # A column, which is a view in eager.
        args[0]._note_part(functools.partial(view_of, part=None), result)
    result = _wrap(result) if isinstance(result, Rows) else result
    if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_leaves(result)):
        for lazy in lazies:
            for relative in lazy._lineage():
                relative._is_bypassed = True
    return result
