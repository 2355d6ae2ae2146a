"""The places where capture steps into Dynamo, so that a model stays one graph on eager's path.

The changes last for one capture, during which Dynamo's lock keeps every other compilation out.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.variables import misc
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from lowtide._capture.evaluate import evaluate, expect_branch, real_execution
from lowtide._capture.function_site import FunctionSite
from lowtide._capture.sources import user_location
from lowtide._errors import CaptureError
from lowtide._python_ops.invocation import Invocation, Operand
from lowtide._python_ops.record import Record, TensorKind, record
from lowtide._python_ops.registry import qualified_name, verdict
from lowtide._state import Precision

_BRANCHES = [
    code
    for name, code in dis.opmap.items()
    if name == "UNARY_NOT" or ("JUMP" in name and ("IF_TRUE" in name or "IF_FALSE" in name))
]
_LOG_METHODS = {"debug", "info", "warning", "warn", "error", "exception", "critical", "log"}


@dataclass
class Intercepts:
    """For one capture of `module`."""

    module: torch.nn.Module
    # The sizes that each kind of Function call has been seen to give; it outlives the capture.
    size_runs: dict[str, list[Any]]
    precision: Precision = field(default_factory=Precision.current)
    verdicts: dict[str, bool | None] = field(default_factory=dict)  # By Function, as they were.
    branches: int = 0
    _records: dict[str, Record] = field(default_factory=dict)
    _messages: dict[str, Any] = field(default_factory=dict)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def replace(owner: Any, name: str, method: Any) -> None:
                original = getattr(owner, name)
                stack.enter_context(
                    mock.patch.object(owner, name, lambda *a, **k: method(original, *a, **k))
                )

            replace(misc.AutogradFunctionVariable, "call_apply", self._apply_function)
            replace(misc.LoggingLoggerVariable, "call_method", self._log)
            replace(misc.DebuggingVariable, "call_function", _print_after_the_graph)
            replace(CheckpointHigherOrderVariable, "call_function", _call_without_checkpoint)
            replace(variables.TensorVariable, "method_requires_grad_", _require_gradient)
            replace(variables.UserFunctionVariable, "call_function", self._call_function)
            base = symbolic_convert.InstructionTranslatorBase
            for translator in base.__subclasses__():
                table = list(translator.dispatch_table)
                for code in _BRANCHES:
                    table[code] = self._branching(table[code])
                stack.enter_context(mock.patch.object(translator, "dispatch_table", table))
            yield

    def emit_messages(self) -> None:
        """Logs what the model logged while it was captured."""
        for method, arguments in self._messages.values():
            method(*arguments)

    def _log(self, original: Any, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name.partition("_")[0] not in _LOG_METHODS:
            return original(logger, tx, name, args, kwargs)
        if all(argument.is_python_constant() for argument in args):
            arguments = [argument.as_python_constant() for argument in args]
            self._messages[repr(arguments)] = getattr(logger.value, name), arguments
        return variables.ConstantVariable.create(None)

    def _call_function(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        # Transformers builds a full attention mask when it believes that it is being traced, since
        # it cannot then look at the padding. Here it can, and so makes eager's attention call.
        caller = tx.f_globals.get("__name__")
        if caller == "transformers.masking_utils" and function.get_name() == "is_tracing":
            return variables.ConstantVariable.create(False)
        return original(function, tx, args, kwargs)

    def _branching(self, original: Any) -> Any:
        def handler(tx: Any, instruction: Any) -> Any:
            condition = tx.stack[-1].realize()
            if _depends_on_data(condition, keeps_value="OR_POP" in instruction.opname):
                tx.stack[-1] = variables.ConstantVariable.create(self._follow(tx, condition))
            return original(tx, instruction)

        return handler

    def _follow(self, tx: Any, condition: Any) -> bool:
        """Takes the branch that the real inputs take, and has the runtime check it on each call."""
        proxy = condition.as_proxy()
        with real_execution():
            taken = bool(self._real_values(tx, [proxy.node])[0])
        tx.output.create_proxy("call_function", expect_branch, (proxy, taken), {})
        self.branches += 1
        return taken

    def _real_values(self, tx: Any, nodes: list[Any]) -> list[Any]:
        if tx.output.current_tracer.parent is not None:
            raise _refusal(tx, "a higher-order op looks at data or calls an autograd.Function")
        return evaluate(tx.output, nodes, self.precision)

    def _apply_function(self, _: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = variable.fn_cls
        operands: list[Any] = []
        template = tuple(_template(tx, item, operands) for item in args)
        template = _with_keywords(function, template, {
            name: _template(tx, item, operands) for name, item in kwargs.items()
        })  # fmt: skip
        proxies = [item if isinstance(item, int) else item.as_proxy() for item in operands]
        nodes = [getattr(item, "node", item) for item in proxies]
        fakes = [item if isinstance(item, int) else item.meta["example_value"] for item in nodes]
        requires_grad = tuple(getattr(fake, "requires_grad", False) for fake in fakes)
        invocation = Invocation(function, template, requires_grad)

        made = self._record(tx, invocation, nodes, fakes)
        site = FunctionSite(invocation, made, fakes)
        call = wrap_fx_proxy(tx, tx.output.create_proxy("call_function", site, tuple(proxies), {}))
        tensors = iter(call.items)
        results = [
            next(tensors) if isinstance(item, TensorKind) else _constant_result(tx, site, item)
            for item in made.results
        ]
        return variables.TupleVariable(results) if made.is_tuple else results[0]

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
        if key not in self._records:
            with real_execution():
                operands = self._real_values(tx, nodes)
                with Precision.current().applied(), _NoCollectives(tx, name):
                    self._records[key] = record(
                        invocation,
                        operands,
                        list(self.module.buffers()),
                        self.size_runs.setdefault(kind, []),
                        check_repeat=self.verdicts[name] is None,
                    )
        return self._records[key]


class _NoCollectives(TorchDispatchMode):
    """Ranks capture at different times, so a trial run must not talk to the others."""

    def __init__(self, tx: Any, name: str) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tx, self._name = tx, name

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in func.namespace:
            raise _refusal(self._tx, f"{self._name} communicates with other processes")
        return func(*args, **(kwargs or {}))


def _print_after_the_graph(original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """Dynamo repeats print() and warnings.warn() only for the outermost frame."""
    return original(function, tx.output.root_tx, args, kwargs)


def _call_without_checkpoint(_: Any, __: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    """What to recompute is the planner's decision."""
    own = inspect.signature(torch.utils.checkpoint.checkpoint).parameters.keys() | {
        "preserve_rng_state"
    }
    passed = {name: value for name, value in kwargs.items() if name not in own}
    return args[0].call_function(tx, list(args[1:]), passed)


