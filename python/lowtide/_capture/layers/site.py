"""One call of a repeated layer in Dynamo's graph, and the nodes that it stands for."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from lowtide._capture.function_site import FunctionSite
from lowtide._capture.joint.ir import Site
from lowtide._capture.sources import location_of

Stack = tuple[tuple[str, Any], ...]  # Dynamo's key and the class of each module call under way.


def stack_of(node: fx.Node) -> Stack:
    return tuple((key, kind) for key, (_, kind) in node.meta.get("nn_module_stack", {}).items())


def name_of(node: fx.Node) -> str:
    target = node.target
    if isinstance(target, FunctionSite):
        return target.name
    return str(getattr(target, "__name__", target))


class Body:
    """A copy of the nodes that Dynamo made for one layer, without their fake tensors."""

    def __init__(
        self,
        nodes: Sequence[fx.Node],
        inputs: Sequence[fx.Node],
        outputs: Sequence[fx.Node],
        depth: int,
        caller: str,
    ) -> None:
        """`depth` module calls were under way around the layer, which was called at `caller`."""
        self._graph = graph = fx.Graph()
        copies = {node: graph.placeholder(f"input{index}") for index, node in enumerate(inputs)}
        self.inputs = list(copies.values())  # The weights, and then the operands.
        self.steps: dict[fx.Node, Site] = {}  # Scopes count among `stacks`, and calls from one.
        self._caller = caller
        stacks: dict[Stack, int] = {}
        for node in nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = graph.create_node(node.op, node.target, args, kwargs, name=node.name)
            stack = stacks.setdefault(stack_of(node)[depth:], len(stacks))
            call = len(self.steps) + 1
            self.steps[copies[node]] = Site(stack, name_of(node), call, location_of(node))
        self.stacks = list(stacks)
        self.outputs = [copies[node] for node in outputs]

    def site(self, caller: str, node: fx.Node) -> Site:
        """A node in PyTorch's own code has the line that calls the layer."""
        site = self.steps[node]
        return dataclasses.replace(site, location=caller) if site.location == self._caller else site

    def run(self, inputs: Sequence[Any], call: Callable[[fx.Node, Any, Any], Any]) -> Any:
        """`call` gives a node's value from its arguments. Each value goes after its last read."""
        values = dict(zip(self.inputs, inputs, strict=True))
        last_reader = {read: node for node in self.steps for read in node.all_input_nodes}
        for node in self.steps:
            values[node] = call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))
            for read in (node, *node.all_input_nodes):
                if last_reader.get(read, node) is node and read not in self.outputs:
                    del values[read]
        return tuple(values[node] for node in self.outputs)


@dataclasses.dataclass(frozen=True)
class Keys:
    """Turns Dynamo's keys for the module calls in the traced layer into those of another call."""

    modules: dict[str, str]  # The id of that layer's module, for that of each of the traced one's.
    call: int  # No other call has this number.

    def of(self, stack: Stack) -> Stack:
        def own(key: str) -> str:
            module, _, count = key.partition("@")
            return f"{self.modules.get(module, module)}@{count}/{self.call}"

        return tuple((own(key), kind) for key, kind in stack)


class LayerSite:
    """A node's target. Its arguments are the list of the layer's weights, and the operands."""

    __name__ = __qualname__ = "layer"

    def __init__(self, body: Body, keys: Keys) -> None:
        self.body, self.keys = body, keys

    def __call__(self, *_: Any) -> Any:
        raise AssertionError("whoever runs Dynamo's graph runs the body's nodes as it does others")

    def run(self, args: Sequence[Any], call: Callable[[fx.Node, Any, Any], Any]) -> Any:
        return self.body.run([*args[0], *args[1:]], call)
