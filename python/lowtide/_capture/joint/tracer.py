"""Runs Dynamo's graph forward and backward on fake tensors, and returns the joint graph."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowtide._capture.handlers import check_handlers
from lowtide._capture.joint import ir
from lowtide._capture.joint.backward import record_backward
from lowtide._capture.joint.boundary import Boundary, Part, flatten_inputs
from lowtide._capture.joint.interpreter import Interpreter
from lowtide._capture.joint.recorder import Recorder, Unstampable
from lowtide._capture.joint.results import Result, place_results
from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._capture.layers import fakes
from lowtide._capture.layers.site import LayerSite, Stack, name_of, stack_of
from lowtide._capture.layers.stamps import Call, Recording, kind_of, may_stamp, tensors_of
from lowtide._capture.sources import Names, location_of
from lowtide._errors import CaptureError, UnsupportedDataError
from lowtide._python_ops.runtime import PythonOp
from lowtide._state import Precision
from lowtide._subclasses import leaves
from lowtide._torch.dispatch import enable_python_dispatcher
from lowtide._torch.dynamo import attribute_of
from lowtide._torch.fake import FakeTensor, detect_fake_mode


@dataclass
class JointGraph:
    text: str
    boundary: Boundary
    devices: list[torch.device | None]  # By input, but for the constants.
    constants: list[torch.Tensor]
    python_ops: list[PythonOp]
    results: list[Result]
    labels: list[str]  # By input.
    updated: list[int]  # The inputs that the last outputs are stored into.
    is_random: bool
    has_effects: bool  # Forward does something that a second attempt would do again.
    has_ops: bool


def trace(
    module: fx.GraphModule, examples: Sequence[Any], names: Names, deferred: Collection[fx.Node]
) -> JointGraph:
    fake_mode = detect_fake_mode()
    assert fake_mode is not None

    def attempt(stamps: bool) -> JointGraph:
        with fake_mode, _restored_grad_mode(), Precision.current().kept():
            return _Tracer(names, fake_mode, stamps).trace(module, examples, deferred)

    allowed = fake_mode.allow_non_fake_inputs
    fake_mode.allow_non_fake_inputs = True  # Constants of the graph.
    try:
        with contextlib.suppress(Unstampable):
            return attempt(stamps=True)
        return attempt(stamps=False)
    finally:
        fake_mode.allow_non_fake_inputs = allowed


def _only_sizes(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape)


def _switches() -> tuple[Any, ...]:
    return torch.is_grad_enabled(), Precision.current()


def _restored_grad_mode() -> torch.set_grad_enabled:
    return torch.set_grad_enabled(torch.is_grad_enabled())


class _NonLeaf(torch.autograd.Function):
    """An input that is not a leaf: it may change in place, and autocast does not cache it."""

    @staticmethod
    def forward(ctx: Any, leaf: torch.Tensor) -> torch.Tensor:
        return leaf.new_empty_strided(leaf.shape, leaf.stride())

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> torch.Tensor:
        return gradient


class _Tracer:
    def __init__(self, names: Names, fake_mode: Any, stamps: bool) -> None:
        self._recorder = Recorder()
        self._graph = self._recorder.graph
        self._names = names
        self._shape_env = fake_mode.shape_env
        self._python_ops: list[PythonOp] = []
        self._leaves: dict[int, torch.Tensor] = {}  # By input index.
        self._scopes: dict[tuple[str, ...], int] = {(): 0}
        self._graph.scopes.append((names.prefix, names.root_type, None))
        self._interpreter = Interpreter(self._recorder, self._python_ops, self._shape_env)
        self._recordings: dict[Any, Recording] | None = {} if stamps else None
        self._private: dict[
            int, int
        ] = {}  # By id, the indices of leaves that one call alone reads.
        self._calls = 0
        self._symbolic = False

    def trace(
        self, module: fx.GraphModule, examples: Sequence[Any], deferred: Collection[fx.Node]
    ) -> JointGraph:
        placeholders = module.graph.find_nodes(op="placeholder")
        boundary, parts = flatten_inputs(placeholders, examples, self._names)
        inputs = [self._add_input(part) for part in parts]
        nested = boundary.nested(inputs)
        self._private = {
            id(inputs[index]): index
            for weights in boundary.outlines
            if type(weights) is list
            for index in leaves(weights)
            if type(index) is int and index not in boundary.shared
            if self._leaves.get(index) is inputs[index]
        }
        histories = [getattr(item, "grad_fn", None) for item in inputs]
        with self._recorder:
            switches = _switches()
            returned = self._run(module, nested)
            if _switches() != switches:
                raise CaptureError("it leaves gradients or autocast switched on or off")
            if not all(map(operator.is_, leaves(nested), leaves(boundary.nested(inputs)))):
                raise UnsupportedDataError("a tensor subclass replaces the tensors that it wraps")
            outputs: list[torch.Tensor] = []
            nodes: Any = module.graph.output_node().args[0]
            left_out = [node in deferred for node in nodes]
            given = [
                _only_sizes(r) if flag else r for r, flag in zip(returned, left_out, strict=True)
            ]
            placed = zip(
                place_results(self._recorder, given, inputs, outputs), left_out, strict=True
            )
            results = [dataclasses.replace(result, is_deferred=flag) for result, flag in placed]
            self._graph.outputs = [(self._recorder.value(item), None) for item in outputs]
            differentiable = dict(enumerate(outputs))
            for index, item in enumerate(inputs):
                if isinstance(item, torch.Tensor) and self._recorder.was_written(item):
                    if item.grad_fn is not histories[index]:
                        differentiable[len(self._graph.outputs)] = item
                    self._update_input(index, item)
            is_symbolic = self._symbolic or self._interpreter.has_made_symbols
            with enable_python_dispatcher() if is_symbolic else contextlib.nullcontext():
                record_backward(self._recorder, differentiable, self._leaves)
        graph = self._graph
        has_effects = any(op.record.has_effects for op in self._python_ops) or any(
            node.effect and not node.op.startswith(("aten.", "lowtide.")) for node in graph.forward
        )
        check_handlers(module.graph, self._interpreter.with_effects, has_effects)
        return JointGraph(
            ir.to_text(graph),
            boundary,
            [getattr(part.example, "device", None) for part in parts],
            self._recorder.constants,
            self._python_ops,
            results,
            labels=[item.label for item in graph.inputs],
            updated=[index for _, index in graph.outputs if index is not None],
            is_random=any(node.random for node in graph.forward),
            has_effects=has_effects,
            has_ops=bool(graph.forward or graph.outputs),
        )

    def _add_input(self, part: Part) -> Any:
        example, real, kind, label = part.example, part.real, part.kind, part.label
        if isinstance(example, SYMBOLIC):
            self._symbolic = True
            self._recorder.add_input(example, kind, label)
            return example
        if not isinstance(example, FakeTensor) or example.layout != torch.strided:
            raise UnsupportedDataError(f"{label} is not a plain, dense tensor")
        fake = fakes.empty(example.shape, example.stride(), example.dtype, example.fake_device)
        if isinstance(example.item_memo, torch.SymFloat) and example.item_memo.node.has_hint():
            fake.item_memo = example.item_memo  # type: ignore[attr-defined]  # A Python float.
        if real.requires_grad:
            self._leaves[len(self._graph.inputs)] = fake.requires_grad_()
            fake = fake if real.is_leaf else _NonLeaf.apply(fake)
        self._recorder.add_input(fake, kind, label)
        return fake

    def _update_input(self, index: int, tensor: torch.Tensor) -> None:
        """The ops have changed the input. They get a copy instead, which is stored at the end."""
        item = self._graph.inputs[index]
        copy, item.value = item.value, ir.Value(tensor)
        self._graph.forward.insert(0, ir.Node("lowtide.snapshot", [item.value], [copy]))
        self._graph.outputs.append((self._recorder.value(tensor), index))

    def _run(self, module: fx.GraphModule, inputs: Sequence[Any]) -> Any:
        values: dict[fx.Node, Any] = {}
        remaining = iter(inputs)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(remaining)
                continue
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            if node.op == "output":
                return args[0]
            if node.op == "get_attr":
                values[node] = attribute_of(module, node.target)
            elif isinstance(node.target, LayerSite):
                values[node] = self._run_layer(node, node.target, [*args[0], *args[1:]])
            else:
                self._calls += 1
                scope = self._scope(stack_of(node))
                site = ir.Site(scope, name_of(node), self._calls, location_of(node))
                values[node] = self._interpreter.run(node, site, args, kwargs)
        raise AssertionError("the graph has no output")

    def _run_layer(self, node: fx.Node, layer: LayerSite, inputs: list[Any]) -> Any:
        around, body, location = stack_of(node), layer.body, location_of(node)
        scopes = [self._scope(around + layer.keys.of(stack)) for stack in body.stacks]
        copy = ir.Copy(scopes, self._calls)
        self._calls += len(body.steps)
        sites = functools.partial(body.site, location)
        self._interpreter.with_effects.add(node)  # Its body has no node under a handler.

        def record(recorder: Recorder, python_ops: list[PythonOp], given: list[Any]) -> Any:
            interpreter = Interpreter(recorder, python_ops, self._shape_env)
            return body.run(given, lambda n, *rest: interpreter.run(n, sites(n), *rest))

        operands = tensors_of(inputs)
        own = {i: self._private[id(t)] for i, t in enumerate(operands) if id(t) in self._private}
        if self._recordings is not None and may_stamp(operands, own):
            key = body, location, kind_of(inputs), *own
            if key not in self._recordings:
                self._recordings[key] = Recording(self._recorder, record, inputs, [*own])
            if self._recordings[key].is_usable:
                call = Call(self._recorder, self._recordings[key], copy)
                return call.forward(operands, own, self._python_ops)
        run = self._interpreter.run
        return body.run(inputs, lambda n, *rest: run(n, copy.site(sites(n)), *rest))

    def _scope(self, stack: Stack) -> int:
        chain: tuple[str, ...] = ()
        for key, kind in stack:
            if (path := self._names.of_module(key)) is None:  # It is no part of the model.
                continue
            parent, chain = self._scopes[chain], (*chain, key)
            if chain not in self._scopes:
                self._scopes[chain] = len(self._graph.scopes)
                self._graph.scopes.append((path, getattr(kind, "__name__", str(kind)), parent))
        return self._scopes[chain]
