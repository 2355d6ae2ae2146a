"""Learns the sizes of a Function's results from runs of it, as formulas over its arguments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Formula:
    """`scale` times the product of some features, plus `offset`."""

    factors: tuple[int, ...] = ()
    scale: int = 1
    offset: int = 0

    def __call__(self, features: Sequence[Any]) -> Any:
        return self.scale * math.prod(features[i] for i in self.factors) + self.offset


def features_of(operands: Sequence[Any]) -> list[Any]:
    """What a result's size may follow: the operands' sizes, and their integers."""
    features: list[Any] = []
    for operand in operands:
        if isinstance(operand, torch.Tensor):
            features += operand.shape
        elif isinstance(operand, (int, torch.SymInt)):
            features.append(operand)
    return features


def fit(runs: Sequence[tuple[Sequence[int], int]], preferred: Sequence[int]) -> Formula | None:
    """The simplest formula that gives the size in every run. None if it depends on the data.

    A run is its features and the size. Among equal features, `preferred` ones win. A wrong choice
    shows at the next call with other sizes, which then adds a run.
    """
    for formula in _candidates(runs, preferred):
        if all(formula(features) == size for features, size in runs):
            return formula
    return None


def _candidates(
    runs: Sequence[tuple[Sequence[int], int]], preferred: Sequence[int]
) -> Iterator[Formula]:
    features, size = runs[-1]
    order = list(dict.fromkeys([*preferred, *range(len(features))]))
    singles = [(i,) for i in order]
    pairs = [
        pair for pair in itertools.combinations(order, 2) if all(features[i] > 1 for i in pair)
    ]
    if size > 1:
        yield from map(Formula, [*singles, *pairs])
    yield Formula(scale=size)
    for factors in [*singles, *pairs]:
        product = Formula(factors)(features)
        yield Formula(factors, offset=size - product)
        if product and size % product == 0:
            yield Formula(factors, scale=size // product)
