"""The tensor that stands for lazy rows."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide._errors import LowtideError
from lowtide._lazy import loop, ops
from lowtide._lazy.rows import Rows
from lowtide._native import C

# These need no values. So does every attribute but the next ones.
_QUESTIONS = {
    "size", "dim", "ndimension", "numel", "nelement", "stride", "storage_offset", "element_size",
    "is_contiguous", "is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj",
    "is_neg", "get_device", "_is_view", "__len__", "__dir__", "new_empty", "new_zeros", "new_ones",
    "new_full", "new_tensor",
}  # fmt: skip
_VALUE_ATTRIBUTES = {"T", "mT", "H", "mH", "real", "imag", "data", "__cuda_array_interface__"}
_WRITING_OPERATORS = {
    "__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ifloordiv__",
    "__imod__", "__ipow__",
}  # fmt: skip
_NO_GRADIENT = {"argmax", "argmin", "detach", "data"}

_live_outputs: weakref.WeakSet[C.LazyOutput] = weakref.WeakSet()


def as_tensors(outputs: list[torch.Tensor | C.LazyOutput]) -> list[torch.Tensor]:
    return [_stand_for(item) if isinstance(item, C.LazyOutput) else item for item in outputs]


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


class LazyTensor(torch.Tensor):
    """Computes the rows that an op needs, a chunk at a time where ops.py knows how.

    Any other op makes it build its values, and from then on it stands for those.
    """

    _rows: Rows
    _history: Any  # Its grad_fn, unless a Function of the caller's has returned it since.
    _parent: tuple[LazyTensor, Callable[[torch.Tensor], torch.Tensor]] | None  # If it is a view.
    _plain: torch.Tensor | None  # The values, once they are built.
    _dense: torch.Tensor | None  # The values, with history.
    _is_bypassed: bool  # Some of its gradient goes straight to the rows' sources.

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        is_attribute = function.__name__ == "__get__"
        name = getattr(function.__self__, "__name__", "") if is_attribute else function.__name__
        is_question = name not in _VALUE_ATTRIBUTES if is_attribute else name in _QUESTIONS
        with torch._C.DisableTorchFunctionSubclass():
            lazies = _lazies((args, kwargs))
            if name in ("register_hook", "retain_grad") or function is torch.autograd.grad:
                _refuse_if_bypassed(_lazies(args[1:]) if name == "grad" else lazies)
            if not any(lazy._is_built() for lazy in lazies):
                if is_question:
                    return function(*args, **kwargs)
                if (result := _lazily(name, function, args, kwargs)) is not NotImplemented:
                    return result
            if _writes(name, kwargs):
                for lazy in lazies:
                    lazy._lineage()[-1]._build()
            args, kwargs = tree_map_only(LazyTensor, LazyTensor._with_history, (args, kwargs))
        return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        args, kwargs = tree_map_only(LazyTensor, LazyTensor._build, (args, kwargs or {}))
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

    def _with_history(self) -> torch.Tensor:
        with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
            if self._parent and self._parent[0]._is_built() and self.grad_fn is self._history:
                return self._parent[1](self._parent[0]._with_history())
            if self._dense is None:
                self._dense = LowtideBuiltRows.apply(self) if self.requires_grad else self._build()
            return self._dense


class LowtideBuiltRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyTensor) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return lazy._build().detach()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return gradient


def _wrap(rows: Rows, parent: Any = None) -> LazyTensor:
    def make() -> torch.Tensor:
        lazy = torch.Tensor._make_wrapper_subclass(
            LazyTensor, rows.shape, dtype=rows.dtype, device=rows.output.placeholder.device
        )
        lazy._rows, lazy._parent, lazy._is_bypassed = rows, parent, False
        lazy._history = lazy._plain = lazy._dense = None
        return lazy

    with torch._C.DisableTorchFunctionSubclass():
        lazy = loop.stand_in(rows, make)
        assert isinstance(lazy, LazyTensor)
        lazy._history = lazy.grad_fn
    return lazy


def _lazies(tree: Any) -> list[LazyTensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, LazyTensor)]


def _writes(name: str, kwargs: dict[str, Any]) -> bool:
    in_place = name in _WRITING_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    return in_place or kwargs.get("out") is not None or bool(kwargs.get("inplace"))


def _refuse_if_bypassed(lazies: list[LazyTensor]) -> None:
    for lazy in lazies:
        is_the_output = lazy._rows.parent is None and lazy._rows.call is None
        if lazy._is_bypassed or (is_the_output and lazy._rows.output.has_inner_gradient):
            raise LowtideError(
                "the gradient of this output cannot be watched: to keep the memory budget, it is "
                "computed a chunk of rows at a time and never exists as a whole. Pass exact=True, "
                "which chunks nothing."
            )


def _has_other_history(argument: Any) -> bool:
    """Its gradient has to go somewhere else than to the rows' sources."""
    if isinstance(argument, LazyTensor):
        return argument.grad_fn is not argument._history
    return isinstance(argument, torch.Tensor) and argument.requires_grad


def _lazily(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    lazies = _lazies((args, kwargs))
    if name not in ops.HANDLERS or not lazies or not args or _writes(name, kwargs):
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
    result = _wrap(result) if isinstance(result, Rows) else result
    if any(torch.is_tensor(leaf) and leaf.requires_grad for leaf in tree_leaves(result)):
        for lazy in lazies:
            for relative in lazy._lineage():
                relative._is_bypassed = True
    return result
