"""What Dynamo has read of a layer, as a function that reads the same of another layer.

Dynamo's guards cover the layer that it traced. Another layer takes the same path through the Python
for as long as those reads give the same for both. An object of a kind that is not known here must
be the very same object.
"""

from __future__ import annotations

import collections
import functools
import types
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, cast

import torch

from lowtide._capture.remote_weights import may_move
from lowtide._subclasses import is_wrapper
from lowtide._torch.dispatch import dispatch_keys
from lowtide._torch.dynamo import (
    SymNodeVariable,
    UnspecializedPythonVariable,
    closure_vars,
    variables,
)

_PRIMITIVES = {
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size),
}
_SEQUENCES = (list, tuple, set, frozenset)
_MAPPINGS = (dict, collections.OrderedDict)
# The guards that the summaries below imply. Any other is taken for a test of identity.
_COVERED = {
    "TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_CONTAINS", "DICT_NOT_CONTAINS",
    "SET_CONTAINS", "SET_NOT_CONTAINS", "HASATTR", "NOT_PRESENT_IN_GENERIC_DICT", "NOT_NONE_MATCH",
    "EMPTY_NN_MODULE_HOOKS_DICT", "TENSOR_MATCH", "TENSOR_SUBCLASS_METADATA_MATCH",
    "DUPLICATE_INPUT", "CLOSURE_MATCH",
}  # fmt: skip
_HEAP_TYPE = 1 << 9  # Py_TPFLAGS_HEAPTYPE.
_BY_VALUE = {"CONSTANT_MATCH", "EQUALS_MATCH"}
_HOOKS = ("._forward_hooks", "._forward_pre_hooks")  # Their keys are handles, and mean nothing.
_ALL_HOOKS = ("_hooks", "_hooks_with_kwargs")


class Unrepeatable(Exception):
    """This layer is traced like any other code."""


def is_a(variable: Any, kind: Any) -> bool:
    """`isinstance` would have Dynamo read a variable that it has left unread so far."""
    return issubclass(type(variable), kind)


def _identity(value: Any) -> tuple[int, Any]:
    """While the object is held, no other takes its id."""
    return id(value), value


def literal(value: Any, other: Callable[[Any], Any] = _identity) -> Any:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0. `other` stands for what is not plain data."""
    kind = type(value)
    if kind in _PRIMITIVES:
        return repr(value)
    if kind in _SEQUENCES:
        inner = other if kind in (list, tuple) else _identity
        return kind, *[literal(item, inner) for item in value]
    return other(value)


def _tensor(tensor: Any) -> tuple[Any, ...]:
    return (
        type(tensor),
        tensor.dtype,
        None if may_move(tensor) else (tensor.device, dispatch_keys(tensor)),
        tensor.shape,
        tensor.stride(),
        tensor.requires_grad,
        tensor.is_leaf,
        [name for name in vars(tensor) if not name.startswith("_dynamo")],
        tensor.__tensor_flatten__() if is_wrapper(tensor) else None,
    )


def _function(function: types.FunctionType) -> tuple[Any, ...]:
    keywords = function.__kwdefaults__ or {}
    defaults = literal((function.__defaults__, *keywords, *keywords.values()))
    closure = id(function) if function.__closure__ else None
    return id(function.__code__), id(function.__globals__), defaults, closure, *vars(function)


def chain(source: Any) -> Iterator[Any]:
    """A source, and those that it is reached through."""
    while source is not None:
        yield source
        source = getattr(source, "base", None)


def lies_under(source: Any, name: str) -> bool:
    return name in source.name and any(link.name == name for link in chain(source))


def compiled(parameter: str, lines: Iterable[str]) -> Callable[[Any], Any]:
    """A function from lines of Python that use the names of Dynamo's sources."""
    scope = {**closure_vars(), "_tensor": _tensor, "_function": _function, "literal": literal}
    scope["_END"] = object()  # Of a list of keys.
    exec("\n ".join([f"def read({parameter}):", *lines]), scope)
    return cast(Callable[[Any], Any], scope.pop("read"))


@dataclass
class _Read:
    source: Any
    guards: list[Any] = field(default_factory=list)
    variable: Any = None
    name: str = ""  # Of its local in the generated code. Empty if its base's summary settles it.
    value: Any = None
    is_settled: bool = False  # Its summary settles whatever is read through it.


