"""Attributes the change between two profiles' peaks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from lowtide._profiler.trace import NO_MODULE, Trace, merge_layers


class Change(NamedTuple):
    name: str
    before_bytes: int
    after_bytes: int

    @property
    def change_bytes(self) -> int:
        return self.after_bytes - self.before_bytes


class Diff(NamedTuple):
    """Each list adds up to `total`, and has the largest change first."""

    total: Change
    categories: list[Change]
    modules: list[Change]


def diff(before: Trace, after: Trace, depth: int | None = None, each_layer: bool = False) -> Diff:
    """`depth` is the number of levels below the model to tell apart."""
    traces = before, after
    categories = [trace.by_category(trace.peak_moment) for trace in traces]
    modules = []
    for trace in traces:
        grouped: Counter[str] = Counter()
        for module, size in trace.by_module(trace.peak_moment).items():
            name = module if each_layer else merge_layers(module)
            parts = name.split(".")[: None if depth is None else depth + 1]
            grouped[".".join(parts) or NO_MODULE] += size
        modules.append(grouped)
    total = Change("total", *(sum(sizes.values()) for sizes in categories))
    return Diff(total, _changes(*categories), _changes(*modules))


def _changes(before: Mapping[str, int], after: Mapping[str, int]) -> list[Change]:
    changes = [
        Change(name, before.get(name, 0), after.get(name, 0)) for name in {**before, **after}
    ]
    present = [change for change in changes if change.before_bytes or change.after_bytes]
    return sorted(present, key=lambda change: -abs(change.change_bytes))
