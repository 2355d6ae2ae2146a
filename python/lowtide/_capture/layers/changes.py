"""What a call has changed so far of the Python objects that it found.

Dynamo holds such changes back until the graph has run, so the objects themselves do not show them.
"""

from __future__ import annotations

from typing import Any

from lowtide._capture.layers.reads import is_a, literal
from lowtide._torch.dynamo import variables

_ABSENT = object()


class Changes:
    def __init__(self) -> None:
        self.variables: dict[int, Any] = {}  # By id.
        self._edits = 0  # Of lists, dictionaries and the like.
        self._is_storing = False

    def store_attribute(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        """Stands in for Dynamo's note of an assignment."""
        self._is_storing = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_storing = False

    def note(self, item: Any) -> bool:
        """Tells whether it is one of those objects."""
        if item.source is None and "Existing" not in type(item.mutation_type).__name__:
            return False
        self.variables[id(item)] = item
        self._edits += not self._is_storing
        return True

    def state(self, tx: Any) -> tuple[int, dict[Any, Any]]:
        """It is the same again once an attribute is set back, as a context variable's is."""
        stored = tx.output.side_effects.store_attr_mutations
        return self._edits, {
            (key, name): _content(value.unwrap())
            for key, owner in self.variables.items()
            for name, value in stored.get(owner, {}).items()
            if not _is_original(owner, name, value.unwrap())
        }


def _content(variable: Any) -> Any:
    is_constant = is_a(variable, variables.ConstantVariable)
    return literal(variable.value) if is_constant else id(variable)


def _is_original(owner: Any, name: str, variable: Any) -> bool:
    if owner.source and variable.source and variable.source.name == f"{owner.source.name}.{name}":
        return True
    found = getattr(getattr(owner, "value", None), "__dict__", {}).get(name, _ABSENT)
    return is_a(variable, variables.ConstantVariable) and literal(found) == _content(variable)