def _require_gradient(original: Any, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Checkpointed Hugging Face models do this to a frozen embedding's result. Nobody can read the
    gradient that it asks for, unless the tensor leaves the graph, so it is left out."""
    translator = symbolic_convert.InstructionTranslator.current_tx().output.current_tx
    if translator.f_code.co_name == "make_inputs_require_grads" and tensor.source is None:
        return tensor
    return original(tensor, *args, **kwargs)


def _refusal(tx: Any, reason: str) -> CaptureError:
    frames = [*torch._guards.TracingContext.extract_stack(), tx.frame_summary()]
    return CaptureError(f"{reason} ({user_location((f.filename, f.lineno) for f in frames)})")


def _depends_on_data(condition: Any, keeps_value: bool) -> bool:
    if isinstance(condition, variables.TensorVariable):
        return not keeps_value or condition.dtype == torch.bool
    if isinstance(condition, variables.SymNodeVariable):
        is_truth = isinstance(condition.sym_num, torch.SymBool)
        return bool(free_unbacked_symbols(condition.sym_num)) and (is_truth or not keeps_value)
    return False


def _sizes(fake: Any) -> Any:
    """The sizes and strides, in which all data-dependent sizes look alike."""
    if isinstance(fake, torch.Tensor):
        return [_sizes(size) for size in (*fake.shape, *fake.stride())]
    return "?" if free_unbacked_symbols(fake) else fake


def _template(tx: Any, argument: Any, operands: list[Any]) -> Any:
    """Replaces tensors and numbers by Operands, which it appends to `operands`."""
    argument = argument.realize()
    if isinstance(argument, (variables.TensorVariable, variables.SymNodeVariable)):
        operands.append(argument)
        return Operand(len(operands) - 1)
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
    if (
        argument.source
        and hasattr(argument, "value")
        and not tx.output.side_effects.is_modified(argument)
    ):
        install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
        return argument.value
    raise _refusal(tx, "an autograd.Function takes an object that this call has made or changed")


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
        raise _refusal(tx, f"{site.name} returns a {type(result).__name__}")
    return variables.ConstantVariable.create(result)
