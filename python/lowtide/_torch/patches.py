"""Every function of PyTorch's that Lowtide replaces for a while, under a name for its purpose.

A release that no longer calls one would leave its patch without effect, so each has a test.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import torch
from torch._dynamo import guards, output_graph, pgo, side_effects, symbolic_convert, variables
from torch._dynamo.variables import builder, functions, higher_order_ops, misc
from torch._guards import Guard

# It takes the function that it stands in for, and then that function's arguments.
Replacement = Callable[..., Any]

_SETS = [kind for kind in vars(variables)["SetVariable"].__mro__ if "Set" in kind.__name__][-1]
_SET_READS = sorted({"unpack_var_sequence", "tp_iter_impl", "call_method"} & {*dir(_SETS)})
# Later releases guard a missing key themselves.
_UNGUARDED_LOOKUPS = ["getitem_const_raise_exception_if_absent"] * (torch.__version__ < "2.16")

FUNCTIONS: dict[str, tuple[Any, ...]] = {  # The owner, and the names of its members.
    "build_variable": (builder.VariableBuilder, "__call__"),
    "wrap_value": (builder.VariableBuilder, "_wrap"),
    "make_fake": (builder, "wrap_to_fake_tensor_and_record"),
    "create_node": (output_graph.SubgraphTracer, "create_node"),
    "change_object": (side_effects.SideEffects, "check_allowed_side_effect"),
    "store_attribute": (side_effects.SideEffects, "store_attr"),
    "load_attribute": (side_effects.SideEffects, "load_attr"),
    "return_generator": (functions.LocalGeneratorObjectVariable, "reconstruct"),
    "read_set": (_SETS, *_SET_READS),
    "look_up_key": (variables.ConstDictVariable, *_UNGUARDED_LOOKUPS),
    "call_module": (variables.UnspecializedNNModuleVariable, "call_function"),
    "call_function": (variables.UserFunctionVariable, "call_function"),
    "call_method": (variables.UserMethodVariable, "call_function"),
    "call_torch": (variables.TorchInGraphFunctionVariable, "call_function"),
    "call_builtin": (variables.BuiltinVariable, "call_function"),
    "call_cached": (functions.WrapperUserFunctionVariable, "call_function"),
    "call_logger": (misc.LoggingLoggerVariable, "call_method"),
    "call_print": (misc.DebuggingVariable, "call_function"),
    "call_checkpoint": (higher_order_ops.CheckpointHigherOrderVariable, "call_function"),
    "apply_autograd_function": (misc.AutogradFunctionVariable, "call_apply"),
    "note_size": (pgo, "update_automatic_dynamic"),
    "guard_identity": (guards.CheckFunctionManager, "id_ref"),
    "create_guard": (Guard, "create"),
    "apply_function": (torch.autograd.Function, "apply"),
    "disable_pack_hooks": (torch.autograd.graph, "disable_saved_tensors_hooks"),
}
# The handlers of bytecodes.
INSTRUCTIONS: dict[str, list[int]] = {
    "branch": [
        code
        for name, code in dis.opmap.items()
        if name == "UNARY_NOT" or ("JUMP" in name and ("IF_TRUE" in name or "IF_FALSE" in name))
    ],
    "load_name": [dis.opmap["LOAD_GLOBAL"], dis.opmap["LOAD_ATTR"]],
}


@contextlib.contextmanager
def patched(replacements: Mapping[str, Replacement]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name in replacements.keys() - INSTRUCTIONS.keys():
            owner, *members = FUNCTIONS[name]
            for member in members:
                stand_in = _stand_in(replacements[name], inspect.getattr_static(owner, member))
                stack.enter_context(mock.patch.object(owner, member, stand_in))
        if handlers := replacements.keys() & INSTRUCTIONS.keys():
            for translator in symbolic_convert.InstructionTranslatorBase.__subclasses__():
                table = list(translator.dispatch_table)
                for name in handlers:
                    for code in INSTRUCTIONS[name]:
                        table[code] = functools.partial(replacements[name], table[code])
                stack.enter_context(mock.patch.object(translator, "dispatch_table", table))
        yield


def _stand_in(replacement: Replacement, original: Any) -> Any:
    """A partial would not bind `self`."""
    if isinstance(original, (classmethod, types.ClassMethodDescriptorType)):

        def unbound(kind: type, /, *args: Any, **kwargs: Any) -> Any:
            return original.__get__(None, kind)(*args, **kwargs)

        return classmethod(_stand_in(replacement, unbound))
    return lambda *args, **kwargs: replacement(original, *args, **kwargs)
