"""Calls of the user's `functools.lru_cache` functions, whose bodies Dynamo would run each time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from lowtide._capture.sources import is_library, is_modified, refusal
from lowtide._errors import PassingRefusal
from lowtide._state import Precision
from lowtide._torch.dispatch import TorchDispatchMode
from lowtide._torch.dynamo import (
    GlobalSource,
    GuardBuilder,
    SymNodeVariable,
    install_guard,
    variables,
)
from lowtide._torch.fake import unset_fake_temporarily
from lowtide._torch.pytree import tree_leaves


class CachedCalls:
    """For one capture. The graph takes the cached object, for as long as the cache returns it."""

    def __init__(self, conditions: dict[Any, Callable[[], bool]]) -> None:
        self._conditions = conditions
        self._changes = 0  # To objects from outside the call, so far.

    def note_change(self, original: Any, effects: Any, item: Any) -> Any:
        self._changes += item.source is not None
        return original(effects, item)

    def call(self, original: Any, variable: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        function = variable.wrapper_obj
        if not hasattr(function, "cache_info") or is_library(function.__module__):
            return original(variable, tx, args, kwargs)
        lookup = _Lookup(
            function,
            [_key(tx, item) for item in (*variable.self_args(), *args)],
            {name: _key(tx, item) for name, item in kwargs.items()},
        )
        self._check_body(tx, function, lambda: original(variable, tx, args, kwargs))
        try:
            with unset_fake_temporarily():
                value = lookup()
        except _NeedsItsTurn:
            reason = f"{function.__name__} has yet to fill its cache"
            raise refusal(tx, reason, PassingRefusal) from None
        name = f"__cached_{len(tx.output.global_scope)}"
        tx.output.global_scope[name] = value
        self._conditions.setdefault((id(function), id(value)), lambda: lookup.gives(value))
        return variables.VariableTracker.build(tx, value, GlobalSource(name))

    def _check_body(self, tx: Any, function: Any, trace: Callable[[], Any]) -> None:
        """A body without side effects may run ahead of its turn. Its nodes are taken out again."""
        graph, messages = tx.output.graph, tx.output.root_tx.debug_locals
        known, before = set(graph.nodes), (self._changes, len(messages))
        trace()
        if before != (self._changes, len(messages)):
            raise refusal(tx, f"{function.__name__} is cached, and has side effects")
        for node in [node for node in reversed(graph.nodes) if node not in known]:
            is_number = isinstance(node.meta.get("example_value"), (torch.SymInt, torch.SymFloat))
            if node.op.startswith("call") and not node.users and not is_number:
                tx.output.remove_node(node)


def _key(tx: Any, argument: Any) -> Any:
    argument = argument.realize()
    if isinstance(argument, SymNodeVariable):
        return argument.evaluate_expr(tx.output)
    if isinstance(argument, variables.TupleVariable):
        return argument.python_type()(_key(tx, item) for item in argument.items)
    if isinstance(argument, variables.UserDefinedObjectVariable):
        if argument.source and not is_modified(tx, argument):
            install_guard(argument.source.make_guard(GuardBuilder.ID_MATCH))
            return argument.value
    elif argument.is_python_constant():
        return argument.as_python_constant()
    raise refusal(tx, f"a cached function takes a {argument.python_type_name()}")


class _NeedsItsTurn(Exception):
    """The body draws random numbers, or reads a tensor that the call may change before it."""


class _Lookup:
    def __init__(self, function: Any, args: list[Any], kwargs: dict[str, Any]) -> None:
        self._function, self._args, self._kwargs = function, args, kwargs
        self._precision, self._has_gradients = Precision.current(), torch.is_grad_enabled()

    def __call__(self) -> Any:
        with self._precision.applied(), torch.set_grad_enabled(self._has_gradients), _Sealed():
            return self._function(*self._args, **self._kwargs)

    def gives(self, value: Any) -> bool:
        try:
            return self() is value
        except _NeedsItsTurn:
            return False


class _Sealed(TorchDispatchMode):
    """Allows the ops that read only what earlier ones have made."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._made: set[int] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        read = _storages((args, kwargs)) if func is not torch.ops.aten.lift_fresh.default else set()
        if torch.Tag.nondeterministic_seeded in func.tags or not read <= self._made:
            raise _NeedsItsTurn
        result = func(*args, **(kwargs or {}))
        self._made |= _storages(result)
        return result


def _storages(tree: Any) -> set[int]:
    return {t.untyped_storage()._cdata for t in tree_leaves(tree) if isinstance(t, torch.Tensor)}
