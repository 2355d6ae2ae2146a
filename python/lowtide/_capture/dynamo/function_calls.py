"""Turns the calls of autograd.Functions that Dynamo meets into opaque nodes of its graph."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowtide._capture.dynamo.evaluate import evaluate, real_execution
from lowtide._capture.function_site import FunctionSite
from lowtide._capture.sources import is_modified, refusal
from lowtide._errors import CaptureError
from lowtide._native import C
from lowtide._python_ops.invocation import Invocation, Operand, Shared
from lowtide._python_ops.record import Record, TensorKind, record
from lowtide._python_ops.registry import qualified_name, verdict
from lowtide._python_ops.row_chunks.chunker import RowChunker, find_head
from lowtide._python_ops.surroundings import Snapshot, Surroundings
from lowtide._python_ops.trial import preserved_buffers
from lowtide._state import Precision
from lowtide._subclasses import Wrapper, check_flattens, is_wrapper, outline
from lowtide._torch.dispatch import TorchDispatchMode
from lowtide._torch.dynamo import (
    GuardBuilder,
    SymNodeVariable,
    closure_vars,
    install_guard,
    variables,
    wrap_fx_proxy,
)


@dataclass
class FunctionCalls:
    """For one capture of `module`."""

    module: torch.nn.Module
    # The sizes that each kind of call has been seen to give; it outlives the capture.
    size_runs: dict[str, list[Any]]
    row_chunker: RowChunker | None
    conditions: dict[Any, Callable[[], bool]]  # Under which the graph stays right.
    has_head: bool = False  # A smaller budget might have some Function run in smaller chunks.
    precision: Precision = field(default_factory=Precision.current)
    verdicts: dict[str, bool | None] = field(default_factory=dict)  # By Function, as they were.
    generators: list[torch.Generator] = field(default_factory=list)  # The model's own.
    writers: list[Invocation] = field(default_factory=list)  # Those that change Python state.
    _changes: list[tuple[Surroundings, Snapshot, CaptureError]] = field(default_factory=list)
    _records: dict[str, Record] = field(default_factory=dict)

    def real_values(self, tx: Any, nodes: list[Any], is_trial: bool = False) -> list[Any]:
        if tx.output.current_tracer.parent is not None:
            raise refusal(tx, "a higher-order op looks at data or calls an autograd.Function")
        buffers = list(self.module.buffers()) if self._records else []  # A Function may write them.
        with _NoCollectives(tx, "the model"), preserved_buffers(buffers):
            chunker = self.row_chunker if is_trial else None
            return evaluate(
                tx.output, nodes, self.precision, chunker.is_too_large if chunker else None
            )

    def check_restartable(self, tx: Any) -> None:
        """A call that leaves its graph at a branch starts again."""
        if any(made.has_effects for made in self._records.values()):
            raise refusal(tx, "a branch on data follows an autograd.Function that has side effects")

    def check_unread(self, guards_hold: Callable[[], bool]) -> None:
        """The model's own code must not read what a Function writes, since Dynamo saw no write."""
        for surroundings, left_behind, error in self._changes:
            before = Snapshot(surroundings)
            try:
                left_behind.restore()
                if not guards_hold():
                    raise error
            finally:
                before.restore()

    def apply(self, _: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Takes the place of Dynamo's own handling of Function.apply."""
        return self._call(tx, variable.fn_cls, args, kwargs)

    def draw(self, tx: Any, op: Any, args: Any, kwargs: Any) -> Any:
        """A random op with a generator of its own. It runs once, and its result is kept."""
        given = [*args, *kwargs.values()]
        if any(getattr(item.realize(), "requires_grad", False) for item in given):
            raise refusal(tx, "an op with a generator of its own takes a differentiable tensor")
        return self._call(tx, _Draw, given, {}, constants=(op, tuple(kwargs)))

    def _call(self, tx: Any, function: Any, args: Any, kwargs: Any, constants: Any = ()) -> Any:
        operands: list[Any] = []
        template = (*constants, *(_template(tx, item, operands) for item in args))
        template = _with_keywords(function, template, {
            name: _template(tx, item, operands) for name, item in kwargs.items()
        })  # fmt: skip
        proxies = [item if isinstance(item, int) else item.as_proxy() for item in operands]
        nodes = [getattr(item, "node", item) for item in proxies]
        fakes = [item if isinstance(item, int) else item.meta["example_value"] for item in nodes]
        requires_grad = tuple(getattr(fake, "requires_grad", False) for fake in fakes)
        invocation = Invocation(function, template, requires_grad)

        self.generators += _generators_of(invocation)
        surroundings = Surroundings(invocation)
        _check_unwritten(tx, surroundings)
        invocation = self._in_row_chunks(tx, invocation, nodes, fakes)
        made = self._record(tx, invocation, nodes, fakes)
        if made.left_behind is not None:
            error = refusal(tx, f"it reads Python state that {function.__name__} changes")
            self._changes.append((surroundings, made.left_behind, error))
            self.writers.append(invocation)
        site = FunctionSite(invocation, made, fakes)
        call: Any = wrap_fx_proxy(
            tx, tx.output.create_proxy("call_function", site, tuple(proxies), {})
        )
        tensors = iter(call.items)
        results = [
            next(tensors) if isinstance(item, TensorKind) else _constant_result(tx, site, item)
            for item in made.results
        ]
        return variables.TupleVariable(results) if made.is_tuple else results[0]

    def _in_row_chunks(
        self, tx: Any, invocation: Invocation, nodes: list[Any], fakes: list[Any]
    ) -> Invocation:
        chunker = self.row_chunker
        # A Function that the user has forbidden to run twice gets no further trials.
        is_free = verdict(qualified_name(invocation.function)) is not False
        is_flat = not any(isinstance(item, Wrapper) for item in invocation.template)
        outline = invocation.arguments(fakes) if is_flat else ()
        if chunker is None or not is_free or (head := find_head(outline)) is None:
            return invocation
        self.has_head = True
        most, limits = chunker.most_rows(head), replace(head, rows=0)
        # Free memory wavers, so only a fall by more than half calls for another graph.
        self.conditions[limits] = lambda: 2 * chunker.most_rows(limits) >= most
        if not free_unbacked_symbols(head.rows) and head.rows <= most:  # Dynamo guards this.
            if type(head.rows) is int:
                rows = head.rows
                self.conditions[limits] = lambda: chunker.most_rows(limits) >= rows
            return invocation

        @contextlib.contextmanager
        def real_arguments() -> Iterator[tuple[Any, ...]]:
            with real_execution(self.generators):
                operands = self.real_values(tx, nodes, is_trial=True)
                with Precision.current().applied():
                    yield invocation.arguments(operands)

        function = chunker.chunked(invocation.function, head, outline, real_arguments)
        return replace(invocation, function=function)

    def _record(
        self, tx: Any, invocation: Invocation, nodes: list[Any], fakes: list[Any]
    ) -> Record:
        """Runs the Function once for each kind of call, so usually in the first layer alone."""
        name = qualified_name(invocation.function)
        self.verdicts[name] = verdict(name)
        ranks = [(f.dtype, f.device, f.dim()) if torch.is_tensor(f) else "number" for f in fakes]
        kind = repr((name, id(invocation.function), invocation.template, invocation.requires_grad,
                     ranks, Precision.current()))  # fmt: skip
        key = kind + repr([_sizes(fake) for fake in fakes])
        draws = bool(_generators_of(invocation))
        if key not in self._records:
            with real_execution(self.generators):
                operands = self.real_values(tx, nodes, is_trial=True)
                with Precision.current().applied(), _NoCollectives(tx, name):
                    self._records[key] = record(
                        invocation,
                        operands,
                        list(self.module.buffers()),
                        self.size_runs.setdefault(kind, []),
                        check_repeat=self.verdicts[name] is None and not draws,
                        may_run_again=self.verdicts[name] is not False and not draws,
                    )
        return self._records[key]


class _Draw(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, op: Any, names: tuple[str, ...], *values: Any) -> Any:
        count = len(values) - len(names)
        return op(*values[:count], **dict(zip(names, values[count:], strict=True)))


class _NoCollectives(TorchDispatchMode):
    """Ranks capture at different times, so a trial run must not talk to the others."""

    def __init__(self, tx: Any, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tx, self._name = tx, name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if C.is_collective(str(func)):
            raise refusal(self._tx, f"{self._name} communicates with other processes")
        return func(*args, **(kwargs or {}))


def _check_unwritten(tx: Any, surroundings: Surroundings) -> None:
    """Dynamo makes the model's changes to Python state only after the graph."""
    effects = tx.output.side_effects
    written = {
        name
        for owner, names in effects.store_attr_mutations.items()
        if owner.source is not None
        for name in names
    }
    places = surroundings.places()
    known = [effects[item] for item in (*surroundings.containers, *(o for o, _ in places))
             if item in effects]  # fmt: skip
    is_named = any(name in written and not hasattr(owner, "__dict__") for owner, name in places)
    if is_named or any(is_modified(tx, item) for item in known):
        raise refusal(tx, "an autograd.Function may read Python state that this call has changed")


def _sizes(fake: Any) -> Any:
    """The sizes and strides, in which all data-dependent sizes look alike."""
    if isinstance(fake, torch.Tensor):
        return [_sizes(size) for size in (*fake.shape, *fake.stride())]
    return "?" if free_unbacked_symbols(fake) else fake


def _template(tx: Any, argument: Any, operands: list[Any]) -> Any:
    """Replaces tensors and numbers by Operands, which it appends to `operands`."""
    argument = argument.realize()
    if isinstance(argument, variables.TensorVariable) and is_wrapper(_fake_of(argument)):
        return _wrapper_template(tx, argument, operands)
    if isinstance(argument, (variables.TensorVariable, SymNodeVariable)):
        operands.append(argument)
        return Operand(len(operands) - 1)
    if type(argument) is variables.ListVariable and (found := _list_of_the_model(tx, argument)):
        return found
    if type(argument) in (variables.TupleVariable, variables.ListVariable):
        return argument.python_type()(_template(tx, item, operands) for item in argument.items)
    if isinstance(argument, variables.lists.SizeVariable) and not argument.is_python_constant():
        return tuple(_template(tx, item, operands) for item in argument.items)
    if argument.is_python_constant() and not isinstance(
        argument, variables.UserDefinedObjectVariable
    ):
        constant = argument.as_python_constant()
        if type(constant) is not int:
            return constant
        operands.append(constant)  # A result's size may follow it.
        return Operand(len(operands) - 1)
    if argument.source and hasattr(argument, "value") and not is_modified(tx, argument):
        install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
        return Shared(argument.value)
    raise refusal(tx, "an autograd.Function takes an object that this call has made or changed")


def _fake_of(tensor: Any) -> Any:
    return tensor.as_proxy().node.meta["example_value"]


def _wrapper_template(tx: Any, argument: Any, operands: list[Any]) -> Any:
    """The operands are the tensors that it wraps, and each run gets a new subclass around them."""
    fake, label = _fake_of(argument), "an argument of an autograd.Function"
    check_flattens(fake, label)
    if argument.source is None:  # A ctx that saves it keeps its tensors, unknown to the plan.
        raise refusal(tx, f"{label} is a {type(fake).__name__} that this call has made")

    def operand(_: Any, path: tuple[str, ...]) -> Any:
        part = argument
        for name in path:
            proxy = tx.output.create_proxy("call_function", getattr, (part.as_proxy(), name), {})
            part = wrap_fx_proxy(tx, proxy)
        return _template(tx, part, operands)

    return outline(fake, operand)


def _list_of_the_model(tx: Any, argument: Any) -> Shared | None:
    """A Function may keep such a list, and read it again in backward."""
    source = argument.source
    if (
        not source
        or source.name.startswith(("L['args']", "L['kwargs']"))
        or is_modified(tx, argument)
    ):
        return None
    found = eval(
        source.name,
        {"L": tx.output.local_scope, "G": tx.output.global_scope, **closure_vars()},
    )
    if any(isinstance(item, torch.Tensor) for item in found):
        return None
    install_guard(source.make_guard(GuardBuilder.ID_MATCH))
    return Shared(found)


def _generators_of(invocation: Invocation) -> list[torch.Generator]:
    given = [item.value for item in invocation.template if isinstance(item, Shared)]
    held = [value for item in invocation.objects for value in vars(item).values()]
    return [item for item in (*given, *held) if isinstance(item, torch.Generator)]


def _with_keywords(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """As Function.apply does, fills in defaults for a Function with a setup_context."""
    takes_context = function.setup_context is torch.autograd.Function.setup_context
    if takes_context and not kwargs:
        return args
    bound = inspect.signature(function.forward).bind(*[None] * takes_context, *args, **kwargs)
    if not takes_context:
        bound.apply_defaults()
    return bound.args[takes_context:]


def _constant_result(tx: Any, site: FunctionSite, result: Any) -> Any:
    if not variables.ConstantVariable.is_literal(result):
        raise refusal(tx, f"{site.name} returns a {type(result).__name__}")
    return variables.ConstantVariable.create(result)
