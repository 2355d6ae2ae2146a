"""A layer that Dynamo has traced, and the calls of equal layers that repeat it."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dynamo import pgo
from torch._dynamo.bytecode_transformation import create_call_function
from torch._dynamo.source import GlobalSource, LocalSource
from torch._dynamo.variables.builder import GraphArg, wrap_fx_proxy
from torch._guards import Guard

from lowtide._capture.handlers import HANDLED
from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, fake_of, result_builder
from lowtide._capture.layers.reads import Reads, Unrepeatable, compiled, lies_under
from lowtide._capture.layers.site import Body, LayerSite
from lowtide._capture.markers import expect_branch
from lowtide._capture.sources import frames_of, user_location


@dataclass(eq=False)
class _Weights(GraphArg):
    """An input of the graph: the list of a layer's weights, for none of which Dynamo has a fake."""

    getter: Any = None  # The source of the function that gives it from the layer.

    def reconstruct(self, codegen: Any) -> None:
        codegen.add_push_null(lambda: codegen(self.getter))
        codegen(self.source)
        codegen.extend_output(create_call_function(1, False))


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
    """Made when Dynamo has added `nodes` to its graph for `layer`, which returns `result`."""

    def __init__(
        self,
        tx: Any,
        layer: Any,
        arguments: Arguments,
        nodes: list[fx.Node],
        result: Any,
        built: Sequence[tuple[Any, Any]],
    ) -> None:
        self.layer, self.arguments = layer, arguments
        outputs: list[fx.Node] = []
        self._result = result_builder(tx, result, arguments, set(nodes), outputs)
        self._outputs = [node.meta["example_value"] for node in outputs]
        nodes = _without_unused_items(nodes, outputs)
        operands = {item.as_proxy().node: i for i, item in enumerate(arguments.operands)}
        read = {given: None for node in nodes for given in node.all_input_nodes}
        found = read.keys() - nodes
        own = [
            node
            for node in tx.output.graph.find_nodes(op="placeholder")
            if node in found and lies_under(node.meta["grapharg"].source, layer.source.name)
        ]
        # By input of the body after the weights: an operand's place, or the node for every call.
        others = [node for node in read if node in found and node not in own]
        self._inputs = [operands.get(node, node) for node in others]
        self._weights = [node.meta["example_value"] for node in own]
        self._fixed = {node: _metadata(node) for node in others if node not in operands}
        self._check(nodes, own, others)

        self._reads = Reads(layer, built, tx.output.guards)
        self._getter = self._reads.getter(node.meta["grapharg"].source for node in own)
        self._summary, self.objects = self._reads.of(layer.value)
        caller = user_location(reversed([(f.f_code.co_filename, f.lineno) for f in frames_of(tx)]))
        self._body = Body(nodes, [*own, *others], outputs, len(tx.nn_module_stack), caller)
        self._equality: _Equality | None = None
        self.own: set[int] = set()  # The ids of those of `objects` that are known to be its own.

    def _check(self, nodes: list[fx.Node], own: list[fx.Node], others: list[fx.Node]) -> None:
        for node in nodes:
            reads_data = node.target is expect_branch or node.meta.get("unbacked_bindings")
            if reads_data or node.meta.get(HANDLED) or not node.op.startswith("call_"):
                raise Unrepeatable
        for node, fake in zip(own, self._weights, strict=True):
            is_static = torch.is_tensor(fake) and not fake._has_symbolic_sizes_strides
            if not is_static or node.meta["grapharg"].pass_arg_as_tensor:
                raise Unrepeatable
        for node in self._fixed:
            is_tensor = torch.is_tensor(node.meta.get("example_value"))
            if is_tensor and node.op != "placeholder" and node not in self.arguments.fixed_nodes:
                raise Unrepeatable
        given = [node.meta.get("example_value") for node in (*own, *others)]
        given += map(fake_of, self.arguments.operands)
        storages = {fakes.storage_of(fake) for fake in given if torch.is_tensor(fake)}
        for fake in self._outputs:
            is_new_leaf = fake.requires_grad and fake.is_leaf
            if not fakes.is_ordinary(fake) or is_new_leaf or fakes.storage_of(fake) in storages:
                raise Unrepeatable
            storages.add(fakes.storage_of(fake))

    def objects_of(self, layer: Any) -> list[Any] | None:
        """The counterparts of `objects`, if that layer reads as this one does."""
        try:
            summary, objects = self._reads.of(layer.value)
            is_equal = summary == self._summary
        except Exception:  # It lacks a part.
            return None
        is_unchanged = all(_metadata(node) == then for node, then in self._fixed.items())
        distinct = [id(item) for item in objects if type(item) is not tuple]
        return objects if is_equal and is_unchanged and len({*distinct}) == len(distinct) else None

    def repeat(self, tx: Any, layer: Any, objects: list[Any], arguments: Arguments) -> Any:
        output = tx.output
        modules = {
            str(id(old)): str(id(new))
            for old, new in zip(self.objects, objects, strict=True)
            if isinstance(old, torch.nn.Module)
        }
        self._guard(output, layer, objects)
        weights = self._add_input(output, layer)
        site = LayerSite(self._body, modules, len(output.graph.nodes))
        inputs = [
            arguments.operands[item].as_proxy()
            if isinstance(item, int)
            else fx.Proxy(item, output.root_tracer)
            for item in self._inputs
        ]
        call = output.create_proxy("call_function", site, (weights, *inputs), {})
        with output.fake_mode:
            call.node.meta["example_value"] = tuple(map(fakes.like_with_history, self._outputs))
        tensors = [
            wrap_fx_proxy(tx, output.create_proxy("call_function", operator.getitem, (call, i), {}))
            for i in range(len(self._outputs))
        ]
        self._share_history(tx, layer)
        return self._result(arguments.operands, tensors)

    def _guard(self, output: Any, layer: Any, objects: list[Any]) -> None:
        if self._equality is None:
            self._equality = _Equality(self._reads.of, self.layer.source.name)
            output.guards.add(Guard(LocalSource("module"), self._equality.install))
        self._equality.layers.append(layer.source.name)
        pairs = enumerate(zip(self.objects, objects, strict=True))
        self._equality.shared.append([i for i, (a, b) in pairs if a is b and type(a) is not tuple])

    def _add_input(self, output: Any, layer: Any) -> Any:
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

    def _share_history(self, tx: Any, layer: Any) -> None:
        """Dynamo makes a number symbolic once it has changed, so it must know this layer's too."""
        code = pgo.CodeId.make(tx.output.root_tx.f_code)
        seen = pgo.get_code_state()[code].automatic_dynamic
        old, new = self.layer.source.name, layer.source.name
        for name in seen.keys() & self._reads.names:
            seen.setdefault(name.replace(old, new), copy.copy(seen[name]))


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
