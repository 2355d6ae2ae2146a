"""What Dynamo takes for constant without a guard. Each becomes a condition of the graph."""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable
from typing import Any

import torch

from lowtide._capture.sources import is_users, refusal
from lowtide._torch.dynamo import variables

QUESTIONS = (
    torch.distributed.is_available,
    torch.distributed.is_initialized,
    torch.is_anomaly_enabled,
    torch.get_float32_matmul_precision,
)


class Assumptions:
    """For one capture."""

    def __init__(self, conditions: dict[Any, Callable[[], bool]]) -> None:
        self._conditions = conditions

    def assume(self, function: Callable[..., Any], *args: Any) -> Any:
        answer = function(*args)
        self._conditions[function, args] = lambda: function(*args) == answer
        return variables.ConstantVariable.create(answer)

    def load_name(self, original: Any, tx: Any, instruction: Any) -> Any:
        """That a global or an entry of an object's own dictionary is absent is not guarded."""
        name, scope = instruction.argval, tx.f_globals
        is_global = instruction.opname == "LOAD_GLOBAL"
        if is_users(tx) and (name not in scope if is_global else name == "__dict__"):
            if name in ("vars", "__dict__"):
                raise refusal(tx, "it reads an object's `__dict__`")
            self._conditions[id(scope), name] = lambda: name not in scope
        return original(tx, instruction)

    def note_value(self, tx: Any, value: Any) -> None:
        """The guards of an OrderedDict do not see `move_to_end`."""
        if type(value) is collections.OrderedDict and is_users(tx.output.current_tx):
            weak, keys = weakref.ref(value), list(value)
            self._conditions[id(value)] = lambda: (now := weak()) is None or list(now) == keys


def guard_lookup(original: Any, mapping: Any, tx: Any, key: Any) -> Any:
    """Older releases do not notice when a key whose `KeyError` was caught has been added."""
    mapping.install_dict_contains_guard(tx, [key])
    return original(mapping, tx, key)
