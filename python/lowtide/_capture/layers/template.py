"""A layer that Dynamo has traced, and the calls of equal layers that repeat it."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from lowtide._capture.layers.arguments import Arguments, Pattern
from lowtide._capture.layers.cache_update import CacheUpdate
from lowtide._capture.layers.node_run import NodeRun
from lowtide._capture.layers.reads import Reads, Unrepeatable, compiled
from lowtide._capture.layers.site import Keys
from lowtide._torch.dynamo import Guard, LocalSource, pgo


class _Equality:
    """The guard that each layer still reads as the first does, which Dynamo traced."""

    def __init__(self, reads: Callable[[Any], tuple[list[Any], Any]], traced: str) -> None:
        self._reads = reads
        self.layers = [traced]
        self.shared: list[
            list[int]
        ] = []  # By other layer: the objects that are the traced one's too.

    def install(self, builder: Any, guard: Guard) -> None:
        reads, shared = self._reads, self.shared
        layers = compiled("L", [f"return {', '.join(self.layers)},"])

        def holds(scope: dict[str, Any]) -> bool:
            try:
                found = map(reads, layers(scope))
                expected, traced = next(found)
                return all(
                    summary == expected and all(objects[i] is traced[i] for i in places)
                    for (summary, objects), places in zip(found, shared, strict=True)
                )
            except Exception:  # One has lost a part.
                return False

        builder.guard_manager.root.add_epilogue_lambda_guard(holds, ["layers are equal"], None)


class Template:
    """Made when Dynamo has traced `layer`, which returns `result`.

    `runs` are the nodes that it has added to its graph before, between and after the `updates`.
    """

    def __init__(
        self,
        tx: Any,
        layer: Any,
        arguments: Arguments,
        runs: list[list[fx.Node]],
        updates: list[CacheUpdate],
        result: Any,
        built: Sequence[tuple[Any, Any]],
    ) -> None:
        self.layer, self.arguments, self._updates = layer, arguments, updates
        name = layer.source.name
        self._result = Pattern(tx, result, arguments, name)
        self._operands = [operand.as_proxy().node for operand in arguments.operands]
        for update in updates:
            update.prepare(tx, arguments)
        wanted = {*self._result.nodes, *(node for update in updates for node in update.nodes)}
        needed = set(wanted)
        for nodes in runs:
            needed |= {read for node in nodes for read in node.all_input_nodes} - {*nodes}
        made = {node for nodes in runs for node in nodes}
        made = {node for node in made if torch.is_tensor(node.meta.get("example_value"))}
        own = {*self._operands, *made, *(node for update in updates for node in update.results)}
        if not own.issuperset(wanted):
            raise Unrepeatable
        self._runs = [NodeRun(tx, name, arguments, run, own, needed & made) for run in runs]

        self._reads = Reads(layer, built, tx.output.guards)
        self._summary, self.objects = self._reads.of(layer.value)
        self.own: set[int] = set()  # The ids of those of `objects` that are known to be its own.
        self._equality: _Equality | None = None

    def objects_of(self, layer: Any) -> list[Any] | None:
        """The counterparts of `objects`, if that layer reads as this one does."""
        try:
            summary, objects = self._reads.of(layer.value)
            is_equal = summary == self._summary
        except Exception:  # It lacks a part.
            return None
        is_unchanged = all(run.is_current() for run in self._runs)
        distinct = [id(item) for item in objects if type(item) is not tuple]
        return objects if is_equal and is_unchanged and len({*distinct}) == len(distinct) else None

    def repeat(self, tx: Any, layer: Any, objects: list[Any], arguments: Arguments) -> Any:
        self._guard(tx.output, layer, objects)
        self._share_history(tx, layer)
        modules = {
            str(id(old)): str(id(new))
            for old, new in zip(self.objects, objects, strict=True)
            if isinstance(old, torch.nn.Module)
        }
        keys = Keys(modules, len(tx.output.graph.nodes))
        tensors = dict(zip(self._operands, arguments.operands, strict=True))
        self._runs[0].repeat(tx, layer, keys, tensors)
        for update, run in zip(self._updates, self._runs[1:], strict=True):
            update.repeat(tx, layer, keys, tensors)
            run.repeat(tx, layer, keys, tensors)
        return self._result.filled(tensors)

    def _guard(self, output: Any, layer: Any, objects: list[Any]) -> None:
        if self._equality is None:
            self._equality = _Equality(self._reads.of, self.layer.source.name)
            output.guards.add(Guard(LocalSource("module"), self._equality.install))
        self._equality.layers.append(layer.source.name)
        pairs = enumerate(zip(self.objects, objects, strict=True))
        self._equality.shared.append([i for i, (a, b) in pairs if a is b and type(a) is not tuple])

    def _share_history(self, tx: Any, layer: Any) -> None:
        """Dynamo makes a number symbolic once it has changed, so it must know this layer's too."""
        code = pgo.CodeId.make(tx.output.root_tx.f_code)
        seen = pgo.get_code_state()[code].automatic_dynamic
        old, new = self.layer.source.name, layer.source.name
        for name in seen.keys() & self._reads.names:
            seen.setdefault(name.replace(old, new), copy.copy(seen[name]))
