"""The places where capture steps into Dynamo, so that a model stays one graph on eager's path.

The changes last for one capture, during which Dynamo's lock keeps every other compilation out.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._dynamo import output_graph, side_effects, symbolic_convert, variables
from torch._dynamo.variables import builder, functions, misc
from torch._dynamo.variables.builder import wrap_fx_proxy
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from lowtide._capture.dynamo import fidelity
from lowtide._capture.dynamo import unguarded
from lowtide._capture.remote_weights import fake_at_home
from lowtide._capture.dynamo.cached_calls import CachedCalls
from lowtide._capture.dynamo.evaluate import real_execution
from lowtide._capture.dynamo.function_calls import FunctionCalls
from lowtide._capture.layers.calls import EqualLayers
from lowtide._capture.markers import batch_norm, expect_branch
from lowtide._capture.dynamo.messages import Messages
from lowtide._capture.sources import is_library, refusal
from lowtide._errors import CaptureError, SegmentEdge

_BRANCHES = [
    code
    for name, code in dis.opmap.items()
    if name == "UNARY_NOT" or ("JUMP" in name and ("IF_TRUE" in name or "IF_FALSE" in name))
]
_EAGER_PATHS = ("transformers.masking_utils", "transformers.models.")
_TRACING_TESTS = ("is_tracing", "is_torchdynamo_compiling", "is_torchdynamo_exporting")
_COMPILING_TESTS = (
    torch.compiler.is_compiling,
    torch.compiler.is_dynamo_compiling,
    torch.compiler.is_exporting,
    torch._dynamo.external_utils.is_compiling,
    torch._utils.is_compiling,
)


class Intercepts:
    """For one capture of `module`."""

    def __init__(
        self,
        module: torch.nn.Module,
        size_runs: dict[str, list[Any]],
        is_edge: Callable[[torch.nn.Module], bool] | None,
    ) -> None:
        self.module, self._is_edge = module, is_edge
        self.functions = FunctionCalls(module, size_runs)
        self.conditions: dict[Any, Callable[[], bool]] = {}  # Beside Dynamo's guards.
        self._unguarded = unguarded.Assumptions(self.conditions)
        self._messages = Messages()
        self._cached = CachedCalls(self.conditions)
        self._layers = EqualLayers(module, self.functions)
        self._fake_modes: set[Any] = set()
        self.refusal: CaptureError | None = None

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:

            def replace(owner: Any, name: str, method: Any) -> None:
                original = getattr(owner, name)

                def replacement(*args: Any, **kwargs: Any) -> Any:
                    try:
                        return method(original, *args, **kwargs)
                    except CaptureError as error:
                        self._note(error)
                        raise

                stack.enter_context(mock.patch.object(owner, name, replacement))

            replace(builder.VariableBuilder, "_wrap", self._wrap)
            replace(output_graph.SubgraphTracer, "create_node", fidelity.create_node)
            generator = functions.LocalGeneratorObjectVariable
            replace(generator, "reconstruct", fidelity.refuse_escaping_generator)
            lineage = vars(variables)["SetVariable"].__mro__
            sets = [kind for kind in lineage if "Set" in kind.__name__][-1]
            for name in {"unpack_var_sequence", "tp_iter_impl", "call_method"} & {*dir(sets)}:
                replace(sets, name, fidelity.check_set_order)
            if torch.__version__ < "2.16":
                lookup = "getitem_const_raise_exception_if_absent"
                replace(variables.ConstDictVariable, lookup, unguarded.guard_lookup)
            replace(side_effects.SideEffects, "check_allowed_side_effect", self._change)
            replace(functions.WrapperUserFunctionVariable, "call_function", self._cached.call)
            replace(misc.AutogradFunctionVariable, "call_apply", self.functions.apply)
            replace(misc.LoggingLoggerVariable, "call_method", self._call_logger)
            replace(misc.DebuggingVariable, "call_function", self._messages.call_function)
            replace(CheckpointHigherOrderVariable, "call_function", _call_without_checkpoint)
            replace(variables.TorchInGraphFunctionVariable, "call_function", self._call_torch)
            replace(variables.UserFunctionVariable, "call_function", self._call_function)
            replace(builder, "wrap_to_fake_tensor_and_record", self._make_fake)
            replace(variables.UnspecializedNNModuleVariable, "call_function", self._call_module)
            replace(builder.VariableBuilder, "__call__", self._layers.build)
            replace(side_effects.SideEffects, "store_attr", self._layers.store_attribute)
            replace(side_effects.SideEffects, "load_attr", self._layers.load_attribute)
            replace(variables.UserMethodVariable, "call_function", self._layers.call_method)
            stack.callback(self._layers.forget)
            stack.callback(self._release_fakes)
            base = symbolic_convert.InstructionTranslatorBase
            for translator in base.__subclasses__():
                table = list(translator.dispatch_table)
                for code in _BRANCHES:
                    table[code] = self._branching(table[code])
                for code in (dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_ATTR"]):
                    table[code] = functools.partial(self._unguarded.load_name, table[code])
                stack.enter_context(mock.patch.object(translator, "dispatch_table", table))
            yield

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

    def _note(self, error: CaptureError) -> None:
        if self.refusal is None:  # A copy, since Dynamo adds its advice to the message.
            self.refusal = error.copy()
            self.refusal.__cause__ = error.__cause__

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
        # Transformers takes other paths when it believes that it is being traced, such as a full
        # attention mask, since it cannot then look at data. Here it can, and so takes eager's.
        caller = tx.f_globals.get("__name__", "")
        home = function.get_function().__module__
        takes_eager_path = caller.startswith(_EAGER_PATHS) or not _is_installed(tx)
        if takes_eager_path and function.get_name() in _TRACING_TESTS and is_library(home):
            return variables.ConstantVariable.create(False)
        # It installs the hooks that collect hidden states on first use, under a lock.
        if function.get_name() == "maybe_install_capturing_hooks" and caller.startswith(
            "transformers."
        ):
            function.get_function()(args[0].value)
            return variables.ConstantVariable.create(None)
        # This hook exists so that reentrant checkpoints reach adapters behind a frozen embedding.
        if function.get_name() == "make_inputs_require_grads" and is_library(home):
            return variables.ConstantVariable.create(None)
        fidelity.check_constant_result(function, tx)
        return original(function, tx, args, kwargs)

    def _call_module(self, original: Any, module: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if self._is_edge is not None and self._is_edge(module.value):
            raise refusal(tx, "a segment ends here", SegmentEdge)
        return self._layers.call(original, module, tx, args, kwargs)

    def _call_torch(self, original: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value in _COMPILING_TESTS and not _is_installed(tx):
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


def _depends_on_data(condition: Any, keeps_value: bool) -> bool:
    if isinstance(condition, variables.TensorVariable):
        return not keeps_value or condition.dtype == torch.bool
    if isinstance(condition, SymNodeVariable):
        is_truth = isinstance(condition.sym_num, torch.SymBool)
        return bool(free_unbacked_symbols(condition.sym_num)) and (is_truth or not keeps_value)
    return False
