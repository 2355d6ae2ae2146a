"""Turns the inputs of Dynamo's graph into the runtime's, which are plain tensors and numbers.

An input of Dynamo's may be a tensor subclass, or the list of a repeated layer's weights.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowtide._capture.sources import Names
from lowtide._errors import GraphMiss
from lowtide._subclasses import check_flattens, is_wrapper, leaves, outline, rebuilt


@dataclass
class Part:
    """One of the runtime's inputs, at capture."""

    example: Any
    real: Any
    kind: str
    label: str


class Boundary:
    def __init__(self, outlines: list[Any], places: list[int], is_tensor: list[bool]) -> None:
        self.outlines = outlines  # By input of Dynamo's, with the runtime's index for each leaf.
        self.is_plain = outlines == list(range(len(outlines)))
        self.shared = {place for place, count in Counter(places).items() if count > 1}
        self._places = places  # By leaf.
        self._tensors = [place for place, flag in enumerate(is_tensor) if flag]

    def flat(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A tensor that is reached in several ways is one input, as it is for Dynamo."""
        if self.is_plain:
            return inputs
        found: dict[int, Any] = {}
        for place, leaf in zip(self._places, leaves(list(inputs)), strict=True):
            if found.setdefault(place, leaf) is not leaf:
                raise GraphMiss("two weights are no longer one tensor")
        if len({id(found[place]) for place in self._tensors}) < len(self._tensors):
            raise GraphMiss("two weights have become one tensor")
        return list(found.values())

    def nested(self, flat: Sequence[Any]) -> list[Any]:
        return [rebuilt(item, flat.__getitem__) for item in self.outlines]


def flatten_inputs(
    placeholders: Sequence[fx.Node], reals: Sequence[Any], names: Names
) -> tuple[Boundary, list[Part]]:
    parts: list[Part] = []
    places: list[int] = []
    known: dict[int, int] = {}

    def flatten(example: Any, real: Any, node: fx.Node) -> Any:
        if type(real) is list:
            return [flatten(*pair, node) for pair in zip(example, real, strict=True)]
        kind, label = names.of_input(real, node)
        if is_wrapper(example):
            check_flattens(example, label)
        examples = leaves(example)

        def place(leaf: Any, path: tuple[str, ...]) -> int:
            part = Part(next(examples), leaf, kind, ".".join((label, *path)))
            index = known.setdefault(id(leaf), len(parts)) if torch.is_tensor(leaf) else len(parts)
            if index == len(parts):
                parts.append(part)
            places.append(index)
            return index

        return outline(real, place)

    outlines = [
        flatten(node.meta["example_value"], real, node)
        for node, real in zip(placeholders, reals, strict=True)
    ]
    return Boundary(outlines, places, [torch.is_tensor(part.real) for part in parts]), parts