class Reads:
    """`built` has the variable that Dynamo made of each source. Guards tell of the others."""

    def __init__(self, layer: Any, built: Iterable[tuple[Any, Any]], guards: Iterable[Any]) -> None:
        self._root = root = layer.source.name
        self._reads = {root: _Read(layer.source, variable=layer, name="v0", value=layer.value)}
        for source, variable in built:
            if lies_under(source, root):
                self._read(source).variable = variable.unwrap()
        for guard in guards:
            if lies_under(guard.originating_source, root):
                self._read(guard.originating_source).guards.append(guard)
        self._lines: list[str] = []
        self._summaries: list[str] = []
        self._objects: dict[int, _Read] = {}  # Those that each layer may have its own of.
        self._scope = dict(closure_vars())
        for read in self._reads.values():
            self._add(read)
        objects = ", ".join(read.name for read in self._objects.values())
        both = compiled("v0", [*self._lines, f"return [{', '.join(self._summaries)}], [{objects}]"])
        self.of: Callable[[Any], tuple[list[Any], list[Any]]] = both  # A summary, and the objects.
        self.names = list(self._reads)

    def _read(self, source: Any) -> _Read:
        if source.name not in self._reads:
            self._read(source.base)
            self._reads.setdefault(source.name, _Read(source))
        return self._reads[source.name]

    def _add(self, read: _Read) -> None:
        if not read.name and not self._evaluate(read):
            read.is_settled = True
            return
        name, value = read.name, read.value
        if is_a(read.variable, (SymNodeVariable, UnspecializedPythonVariable)):
            raise Unrepeatable
        for guard in read.guards:
            if guard.create_fn_name() == "HASATTR" and hasattr(guard.create_fn, "keywords"):
                self._summaries.append(f"hasattr({name}, {guard.create_fn.keywords['attr']!r})")
        if type(value) in _PRIMITIVES:
            summary = f"repr({name})"
        elif (first := self._objects.get(id(value))) and type(value) is not tuple:
            summary = f"{name} is {first.name}"
            if not self._has_own(read):
                summary += f", {self._whole(read)}"
        elif summary := self._structure(read):
            self._objects.setdefault(id(value), read)
        else:
            summary, read.is_settled = self._whole(read), True
        self._summaries.append(summary)

    def _evaluate(self, read: _Read) -> bool:
        source = read.source
        base = self._reads[next(s.name for s in chain(source) if s.name != source.name)]
        if base.is_settled:
            return False
        expression = source.name.replace(base.source.name, base.name or "?")
        member = getattr(source, "member", None)
        try:
            read.value = eval(expression, self._scope, {base.name: base.value})
        except Exception as error:
            if not (isinstance(error, AttributeError) and member):
                raise Unrepeatable from error
            self._summaries.append(f"hasattr({base.name}, {member!r})")
            return False
        is_method = type(read.value) in (types.MethodType, types.BuiltinMethodType)
        is_inherited = member and member not in getattr(base.value, "__dict__", ())
        if is_method and is_inherited and read.value.__self__ is base.value:
            return False
        read.name = f"v{len(self._lines) + 1}"
        self._lines.append(f"{read.name} = {expression}")
        return True

    def _has_own(self, read: _Read) -> bool:
        """Dynamo has looked only at its parts, and at those through this layer."""
        source = getattr(read.variable, "source", None)
        is_found_elsewhere = source is not None and not lies_under(source, self._root)
        return not is_found_elsewhere and all(g.create_fn_name() in _COVERED for g in read.guards)

    def _whole(self, read: _Read) -> str:
        is_by_value = all(g.create_fn_name() in _COVERED | _BY_VALUE for g in read.guards)
        source = getattr(read.variable, "source", None)
        is_local = source is None or lies_under(source, self._root)
        is_data = type(read.value) in (tuple, frozenset) or (is_by_value and is_local)
        return f"literal({read.name})" if is_data else f"id({read.name}), {read.name}"

    def _structure(self, read: _Read) -> str:
        name, value, kind = read.name, read.value, type(read.value)
        if not self._has_own(read):
            return ""
        if isinstance(value, torch.Tensor):
            return f"_tensor({name})"
        if kind in _MAPPINGS and read.source.name.endswith(_HOOKS if value else _ALL_HOOKS):
            return f"len({name})"
        if kind in _MAPPINGS:
            return f"type({name}), *{name}, _END"
        if kind in _SEQUENCES:
            return f"literal({name}, type)"
        if kind is types.FunctionType:
            return f"_function({name})"
        if kind is types.MethodType and (owner := self._objects.get(id(value.__self__))):
            return f"id({name}.__func__), {name}.__self__ is {owner.name}"
        if kind is functools.partial and read.variable is not None:
            return f"type({name}), len({name}.args), [*{name}.keywords], [*vars({name})]"
        is_plain = (
            type(read.variable) is variables.UserDefinedObjectVariable
            and hasattr(value, "__dict__")
            and all(map(_is_written_in_python, kind.__mro__))
        )
        if is_plain or isinstance(value, torch.nn.Module):
            return f"type({name}), *{name}.__dict__, _END"
        return ""


def _is_written_in_python(kind: type) -> bool:
    """It adds no state to its objects but their `__dict__`."""
    return kind is object or bool(kind.__flags__ & _HEAP_TYPE and "__slots__" not in vars(kind))
