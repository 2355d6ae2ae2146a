"""Runs each function of a model as one graph where it can, and else splits it."""

from __future__ import annotations

import contextlib
import functools
import threading
import types
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch import nn

from lowtide._capture.region import Callee, Region
from lowtide._errors import CaptureError, SegmentEdge, VaryingLoop
from lowtide._lazy.stand_in import StandIn
from lowtide._segments import source, splitting
from lowtide._segments.layers import ModuleTree, forward_replaced
from lowtide._segments.splitting import Source, Split
from lowtide._torch.dispatch import active_transform


class Step(Protocol):
    """The call that is under way."""

    def is_routable(self) -> bool: ...
    def run_graph(self, region: Region, callee: Callee, args: Any, kwargs: Any) -> Any: ...
    def within(self, path: str) -> contextlib.AbstractContextManager[None]: ...


@dataclass(eq=False)
class _Unit:
    """A function or a part of one, for all the modules that are built alike."""

    code: types.CodeType
    region: Region
    source: Source | None = None  # Of a part. A function's is looked for when it is split.
    is_refused: bool = False
    is_split: bool = False  # If `split` is None all the same, it cannot be.
    split: Split | None = None
    parts: list[_Unit] = field(default_factory=list)


@dataclass
class Refusals:
    """What the router needs from its wrapper."""

    make_region: Callable[[], Region]
    excuse: Callable[[CaptureError], CaptureError]  # Raises unless Python may step in.
    note: Callable[[CaptureError], None]  # Python has done so.
    retries: bool  # What has been refused is tried again in each call.


class Units:
    """What one wrapper has learned of its model's functions."""

    def __init__(self, refusals: Refusals) -> None:
        self.refusals = refusals
        self._units: dict[tuple[types.CodeType, str, Any], _Unit] = {}

    def of(self, code: types.CodeType, structure: Any) -> _Unit:
        key = code, code.co_filename, structure
        if key not in self._units:
            self._units[key] = _Unit(code, self.refusals.make_region())
        return self._units[key]


