"""The ways by which a call has reached each object, which Dynamo calls its sources.

Dynamo knows an object by the first of them alone. So what a layer reads under its own source stands
for the same part of another layer only if no other way leads from inside the layer to those parts.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import fake_of, is_tensor
from lowtide._capture.layers.reads import chain, lies_under
from lowtide._capture.layers.template import Template
from lowtide._capture.sources import is_modified


def _base_name(source: Any) -> str | None:
    return next((link.name for link in chain(source) if link.name != source.name), None)


class Routes:
    def __init__(self) -> None:
        self.built: list[tuple[Any, Any]] = []  # Each source, and the variable that it gave.
        self._by_id: dict[int, tuple[Any, dict[str, Any]]] = {}  # An object, and its sources.
        self._by_name: dict[str, dict[str, Any]] = {}  # The same sources, by the name of each.

    def add(self, source: Any, value: Any, variable: Any) -> None:
        self.built.append((source, variable))
        sources = self._by_name[source.name] = self._by_id.setdefault(id(value), (value, {}))[1]
        sources[source.name] = source

    def is_enclosed(self, layer: Any, given: Iterable[Any]) -> bool:
        """Neither its arguments, which have the `given` sources, nor any object leads around it."""
        above = {link.name for link in chain(layer.source)}
        if any(source.name in above or lies_under(source, layer.source.name) for source in given):
            return False
        return all(
            name in above or _base_name(source) in above - {layer.source.name}
            for ancestor in above - {layer.source.name}
            for name, source in self._by_name.get(ancestor, {}).items()
        )

    def are_own(self, tx: Any, template: Template, layer: Any, objects: list[Any]) -> bool:
        """The parts that the two layers do not share are unchanged, and reached through them."""
        pairs = [
            pair for pair in zip(template.objects, objects, strict=True) if pair[0] is not pair[1]
        ]
        if not self._are_own(tx, layer, [new for _, new in pairs]):
            return False
        # What happens to the traced layer afterwards has no bearing on what was read of it.
        unchecked = [old for old, _ in pairs if id(old) not in template.own]
        if not self._are_own(tx, template.layer, unchecked):
            return False
        template.own.update(map(id, unchecked))
        return True

    def _are_own(self, tx: Any, layer: Any, objects: list[Any]) -> bool:
        above = {link.name for link in chain(layer.source)}
        tracked = tx.output.side_effects.id_to_variable
        for item in objects:
            variable = tracked.get(id(item))
            if variable is not None and (is_modified(tx, variable) or _is_reshaped(variable, item)):
                return False
            sources = self._by_id[id(item)][1] if id(item) in self._by_id else {}
            for source in sources.values() if type(item) is not tuple else ():
                if not (lies_under(source, layer.source.name) or _base_name(source) in above):
                    return False
        return True


def _is_reshaped(variable: Any, real: Any) -> bool:
    """By an op such as `t_`, or by a write that gave it a history."""
    if not (is_tensor(variable) and torch.is_tensor(real)):
        return False
    return bool(fakes.metadata(fake_of(variable))[3:] != fakes.metadata(real)[3:])
