"""The places where capture steps into Dynamo, so that a model stays one graph on eager's path.

The changes last for one capture, during which Dynamo's lock keeps every other compilation out.
"""

from __future__ import annotations

import contextlib
import dis
import inspect
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import symbolic_convert, variables
from torch._dynamo.variables import builder, misc
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowtide._capture.away import fake_at_home
from lowtide._capture.evaluate import real_execution
from lowtide._capture.function_calls import FunctionCalls
from lowtide._capture.markers import batch_norm, expect_branch

_BRANCHES = [
    code
    for name, code in dis.opmap.items()
    if name == "UNARY_NOT" or ("JUMP" in name and ("IF_TRUE" in name or "IF_FALSE" in name))
]
_EAGER_PATHS = ("transformers.masking_utils", "transformers.models.")
_TRACING_TESTS = ("is_tracing", "is_torchdynamo_compiling", "is_torchdynamo_exporting")
_LOG_METHODS = {"debug", "info", "warning", "warn", "error", "exception", "critical", "log"}


class Intercepts:
    """For one capture of `module`."""

    def __init__(self, module: torch.nn.Module, size_runs: dict[str, list[Any]]) -> None:
        self.module = module
        self.functions = FunctionCalls(module, size_runs)
        self._messages: dict[str, Any] = {}

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def replace(owner: Any, name: str, method: Any) -> None:
                original = getattr(owner, name)
                stack.enter_context(
                    mock.patch.object(owner, name, lambda *a, **k: method(original, *a, **k))
                )

            replace(misc.AutogradFunctionVariable, "call_apply", self.functions.apply)
            replace(misc.LoggingLoggerVariable, "call_method", self._log)
            replace(misc.DebuggingVariable, "call_function", _print_after_the_graph)
            replace(CheckpointHigherOrderVariable, "call_function", _call_without_checkpoint)
            replace(variables.TorchInGraphFunctionVariable, "call_function", self._call_torch)
            replace(variables.UserFunctionVariable, "call_function", self._call_function)
            replace(builder, "wrap_to_fake_tensor_and_record", fake_at_home)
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
        # Transformers takes other paths when it believes that it is being traced, such as a full
        # attention mask, since it cannot then look at data. Here it can, and so takes eager's.
        caller = tx.f_globals.get("__name__", "")
        if caller.startswith(_EAGER_PATHS) and function.get_name() in _TRACING_TESTS:
            return variables.ConstantVariable.create(False)
        # It installs the hooks that collect hidden states on first use, under a lock.
        if function.get_name() == "maybe_install_capturing_hooks" and caller.startswith(
            "transformers."
        ):
            function.get_function()(args[0].value)
            return variables.ConstantVariable.create(None)
        # This hook exists so that reentrant checkpoints reach adapters behind a frozen embedding.
        if function.get_name() == "make_inputs_require_grads":
            return variables.ConstantVariable.create(None)
        return original(function, tx, args, kwargs)

    def _call_torch(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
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

    def _branching(self, original: Any) -> Any:
        def handler(tx: Any, instruction: Any) -> Any:
            condition = tx.stack[-1].realize()
            if _depends_on_data(condition, keeps_value="OR_POP" in instruction.opname):
                tx.stack[-1] = variables.ConstantVariable.create(self._follow(tx, condition))
            return original(tx, instruction)

        return handler

    def _follow(self, tx: Any, condition: Any) -> bool:
        """Takes the branch that the real inputs take, and has the runtime check it on each call."""
        self.functions.check_restartable(tx)
        proxy = condition.as_proxy()
        with real_execution(self.functions.generators):
            taken = bool(self.functions.real_values(tx, [proxy.node])[0])
        tx.output.create_proxy("call_function", expect_branch, (proxy, taken), {})
        return taken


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


def _depends_on_data(condition: Any, keeps_value: bool) -> bool:
    if isinstance(condition, variables.TensorVariable):
        return not keeps_value or condition.dtype == torch.bool
    if isinstance(condition, SymNodeVariable):
        is_truth = isinstance(condition.sym_num, torch.SymBool)
        return bool(free_unbacked_symbols(condition.sym_num)) and (is_truth or not keeps_value)
    return False