class Router:
    """For one call of the model."""

    def __init__(
        self, units: Units, tree: ModuleTree, step: Step, refusal: CaptureError | None
    ) -> None:
        self._units, self._tree, self._step = units, tree, step
        self._thread = threading.get_ident()
        self._owner = tree.root  # The innermost module whose forward is running.
        # The refusal that Python is stepping in for, and the calls that lead to its line. Each
        # of those is split at once, and not tried first.
        self._refusal = refusal
        self._frames = list(refusal.frames) if refusal else []

    def run(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As `module.forward(*args, **kwargs)`."""
        outer, self._owner = self._owner, module
        try:
            with self._step.within(self._tree.path(module)):
                return self._call(module.forward, args, kwargs)
        finally:
            self._owner = outer

    def _is_routable(self) -> bool:
        is_ours = threading.get_ident() == self._thread and torch.is_grad_enabled()
        return is_ours and self._step.is_routable() and not active_transform()

    def route(self, callee: Any) -> Any:
        """What to call in the place of `callee`, so that it runs as graphs if it can."""
        if isinstance(callee, nn.Module):
            return (
                functools.partial(self._call_module, callee)
                if self._tree.is_worth_a_graph(callee)
                else callee
            )
        function, bound_to, _ = _unpacked(callee)
        if not isinstance(function, types.FunctionType):
            return callee
        # PyTorch's own functions are single ops or plumbing, but for the forward of a container.
        home = function.__globals__.get("__name__", "")
        is_forward = function.__name__ == "forward" and any(map(self._tree.is_container, bound_to))
        if home.startswith("lowtide.") or (home.startswith("torch.") and not is_forward):
            return callee
        return lambda *args, **kwargs: (
            self._call(callee, args, kwargs)
            if _has_tensor([*args, *kwargs.values()]) and self._is_routable()
            else callee(*args, **kwargs)
        )

    def _call_module(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        """Its hooks, FSDP's among them, run as they always do."""
        with self._routing([module] if threading.get_ident() == self._thread else []):
            return module(*args, **kwargs)

    @contextlib.contextmanager
    def _routing(self, modules: list[nn.Module]) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for module in modules:
                own = vars(module).get("forward")
                if not hasattr(own, "is_routed"):
                    routed: Any = functools.update_wrapper(
                        functools.partial(self._enter, module, own), module.forward
                    )
                    routed.is_routed = True
                    stack.enter_context(forward_replaced(module, routed))
            yield

    def _enter(self, module: nn.Module, own: Any, /, *args: Any, **kwargs: Any) -> Any:
        if threading.get_ident() != self._thread:
            return (own or type(module).forward.__get__(module))(*args, **kwargs)
        with forward_replaced(module, own):
            return (
                self.run(module, args, kwargs)
                if self._is_routable()
                else module.forward(*args, **kwargs)
            )

    def _call(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, first, named = _unpacked(callee)
        if not isinstance(function, types.FunctionType):
            return self._in_python(callee, args, kwargs)
        unit = self._units.of(function.__code__, self._tree.structure(self._owner))
        return self._run(unit, function, function, (*first, *args), named | kwargs)

    def _run(
        self,
        unit: _Unit,
        function: types.FunctionType,
        whole: types.FunctionType,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """`function` has the unit's code, and is `whole` or a part of it."""
        refusals = self._units.refusals
        if (
            any(isinstance(item, StandIn) for item in (*args, *kwargs.values()))
            or not self._is_routable()
        ):
            return function(*args, **kwargs)  # A lazy output computes its rows op by op.
        refusal, frames = self._refusal, self._frames
        is_foreseen = (
            refusal is not None
            and not unit.is_refused
            and not unit.region.has_captures
            and self._is_on_the_way(unit)
        )
        if not is_foreseen:
            path = self._tree.path(self._owner)
            callee = Callee(self._owner, path, function, self._tree.is_edge)
            try:
                return self._step.run_graph(unit.region, callee, args, kwargs)
            except CaptureError as error:
                refusal = error if isinstance(error, SegmentEdge) else refusals.excuse(error)
                refusal.__traceback__, frames = None, list(error.frames)
        assert refusal is not None
        if refusal.is_passing:
            result = self._in_python(function, args, kwargs)
        else:
            with self._stepping_in(refusal, frames):
                result = self._run_split(unit, function, whole, args, kwargs)
        # Had the call itself been wrong, Python would have raised eager's error by now.
        unit.region.give_up(
            refusal, for_good=not refusals.retries or isinstance(refusal, SegmentEdge)
        )
        if not unit.is_refused or refusal.is_passing:
            refusals.note(refusal)
        unit.is_refused = unit.is_refused or not refusal.is_passing
        return result

    def _lines(self, unit: _Unit) -> list[int]:
        """The unit's line on the way to the refusal, if it has one."""
        code = unit.code
        own = unit.source.lines if unit.source else {line for _, _, line in code.co_lines()}
        return [line for file, line in self._frames if file == code.co_filename and line in own][:1]

    def _is_on_the_way(self, unit: _Unit) -> bool:
        # A container's code says nothing of which of its instances has the line.
        return bool(self._lines(unit)) and (
            unit.source is not None
            or not self._tree.is_container(self._owner)
            or self._owner is self._tree.root
        )

    @contextlib.contextmanager
    def _stepping_in(self, refusal: CaptureError, frames: list[tuple[str, int]]) -> Iterator[None]:
        outer = self._refusal, self._frames
        self._refusal, self._frames = refusal, frames
        try:
            yield
        finally:
            self._refusal, self._frames = outer

    def _run_split(
        self,
        unit: _Unit,
        function: types.FunctionType,
        whole: types.FunctionType,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        lines = self._lines(unit)
        if lines:  # A second call of the same code is another matter.
            self._frames.remove((unit.code.co_filename, lines[0]))
        if not unit.is_split:
            tree = unit.source.tree if unit.source else source.definition(unit.code)
            unit.is_split = True
            if tree is not None and not self._is_scan(unit, lines):
                found = Source(tree, unit.code)
                # A decorator only passes its arguments on, so it has nothing to capture.
                is_decorator = unit.source is None and hasattr(function, "__wrapped__")
                own = [n for n in lines if n in found.lines]
                if isinstance(self._refusal, VaryingLoop):  # Its body differs in each turn.
                    own = [*own, *splitting.lines_of_loops(found, own)]
                unit.split = splitting.split(found, found.lines if is_decorator else own)
                make_region = self._units.refusals.make_region
                unit.parts = [_Unit(part.code, make_region(), part) for part in unit.split.parts]
        if unit.split is None:
            return self._in_python(function, args, kwargs)

        def run_part(index: int, /, **variables: Any) -> Any:
            part = unit.parts[index]
            made = splitting.bound(part.code, whole)
            if not _has_tensor([*variables.values()], or_module=True):
                return made(**variables)
            return self._run(part, made, whole, (), variables)

        driver = splitting.bound(
            unit.split.driver, whole, **{splitting.ROUTE: self.route, splitting.RUN_PART: run_part}
        )
        driver.__defaults__, driver.__kwdefaults__ = function.__defaults__, function.__kwdefaults__
        return driver(*args, **kwargs)

    def _is_scan(self, unit: _Unit, lines: list[int]) -> bool:
        """This part of a layer has a loop over a changing size. Its many small ops then take most
        of its time and memory, so graphs for the few around them would not repay their capture."""
        own = tuple((unit.code.co_filename, line) for line in lines)
        is_last = isinstance(self._refusal, VaryingLoop) and self._refusal.frames[-1:] == own
        return is_last and self._tree.is_in_layer(self._tree.path(self._owner))

    def _in_python(self, callee: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Its calls cannot be seen, so the layers that it may reach are routed beforehand."""
        with self._routing(self._tree.layers_in(self._owner)):
            return callee(*args, **kwargs)


def _unpacked(callee: Any) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """The function under bound methods and partials, and the arguments that those add."""
    if isinstance(callee, types.MethodType):
        function, args, kwargs = _unpacked(callee.__func__)
        return function, (*args, callee.__self__), kwargs
    if type(callee) is functools.partial:
        function, args, kwargs = _unpacked(callee.func)
        return function, (*args, *callee.args), kwargs | callee.keywords
    return callee, (), {}


def _has_tensor(values: list[Any], or_module: bool = False, depth: int = 3) -> bool:
    for value in values:
        if isinstance(value, torch.Tensor) or (or_module and isinstance(value, nn.Module)):
            return True
        if depth and isinstance(value, (tuple, list, dict)):
            inner = [*(value.values() if isinstance(value, dict) else value)]
            if _has_tensor(inner, or_module, depth - 1):
                return True
    return False
