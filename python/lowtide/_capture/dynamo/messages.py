"""What a model prints, logs and warns of is said on every call, once its graph has run."""

from __future__ import annotations

import functools
import logging
import types
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from lowtide._capture.handlers import is_under_handler
from lowtide._capture.sources import frames_of, refusal
from lowtide._errors import CaptureError
from lowtide._torch.dynamo import (
    DebuggingVariable,
    GlobalSource,
    StringFormatVariable,
    SymNodeVariable,
    variables,
)

_LEVELS = ("debug", "info", "warning", "error", "critical", "log")
FUNCTIONS = {print, warnings.warn, *(getattr(logging, name) for name in _LEVELS)}
_METHODS = {*_LEVELS, "warn", "info_once", "warning_once", "warning_advice"}

# Its one line is given the file, name and number of a line of the model's.
_RELAY = (lambda function, args, kwargs: function(*args, **kwargs)).__code__


class Messages:
    """For one capture."""

    def __init__(self) -> None:
        self._shown: list[tuple[torch.Tensor, int, CaptureError]] = []

    def call_function(self, _: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        if function.value is warnings.warn and is_under_handler(tx):
            raise refusal(tx, "it may catch a warning of its own")
        return self._postpone(tx, function, "__call__", args, kwargs)

    def call_logger(self, logger: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        if name not in _METHODS or "exc_info" in kwargs or logger.source is None:
            raise refusal(tx, f"it calls a logger's {name}")
        return self._postpone(tx, logger, name, args, kwargs)

    def check(self) -> None:
        """Call it once the model has been traced."""
        for tensor, version, error in self._shown:
            if tensor._version != version:
                raise error

    def _postpone(self, tx: Any, owner: Any, method: str, args: Any, kwargs: Any) -> Any:
        given = [*args, *kwargs.values()]
        for item in _parts([*args, *(kwargs[name] for name in kwargs if name != "file")]):
            if isinstance(item, variables.TensorVariable):
                fake = item.as_proxy().node.meta["example_value"]
                error = refusal(tx, "it reports a tensor that it changes afterwards")
                self._shown.append((fake, fake._version, error))
            elif not _is_immutable(item):
                raise refusal(tx, f"it reports a {item.python_type_name()}, which may change")
        relays = [_relay_at(frame) for frame in frames_of(tx)]
        say = functools.partial(_say, relays, method, tuple(kwargs))
        name = f"__message_{len(tx.output.global_scope)}"
        tx.output.global_scope[name] = say
        call = DebuggingVariable(say, source=GlobalSource(name)), [owner, *given]
        tx.output.root_tx.debug_locals.append(call)
        return variables.ConstantVariable.create(None)


def _parts(items: list[Any]) -> Iterator[Any]:
    for item in (item.realize() for item in items):
        if isinstance(item, StringFormatVariable):
            yield from _parts([*item.sym_args, *item.sym_kwargs.values()])
        elif isinstance(item, variables.TupleVariable):
            yield from _parts(item.items)
        else:
            yield item


def _is_immutable(item: Any) -> bool:
    if isinstance(item, (variables.ConstantVariable, SymNodeVariable)):
        return True
    return item.is_python_constant() and isinstance(item.as_python_constant(), type)


def _relay_at(frame: Any) -> Callable[..., Any]:
    """Log records and warnings name their caller, and a warning is shown once for each."""
    source = frame.f_code
    code = _RELAY.replace(
        co_filename=source.co_filename, co_name=source.co_name, co_firstlineno=frame.lineno
    )
    return types.FunctionType(code, frame.f_globals)


def _say(
    relays: list[Callable[..., Any]], method: str, names: tuple[str, ...], owner: Any, *values: Any
) -> None:
    count = len(values) - len(names)
    call = getattr(owner, method), values[:count], dict(zip(names, values[count:], strict=True))
    for relay in relays[:-1]:
        call = relay, call, {}
    relays[-1](*call)
