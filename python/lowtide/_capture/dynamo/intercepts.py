"""The places where capture steps into Dynamo, so that a model stays one graph on eager's path.

The changes last for one capture, during which Dynamo's lock keeps every other compilation out.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from lowtide._capture.dynamo import fidelity, unguarded
from lowtide._capture.dynamo.cached_calls import CachedCalls
from lowtide._capture.dynamo.evaluate import real_execution
from lowtide._capture.dynamo.function_calls import FunctionCalls
from lowtide._capture.dynamo.messages import Messages
from lowtide._capture.dynamo.varying_sizes import VaryingSizes
from lowtide._capture.layers.calls import EqualLayers
from lowtide._capture.markers import batch_norm, expect_branch
from lowtide._capture.remote_weights import fake_at_home, guard_anywhere
from lowtide._capture.sources import forward_code, frames_of, refusal
from lowtide._errors import CaptureError, SegmentEdge, VaryingLoop
from lowtide._integrations.transformers import SUBSTITUTES
from lowtide._python_ops.row_chunks.chunker import RowChunker
from lowtide._torch.dynamo import (
    COMPILING_TESTS,
    SymNodeVariable,
    variables,
    wrap_fx_proxy,
)
from lowtide._torch.fake import FakeTensor
from lowtide._torch.modules import CALL_WITH_HOOKS, MODULE_CALL, is_redirected
from lowtide._torch.patches import Replacement, patched

_MOST_TURNS = 256  # A longer loop, as a scan over the tokens is, would take minutes to capture.


class Intercepts:
    """For one capture of `module`."""

    def __init__(
        self,
        module: torch.nn.Module,
        size_runs: dict[str, list[Any]],
        is_edge: Callable[[torch.nn.Module], bool] | None,
        may_split: bool,
        moves_weights: bool,
        sizes: VaryingSizes,
        row_chunker: RowChunker | None,
    ) -> None:
        self._sizes = sizes
        self.module, self._is_edge, self._may_split = module, is_edge, may_split
        self.conditions: dict[Any, Callable[[], bool]] = {}  # Beside Dynamo's guards.
        self.functions = FunctionCalls(module, size_runs, row_chunker, self.conditions)
        self._unguarded = unguarded.Assumptions(self.conditions)
        self._messages = Messages()
        self._cached = CachedCalls(self.conditions)
        # Layers that are equal now may be on different devices by the end of the capture.
        self._layers = EqualLayers(torch.nn.Module() if moves_weights else module, self.functions)
        self._fake_modes: set[Any] = set()
        self.refusal: CaptureError | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        layers = self._layers
        replacements: dict[str, Replacement] = {
            "build_variable": layers.build,
            "wrap_value": self._wrap,
            "make_fake": self._make_fake,
            "create_guard": guard_anywhere,
            "note_size": self._sizes.note_size,
            "create_node": fidelity.create_node,
            "change_object": self._change,
            "store_attribute": layers.store_attribute,
            "load_attribute": layers.load_attribute,
            "return_generator": fidelity.refuse_escaping_generator,
            "read_set": fidelity.check_set_order,
            "look_up_key": unguarded.guard_lookup,
            "call_module": self._call_module,
            "call_function": self._call_function,
            "call_method": layers.call_method,
            "call_torch": self._call_torch,
            "call_builtin": self._call_builtin,
            "call_cached": self._cached.call,
            "call_logger": self._call_logger,
            "call_print": self._messages.call_function,
            "call_checkpoint": _call_without_checkpoint,
            "apply_autograd_function": self.functions.apply,
        }
        noting = {name: functools.partial(self._noting, r) for name, r in replacements.items()}
        try:
            with patched(
                {**noting, "branch": self._branch, "load_name": self._unguarded.load_name}
            ):
                yield
        finally:
            self._release_fakes()
            layers.forget()

    def check(self) -> None:
        """Raises the first refusal. Dynamo may have caught it, and gone on."""
        if self.refusal is not None:
            raise self.refusal
        self._messages.check()

    def _make_fake(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        fake = fake_at_home(original, *args, **kwargs)
        if isinstance(fake, FakeTensor):
            self._fake_modes.add(fake.fake_mode)
        return fake

    def _release_fakes(self) -> None:
        """A mode lists its inputs, whose history leads back to it in a cycle through C++."""
        while self._fake_modes:
            (self._fake_modes.pop().shape_env.tracked_fakes or []).clear()

    def _noting(self, replacement: Replacement, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return replacement(*args, **kwargs)
        except CaptureError as error:
            if self.refusal is None:  # A copy, since Dynamo adds its advice to the message.
                self.refusal = error.copy()
                self.refusal.__cause__ = error.__cause__
            raise

    def _wrap(self, original: Any, maker: Any, value: Any) -> Any:
        self._unguarded.note_value(maker.tx, value)
        return fidelity.wrap_value(original, maker, value)

    def _change(self, original: Any, effects: Any, item: Any) -> Any:
        if isinstance(item, variables.PythonModuleVariable) and item.value is sys:
            raise refusal(effects.output_graph_weakref().current_tx, "it changes the `sys` module")
        self._layers.note_change(item)
        return self._cached.note_change(original, effects, item)

    def _call_logger(self, _: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name in ("isEnabledFor", "getEffectiveLevel") and not kwargs:
            levels = [argument.as_python_constant() for argument in args]
            return self._unguarded.assume(getattr(logger.value, name), *levels)
        return self._messages.call_logger(logger, tx, name, args, kwargs)

    def _call_function(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.fn is MODULE_CALL and is_redirected(getattr(args[0], "value", None)):
            return args[0].call_method(tx, CALL_WITH_HOOKS, list(args[1:]), kwargs)
        if substitute := SUBSTITUTES.get(function.get_name()):
            real, caller = function.get_function(), tx.f_globals.get("__name__", "")
            is_meant = (real.__module__ or "").partition(".")[0] in substitute.homes
            if is_meant and (caller.startswith(substitute.callers) or not _is_installed(tx)):
                result = substitute.run(real, lambda position: args[position].value)
                return variables.ConstantVariable.create(result)
        fidelity.check_constant_result(function, tx)
        return original(function, tx, args, kwargs)

    def _call_module(self, original: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self._is_edge is not None and self._is_edge(module.value):
            raise refusal(tx, "a segment ends here", SegmentEdge)
        return self._layers.call(original, module, tx, args, kwargs)

    def _call_torch(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value in COMPILING_TESTS and not _is_installed(tx):
            return variables.ConstantVariable.create(False)
        if function.value in unguarded.QUESTIONS:
            return self._unguarded.assume(function.value)
        generator = kwargs.get("generator")
        if generator is not None and generator.python_type() is torch.Generator:
            return self.functions.draw(tx, function.value, args, kwargs)
        is_batch_norm = function.value is torch.nn.functional.batch_norm and len(args) == 8
        if is_batch_norm and isinstance(args[6].realize(), SymNodeVariable):
            proxies = tuple(argument.as_proxy() for argument in args)
            return wrap_fx_proxy(
                tx, tx.output.create_proxy("call_function", batch_norm, proxies, {})
            )
        return original(function, tx, args, kwargs)

    def _call_builtin(self, original: Any, builtin: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """A size is symbolic once it has changed, and each count of turns would be a new graph."""
        if builtin.fn is range and self._may_split and (reason := _why_not_unrolled(tx, args)):
            error = refusal(tx, reason, VaryingLoop)
            codes = {forward_code(part) for part in self.module.modules()}
            forwards = [i for i, call in enumerate([*frames_of(tx)][::-1]) if call.f_code in codes]
            error.frames = error.frames[: forwards[-1] + 1] if forwards else error.frames
            raise error
        return original(builtin, tx, args, kwargs)

    def _branch(self, original: Any, tx: Any, instruction: Any) -> Any:
        condition = tx.stack[-1].realize()
        if _depends_on_data(condition, keeps_value="OR_POP" in instruction.opname):
            tx.stack[-1] = variables.ConstantVariable.create(self._follow(tx, condition))
        return original(tx, instruction)

    def _follow(self, tx: Any, condition: Any) -> bool:
        """Takes the branch that the real inputs take, and has the runtime check it on each call."""
        self.functions.check_restartable(tx)
        proxy = condition.as_proxy()
        with real_execution(self.functions.generators):
            taken = bool(self.functions.real_values(tx, [proxy.node])[0])
        tx.output.create_proxy("call_function", expect_branch, (proxy, taken), {})
        return taken


def _is_installed(tx: Any) -> bool:
    """A package that asks whether it is being compiled does so to spare Dynamo its own plumbing."""
    return "-packages/" in tx.f_code.co_filename


def _call_without_checkpoint(_: Any, __: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """What to recompute is the planner's decision."""
    own = inspect.signature(torch.utils.checkpoint.checkpoint).parameters.keys() | {
        "preserve_rng_state"
    }
    passed = {name: value for name, value in kwargs.items() if name not in own}
    return args[0].call_function(tx, list(args[1:]), passed)


def _why_not_unrolled(tx: Any, bounds: Any) -> str:
    if any(map(_is_changing_size, bounds)):
        return "the length of a loop depends on a size that changes"
    numbers = [bound.as_python_constant() for bound in bounds if bound.is_python_constant()]
    is_known = 0 < len(numbers) == len(bounds) and all(type(n) is int for n in numbers)
    is_loop = tx.next_instruction.opname == "GET_ITER"  # It may be an index instead.
    if is_loop and is_known and len(range(*numbers)) > _MOST_TURNS:
        return f"a loop has more than {_MOST_TURNS} turns"
    return ""


def _is_changing_size(number: Any) -> bool:
    number = number.realize()
    return isinstance(number, SymNodeVariable) and bool(free_symbols(number.sym_num))


def _depends_on_data(condition: Any, keeps_value: bool) -> bool:
    if isinstance(condition, variables.TensorVariable):
        return not keeps_value or condition.dtype == torch.bool
    if isinstance(condition, SymNodeVariable):
        is_truth = isinstance(condition.sym_num, torch.SymBool)
        return bool(free_unbacked_symbols(condition.sym_num)) and (is_truth or not keeps_value)
    return False
