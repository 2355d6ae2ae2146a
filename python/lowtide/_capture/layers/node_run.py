"""A run of a traced layer's nodes, which becomes one node in the call of an equal layer."""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowtide._capture.handlers import HANDLED
from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, Tensors, fake_of
from lowtide._capture.layers.reads import Unrepeatable, compiled, lies_under
from lowtide._capture.layers.site import Body, Keys, LayerSite
from lowtide._capture.markers import expect_branch
from lowtide._capture.sources import frames_of, user_location
from lowtide._torch.dynamo import GlobalSource, GraphArg, create_call_function, wrap_fx_proxy


@dataclass(eq=False)
class _Weights(GraphArg):
    """An input of the graph: the list of a layer's weights, for none of which Dynamo has a fake."""

    getter: Any = None  # The source of the function that gives it from the layer.

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen(self.getter))
        codegen(self.source)
        codegen.extend_output(create_call_function(1, False))


class NodeRun:
    """Each call has its own tensors for the `own` nodes. The `needed` ones are read later."""

    def __init__(
        self,
        tx: Any,
        layer: str,
        arguments: Arguments,
        nodes: list[fx.Node],
        own: Collection[fx.Node],
        needed: Collection[fx.Node],
    ) -> None:
        self._outputs = [node for node in nodes if node in needed]
        nodes = _without_unused_items(nodes, self._outputs)
        read = {given: None for node in nodes for given in node.all_input_nodes}
        found = read.keys() - nodes
        weights = [
            node
            for node in tx.output.graph.find_nodes(op="placeholder")
            if node in found and lies_under(node.meta["grapharg"].source, layer)
        ]
        self._inputs = [node for node in read if node in found and node not in weights]
        self._fixed = {node: _metadata(node) for node in self._inputs if node not in own}
        self._weights = [node.meta["example_value"] for node in weights]
        self._check(nodes, weights, arguments)
        with tx.output.fake_mode:  # Copies, since the model may yet change a result in place.
            self._fakes = [fakes.like_with_history(n.meta["example_value"]) for n in self._outputs]
        paths = (node.meta["grapharg"].source.name.replace(layer, "layer") for node in weights)
        self._getter: Callable[[Any], Any] = compiled("layer", [f"return [{', '.join(paths)}]"])
        caller = user_location(reversed([(f.f_code.co_filename, f.lineno) for f in frames_of(tx)]))
        depth = len(tx.nn_module_stack)
        self._body = Body(nodes, [*weights, *self._inputs], self._outputs, depth, caller)

    def _check(self, nodes: list[fx.Node], weights: list[fx.Node], arguments: Arguments) -> None:
        for node in nodes:
            reads_data = node.target is expect_branch or node.meta.get("unbacked_bindings")
            if reads_data or node.meta.get(HANDLED) or not node.op.startswith("call_"):
                raise Unrepeatable
        for node, fake in zip(weights, self._weights, strict=True):
            is_static = torch.is_tensor(fake) and not fake._has_symbolic_sizes_strides
            if not is_static or node.meta["grapharg"].pass_arg_as_tensor:
                raise Unrepeatable
        for node in self._fixed:
            if node.op != "placeholder" and not (_is_sizes(node) or node in arguments.fixed_nodes):
                raise Unrepeatable
        given = [node.meta.get("example_value") for node in (*weights, *self._inputs)]
        given += map(fake_of, arguments.operands)
        storages = {fakes.storage_of(fake) for fake in given if torch.is_tensor(fake)}
        for fake in (node.meta["example_value"] for node in self._outputs):
            is_new_leaf = fake.requires_grad and fake.is_leaf
            if not fakes.is_ordinary(fake) or is_new_leaf or fakes.storage_of(fake) in storages:
                raise Unrepeatable
            storages.add(fakes.storage_of(fake))

    def is_current(self) -> bool:
        """No op has changed the layout or history of a tensor that all calls read."""
        return all(_metadata(node) == then for node, then in self._fixed.items())

    def repeat(self, tx: Any, layer: Any, keys: Keys, tensors: Tensors) -> None:
        """Adds its results to `tensors`."""
        output = tx.output
        inputs = [
            fx.Proxy(node, output.root_tracer) if node in self._fixed else tensors[node].as_proxy()
            for node in self._inputs
        ]
        arguments = self._add_weights(output, layer), *inputs
        call = output.create_proxy("call_function", LayerSite(self._body, keys), arguments, {})
        with output.fake_mode:
            call.node.meta["example_value"] = tuple(map(fakes.like_with_history, self._fakes))
        for index, node in enumerate(self._outputs):
            item = output.create_proxy("call_function", operator.getitem, (call, index), {})
            tensors[node] = wrap_fx_proxy(tx, item)

    def _add_weights(self, output: Any, layer: Any) -> Any:
        getter = f"__weights_{id(self._getter)}"
        output.global_scope[getter] = self._getter
        name = f"weights_{len(output.graph.nodes)}"
        proxy = output.root_tracer.create_graph_input(name, list, (), source=layer.source)
        proxy.node.meta["example_value"] = self._weights
        proxy.node.meta["grapharg"] = _Weights(
            layer.source,
            self._getter(layer.value),
            pass_arg_as_tensor=False,
            fake_tensor=None,
            is_tensor=False,
            getter=GlobalSource(getter),
        )
        return proxy


def _is_sizes(node: fx.Node) -> bool:
    """Those of the traced call are the same numbers as another's."""
    example = node.meta.get("example_value")
    items = example if isinstance(example, tuple) else [example]
    return all(isinstance(item, (int, float, *SYMBOLIC)) for item in items)


def _without_unused_items(nodes: list[fx.Node], outputs: list[fx.Node]) -> list[fx.Node]:
    """Dynamo takes those out of its own graph in the end."""
    unused: set[fx.Node] = set()
    for node in reversed(nodes):
        if (
            node.target is operator.getitem
            and node not in outputs
            and unused.issuperset(node.users)
        ):
            unused.add(node)
    return [node for node in nodes if node not in unused]


def _metadata(node: fx.Node) -> Any:
    return fakes.metadata(node.meta.get("example_value"))
