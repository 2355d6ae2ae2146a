"""Runs Dynamo's graph forward and backward on fake tensors, and returns the joint graph."""

from __future__ import annotations

import contextlib
import dataclasses
import operator
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import rebind_unbacked

from lowtide._capture import ir
from lowtide._capture.backward import record_backward
from lowtide._capture.boundary import Boundary, Part, flatten_inputs
from lowtide._capture.function_site import FunctionSite
from lowtide._capture.handlers import check_handlers
from lowtide._capture.markers import MOMENTUM, batch_norm, expect_branch
from lowtide._capture.recorder import Recorder
from lowtide._capture.resizing import interpolate
from lowtide._capture.results import Result, as_tensor, place_results
from lowtide._capture.sources import Names, location_of
from lowtide._capture.symbols import SYMBOLIC
from lowtide._errors import CaptureError, UnsupportedDataError
from lowtide._python_ops.runtime import PythonOp
from lowtide._state import Precision
from lowtide._subclasses import leaves

# Calls that give nothing and run no op: checks that guards make, and switches that are set back.
_HARMLESS = re.compile(
    r"autocast|grad_enabled|inference_mode|sdp|_check|_assert|_log_api_usage|setitem|_foreach"
    r"|saved_tensors_hooks|_dual_level|requires_grad_allowed|_layer_stack|lazy_load"
)


@dataclass
class Trace:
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


def trace(
    module: fx.GraphModule, examples: Sequence[Any], names: Names, deferred: Collection[fx.Node]
) -> Trace:
    fake_mode = detect_fake_mode()
    assert fake_mode is not None
    recorder = Recorder()
    allowed = fake_mode.allow_non_fake_inputs
    fake_mode.allow_non_fake_inputs = True  # Constants of the graph.
    try:
        with fake_mode, _restored_grad_mode(), Precision.current().kept():
            return _Tracer(recorder, names, fake_mode).trace(module, examples, deferred)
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
    def __init__(self, recorder: Recorder, names: Names, fake_mode: Any) -> None:
        self._recorder = recorder
        self._graph = recorder.graph
        self._names = names
        self._shape_env = fake_mode.shape_env
        self._python_ops: list[PythonOp] = []
        self._leaves: dict[int, torch.Tensor] = {}  # By input index.
        self._scopes: dict[tuple[str, ...], int] = {(): 0}
        self._graph.scopes.append((names.prefix, names.root_type, None))
        self._with_effects: set[fx.Node] = set()
        self._calls = 0
        self._symbolic = False

    def trace(
        self, module: fx.GraphModule, examples: Sequence[Any], deferred: Collection[fx.Node]
    ) -> Trace:
        placeholders = module.graph.find_nodes(op="placeholder")
        boundary, parts = flatten_inputs(placeholders, examples, self._names)
        inputs = [self._add_input(part) for part in parts]
        nested = boundary.nested(inputs)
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
            with self._dispatcher(python=self._symbolic):
                record_backward(self._recorder, differentiable, self._leaves)
        graph = self._graph
        has_effects = any(op.record.has_effects for op in self._python_ops) or any(
            node.effect and not node.op.startswith(("aten.", "lowtide.")) for node in graph.forward
        )
        check_handlers(module.graph, self._with_effects, has_effects)
        return Trace(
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
        )

    def _add_input(self, part: Part) -> Any:
        example, real, kind, label = part.example, part.real, part.kind, part.label
        if isinstance(example, SYMBOLIC):
            self._symbolic = True
            self._recorder.add_input(example, kind, label)
            return example
        if not isinstance(example, torch._subclasses.FakeTensor) or example.layout != torch.strided:
            raise UnsupportedDataError(f"{label} is not a plain, dense tensor")
        fake = torch.empty_strided(
            example.shape, example.stride(), dtype=example.dtype, device=example.device
        )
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
                values[node] = fx.graph_module._get_attr(module, node.target)
                continue
            site = self._recorder.site = self._site(node)
            first = torch._C._autograd._get_sequence_nr()
            recorded = len(self._recorder.nodes)
            try:
                values[node] = self._call(node, args, kwargs)
                self._note_effects(node, values[node], self._recorder.nodes[recorded:])
            except CaptureError as error:
                raise type(error)(f"{error} ({site.location})") from None
            for number in range(first, torch._C._autograd._get_sequence_nr()):
                self._recorder.backward_sites.setdefault(number, site)
            if self._shape_env.pending_fresh_unbacked_symbols:
                self._symbolic = True
                rebind_unbacked(self._shape_env, node, values[node])
                self._shape_env.pending_fresh_unbacked_symbols.clear()
        raise AssertionError("the graph has no output")

    def _note_effects(self, node: fx.Node, result: Any, recorded: list[ir.Node]) -> None:
        if result is None or any(op.effect or op.writes or op.random for op in recorded):
            self._with_effects.add(node)
        name = getattr(node.target, "__name__", str(node.target))
        if result is None and not recorded and not _HARMLESS.search(name):
            raise CaptureError(f"{name} has an effect that is not an op's")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if isinstance(target, FunctionSite):
            return target.trace(self._recorder, self._python_ops, args)
        if target is expect_branch:
            self._recorder.emit("lowtide.expect", [as_tensor(args[0]), args[1]])
            return None
        if isinstance(target, torch._ops.HigherOrderOperator) or node.op == "call_module":
            raise CaptureError(f"{getattr(target, '__name__', target)} is not supported")
        if node.op == "call_method":
            target, args = getattr(args[0], str(target)), args[1:]
        if target is torch.nn.functional.interpolate:
            target = interpolate
        assert callable(target)
        recorded = len(self._recorder.nodes)
        if target is batch_norm:
            result = batch_norm(*args)
            for done in self._recorder.nodes[recorded:]:
                done.arguments = [
                    args[6] if isinstance(a, float) and a == MOMENTUM else a for a in done.arguments
                ]
            return result
        self._recorder.may_fix_sizes = False
        try:
            return target(*args, **kwargs)
        except RuntimeError as error:
            # PyTorch's C++ composites give eager's exact ops, but some need concrete sizes.
            if not re.search("symbolic|SymInt|data-dependent", str(error)):
                raise
            if any(done.random or done.writes for done in self._recorder.nodes[recorded:]):
                raise
        finally:
            self._recorder.may_fix_sizes = True
        with self._dispatcher(python=True):
            return target(*args, **kwargs)

    @contextlib.contextmanager
    def _dispatcher(self, python: bool) -> Iterator[None]:
        with enable_python_dispatcher() if python else contextlib.nullcontext():
            yield

    def _site(self, node: fx.Node) -> ir.Site:
        chain: tuple[str, ...] = ()
        for key, (_, kind) in node.meta.get("nn_module_stack", {}).items():
            if (path := self._names.of_module(key)) is None:  # It is no part of the model.
                continue
            parent, chain = self._scopes[chain], (*chain, key)
            if chain not in self._scopes:
                self._scopes[chain] = len(self._graph.scopes)
                self._graph.scopes.append((path, getattr(kind, "__name__", str(kind)), parent))
        target = node.target
        name = (
            target.name if isinstance(target, FunctionSite) else getattr(target, "__name__", target)
        )
        self._calls += 1
        return ir.Site(self._scopes[chain], str(name), self._calls, location_of(node))
