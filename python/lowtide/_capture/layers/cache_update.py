"""The one side effect that a repeated layer may have: the update of a Hugging Face cache.

Dynamo traces that call for every layer, between two stretches of the layer that it does not trace.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any
from unittest import mock

from torch import fx

from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, Pattern, Tensors, fake_of, is_cache
from lowtide._capture.layers.reads import Unrepeatable, chain, compiled, lies_under
from lowtide._capture.layers.site import Keys
from lowtide._torch.dynamo import GuardBuilder, install_guard, variables


class OtherUpdate(Exception):
    """A layer's update has not given what the traced layer's gave, so the rest may differ too."""


def is_update(method: Any, arguments: Arguments) -> bool:
    """Of a cache that the layer was given."""
    owner = method.self_args()[0].unwrap()
    return is_cache(owner) and id(owner) in arguments.reach and method.get_name() == "update"


class CacheUpdate:
    """As the traced layer calls it, with `depth` module calls under way around that layer."""

    def __init__(
        self, tx: Any, layer: Any, depth: int, method: Any, args: Any, kwargs: Any
    ) -> None:
        self._layer, self._method, self._names = layer.source.name, method, list(kwargs)
        self._stack = [*tx.nn_module_stack.items()][depth:]
        self._given = [item.unwrap() for item in (*args, *kwargs.values())]
        # The layer's index is passed as a mere number, so that it does not count as read.
        self._indices: dict[int, tuple[Any, Callable[[Any], Any]]] = {}
        for place, item in enumerate(self._given):
            if not item.is_realized() and item.source and lies_under(item.source, self._layer):
                path = item.source.name.replace(self._layer, "layer")
                if type(item.peek_value()) is int and _is_plain_path(item.source, self._layer):
                    self._indices[place] = item.source, compiled("layer", [f"return {path}"])
                    self._given[place] = variables.ConstantVariable.create(item.peek_value())
        self._patterns: list[Pattern] = []
        self._kinds: Any = None
        self.nodes: list[fx.Node] = []  # Of the tensors that it is given.
        self.results: list[fx.Node] = []

    def trace(self, call: Callable[[Any, Any], Any]) -> Any:
        result = call(*self._split(self._given))
        self._kinds = _kinds(result, self._given)
        self.results = [item.as_proxy().node for item in result.items] if self._kinds else []
        return result

    def guard_indices(self, layer: Any) -> None:
        for source, _ in self._indices.values():
            moved = _moved(source, self._layer, layer.source)
            install_guard(moved.make_guard(GuardBuilder.CONSTANT_MATCH))

    def prepare(self, tx: Any, arguments: Arguments) -> None:
        if self._kinds is None:
            raise Unrepeatable
        self._patterns = [Pattern(tx, item, arguments, self._layer) for item in self._given]
        self.nodes = [node for pattern in self._patterns for node in pattern.nodes]

    def repeat(self, tx: Any, layer: Any, keys: Keys, tensors: Tensors) -> None:
        given = [pattern.filled(tensors) for pattern in self._patterns]
        for place, (_, read) in self._indices.items():
            if type(index := _read_or_none(read, layer.value)) is not int:
                raise OtherUpdate
            given[place] = variables.ConstantVariable.create(index)
        self.guard_indices(layer)
        with mock.patch.dict(tx.nn_module_stack, keys.of(tuple(self._stack))):
            result = self._method.call_function(tx, *self._split(given))
        if _kinds(result, given) != self._kinds:
            raise OtherUpdate
        tensors |= zip(self.results, result.items, strict=True)

    def _split(self, given: list[Any]) -> tuple[list[Any], dict[str, Any]]:
        count = len(given) - len(self._names)
        return given[:count], dict(zip(self._names, given[count:], strict=True))


def _read_or_none(read: Callable[[Any], Any], layer: Any) -> Any:
    try:
        return read(layer)
    except (AttributeError, LookupError):
        return None


def _kinds(result: Any, given: list[Any]) -> Any:
    """The metadata of the tensors that go in and come out, and which share their storage."""
    if type(result) is not variables.TupleVariable or not all(map(_is_ordinary, result.items)):
        return None
    examples = [fake_of(item) for item in (*result.items, *filter(_is_ordinary, given))]
    storages, ids = [*map(fakes.storage_of, examples)], [*map(id, examples)]
    return [
        (fakes.metadata(fake), storages.index(storage), ids.index(id(fake)))
        for fake, storage in zip(examples, storages, strict=True)
    ]


def _is_ordinary(variable: Any) -> bool:
    return type(variable) is variables.TensorVariable and fakes.is_ordinary(fake_of(variable))


def _is_plain_path(source: Any, layer: str) -> bool:
    """No step of it below the layer is given by another source."""
    links = (link for link in chain(source) if lies_under(link, layer) and link.name != layer)
    return all(isinstance(getattr(link, "index", ""), (str, int)) for link in links)


def _moved(source: Any, old: str, new: Any) -> Any:
    if source.name == old:
        return new
    return dataclasses.replace(source, base=_moved(source.base, old, new))
