"""Ends a graph at its head, where the ops that follow would need all of the head's rows at once.

The scores are then a lazy output, and Python runs the rest of Dynamo's graph on them as it would a
loss outside the model. The rest is all that follows in program order, so no op changes its place.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowtide._capture.function_site import FunctionSite
from lowtide._capture.handlers import HANDLED
from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._capture.layers.site import LayerSite, name_of
from lowtide._capture.markers import batch_norm, expect_branch
from lowtide._capture.replay import HiddenState, run_node
from lowtide._errors import StaleGraph
from lowtide._lazy.tensor import WouldBuild, without_building

# What adapters, scales and soft caps do to the scores. The graph can chunk these itself.
_PART_OF_HEAD = {"add", "iadd", "mul", "truediv", "div", "tanh", "to", "float", "type_as"}


class Tail:
    """Its inputs are those of Dynamo's graph, and then the results of the graph before it."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph
        self._last_reader = {read: node for node in graph.nodes for read in node.all_input_nodes}

    def __call__(self, inputs: list[Any]) -> tuple[Any, ...]:
        """It empties `inputs`, so that each value goes after its last read."""
        values: dict[fx.Node, Any] = {}
        for node in self._graph.nodes:
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return tuple(args[0])
            values[node] = (
                inputs.pop(0) if node.op == "placeholder" else run_node(node, args, kwargs)
            )
            for read in (node, *node.all_input_nodes):
                if self._last_reader.get(read, node) is node:
                    del values[read]
        raise AssertionError("the graph has no output")


@dataclass
class CutCall:
    """What Dynamo's code calls in place of a graph that has been cut."""

    head: Callable[..., tuple[Any, ...]]
    tail: Tail
    # Set if a call can be taken back, which it is if the tail cannot be chunked either.
    hidden_state: Callable[[], HiddenState] | None
    give_up: Callable[[], None]

    def __call__(self, *given: Any) -> tuple[Any, ...]:
        if self.hidden_state is None:
            return self.tail([*given, *self.head(*given)])
        state = self.hidden_state()
        with contextlib.suppress(WouldBuild), without_building():
            return self.tail([*given, *self.head(*given)])
        state.restore()
        self.give_up()
        raise StaleGraph("an op after the head needs all of its rows at once")


@dataclass
class Cut:
    module: fx.GraphModule  # As far as the head, with the same inputs.
    nodes: dict[fx.Node, fx.Node]  # Its copy of each node.
    tail: Tail


def cut_after_head(module: fx.GraphModule) -> Cut | None:
    inputs = module.graph.find_nodes(op="placeholder")
    nodes = [node for node in module.graph.nodes if node.op not in ("placeholder", "output")]
    end = _end_of_head(nodes)
    first, rest = nodes[:end], [*nodes[end:], module.graph.output_node()]
    later = set(rest)
    passed = [node for node in first if later.intersection(node.users)]
    is_plain = (isinstance(_example(node), (torch.Tensor, *SYMBOLIC)) for node in passed)
    if not first or len(rest) == 1 or not all(is_plain):
        return None

    graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in (*inputs, *first):
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in passed))
    tail = fx.Graph()
    values = {node: tail.placeholder(node.name) for node in (*inputs, *passed)}
    for node in rest:
        values[node] = tail.node_copy(node, values.__getitem__)
        values[node].meta = {}
    return Cut(fx.GraphModule(module, graph), copies, Tail(tail))


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _end_of_head(nodes: Sequence[fx.Node]) -> int:
    end = max((place + 1 for place, node in enumerate(nodes) if _needs_the_graph(node)), default=0)
    while 0 < end < len(nodes):
        node, before = nodes[end], nodes[end - 1]
        is_switch = _example(node) is None and not node.users  # Such as the end of a `no_grad`.
        goes_on = name_of(node) in _PART_OF_HEAD and [*before.users] == [node]
        if not (goes_on or (is_switch and name_of(node) != "setitem")):
            break
        end += 1
    return end


def _needs_the_graph(node: fx.Node) -> bool:
    """It multiplies by a weight or has several ops, or only the runtime can run it."""
    is_special = isinstance(node.target, (FunctionSite, LayerSite)) or node.op == "get_attr"
    if is_special or node.target in (expect_branch, batch_norm) or node.meta.get(HANDLED):
        return True
    return name_of(node) in ("linear", "matmul", "mm", "addmm", "einsum") and any(
        _is_weight(read) for read in node.all_input_nodes
    )


def _is_weight(node: fx.Node) -> bool:
    """A weight, or something made of weights alone, such as a transpose."""
    if node.op == "placeholder":
        return isinstance(_example(node), torch.nn.Parameter)
    return bool(node.all_input_nodes) and all(map(_is_weight, node.all_input_nodes))
