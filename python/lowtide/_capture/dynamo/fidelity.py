"""What Dynamo is trusted to imitate. Where a model does anything else, Python runs it."""

from __future__ import annotations

import collections
import io
import random
import types
from collections.abc import Iterator
from typing import Any

from torch.nn.modules.lazy import LazyModuleMixin

from lowtide._capture.handlers import HANDLED, is_under_handler
from lowtide._capture.sources import frames_of, is_library, is_modified, is_users, refusal
from lowtide._errors import PassingRefusal
from lowtide._torch.dynamo import utils

# Dynamo's models of values from outside the call that are guarded, and whose changes are replayed.
# Each name stands for a class that ends in "Variable", and for its subclasses.
_FAITHFUL = {f"{name}Variable" for name in (
    # Data.
    "Constant", "ConstantLike", "Enum", "Tensor", "SymNode", "NumpyDType", "BaseList", "Slice",
    "ConstDict", "DictView", "MappingProxy", "BaseSet", "Sentinel", "Object", "WeakRef",
    "ContextVar", "UserDefined", "NNModule", "PythonModule", "Typing", "Exception",
    # What can be called.
    "BaseUserFunction", "WrapperUserFunction", "BaseTorch", "Builtin", "Type", "BuiltinMethod",
    "BoundBuiltinMethod",
    "MethodWrapper", "MethodDescriptor", "WrapperDescriptor", "ClassMethodDescriptor",
    "GetSetDescriptor", "MemberDescriptor", "Property", "StaticMethod", "ClassMethod", "GetAttr",
    "Lambda", "SkipFunction", "PolyfilledFunction", "FunctoolsPartial", "SysFunction", "Itertools",
    "Numpy", "TensorSubclass", "OrderedSetClass", "TorchHigherOrderOperator",
    # What Lowtide steps into.
    "AutogradFunction", "Debugging", "LoggingLogger",
    # PyTorch's own state.
    "ContextWrapping", "SDPAParams", "DispatchKeySet", "FuncTorchInterpreter", "Distributed",
    "TorchScriptObject", "CustomClassObject", "OpaqueObjectClass", "CustomClass",
)} | {"LazyVariableTracker"}  # fmt: skip
_NUMPY_CALLS = (
    utils.numpy_to_tensor_wrapper,
    utils.numpy_method_wrapper,
    utils.numpy_operator_wrapper,
)


def wrap_value(original: Any, builder: Any, value: Any) -> Any:
    """Stands in for Dynamo's maker of models of the values that a call finds."""
    tx, kind = builder.tx, type(value)
    owner = value.__self__ if kind in (types.MethodType, types.BuiltinMethodType) else None
    if value is random.Random or any(issubclass(k, random.Random) for k in (kind, type(owner))):
        raise refusal(tx, "it draws from Python's random generator")
    if _is_opaque_iterator(kind):
        raise refusal(tx, f"it uses a {kind.__name__} that outlives the call")
    if issubclass(kind, LazyModuleMixin) and "_initialize_hook" in vars(value):
        raise refusal(tx, f"a {kind.__name__} has yet to make its weights", PassingRefusal)
    variable = original(builder, value)
    # Older releases forget a deque's limit.
    if kind is collections.deque and variable.maxlen.as_python_constant() != value.maxlen:
        raise refusal(tx, "it uses a deque with a limit")
    is_token = kind is object
    if not is_token and _FAITHFUL.isdisjoint(base.__name__ for base in type(variable).__mro__):
        raise refusal(tx, f"it uses a {kind.__name__}, which capture cannot follow")
    return variable


def _is_opaque_iterator(kind: type) -> bool:
    """Its position is not in an attribute."""
    is_native = not isinstance(getattr(kind, "__next__", None), types.FunctionType)
    return issubclass(kind, Iterator) and is_native and not issubclass(kind, io.IOBase)


def refuse_escaping_generator(_: Any, __: Any, codegen: Any) -> None:
    """Dynamo would run the rest of its body at once."""
    raise refusal(codegen.tx, "a generator that it makes outlives the call")


def create_node(original: Any, tracer: Any, kind: str, target: Any, *args: Any, **kw: Any) -> Any:
    tx = tracer.output_graph.current_tx
    node = original(tracer, kind, target, *args, **kw)
    if kind != "call_function":
        pass
    elif isinstance(target, _NUMPY_CALLS):
        # PyTorch's imitation of NumPy sums and promotes differently. Scalars are spared that.
        if any(getattr(item.meta.get("example_value"), "ndim", 0) for item in node.all_input_nodes):
            raise refusal(tx, "it computes with NumPy arrays")
    elif isinstance(target, (types.FunctionType, type)) and not is_library(target.__module__):
        raise refusal(tx, f"{target.__name__} is marked to be put into a graph unread")
    node.meta[HANDLED] = is_under_handler(tx)
    return node


def check_constant_result(function: Any, tx: Any) -> None:
    if function.is_constant and not is_library(function.get_function().__module__):
        raise refusal(tx, f"{function.get_name()} is marked to be run only at capture")


def check_set_order(original: Any, variable: Any, tx: Any, *args: Any, **kwargs: Any) -> Any:
    """Dynamo goes through a set in the order of its making, and Python in that of its hashes."""
    is_ordered = args[:1] in ((), ("pop",), ("__iter__",))  # Or it is another method's name.
    if is_ordered and len(variable.items) > 1:
        is_as_found = variable.source and not args and not is_modified(tx, variable)
        callers = (f for f in frames_of(tx) if "polyfills" not in f.f_code.co_filename)
        if not is_as_found and is_users(next(callers, tx)):
            raise refusal(tx, "it depends on the order of a set")
    return original(variable, tx, *args, **kwargs)
