"""Watches Dynamo trace a layer that may become a template."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from lowtide._capture.handlers import is_under_handler
from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, fake_of, is_tensor, reachable
from lowtide._capture.layers.cache_update import CacheUpdate


class Tracing:
    def __init__(self, tx: Any, layer: Any, arguments: Arguments) -> None:
        self._graph, self._layer, self.arguments = tx.output.graph, layer, arguments
        self._depth, self._switches = len(tx.nn_module_stack), fakes.switches()
        self._known = set(self._graph.nodes)
        self._frozen = dict(arguments.reach)  # By id: what other code holds too.
        self._runs: list[list[fx.Node]] = []
        self.updates: list[CacheUpdate] = []
        self._is_updating = self._has_effect = False
        # By id, for the tensors that the present run did not make.
        self._versions: dict[int, tuple[torch.Tensor, int]] = {}
        for node in self._graph.find_nodes(op="placeholder"):
            self._watch(node.meta.get("example_value"))
        for variable in arguments.reach.values():
            self.watch(variable)

    def watch(self, variable: Any) -> None:
        if is_tensor(variable):
            self._watch(fake_of(variable))

    def _watch(self, fake: Any) -> None:
        if torch.is_tensor(fake) and not fake.is_inference():
            self._versions.setdefault(id(fake), (fake, fake._version))

    def note_change(self, item: Any) -> None:
        self._has_effect |= id(item) in self._frozen

    def note_cache_read(self) -> None:
        self._has_effect |= not self._is_updating

    def has_effect(self) -> bool:
        return self._has_effect or any(f._version != then for f, then in self._versions.values())

    def update(
        self, tx: Any, method: Any, call: Callable[[Any, Any], Any], args: Any, kwargs: Any
    ) -> Any:
        if self._is_updating or is_under_handler(tx) or fakes.switches() != self._switches:
            return call(args, kwargs)
        self._runs.append(self._new_nodes())
        self.updates.append(CacheUpdate(tx, self._layer, self._depth, method, args, kwargs))
        for node in self._runs[-1]:
            self._watch(node.meta.get("example_value"))
        self._frozen |= reachable(tx, [*args, *kwargs.values()])
        self._is_updating = True
        try:
            result = self.updates[-1].trace(call)
        finally:
            self._is_updating = False
        for node in self._new_nodes():
            self._watch(node.meta.get("example_value"))
        return result

    def runs(self) -> list[list[fx.Node]]:
        """The layer's nodes before, between and after its updates."""
        return [*self._runs, self._new_nodes()]

    def _new_nodes(self) -> list[fx.Node]:
        nodes = [node for node in self._graph.nodes if node not in self._known]
        self._known.update(nodes)
        return [node for node in nodes if node.op != "placeholder"]
