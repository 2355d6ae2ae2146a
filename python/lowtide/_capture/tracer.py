"""Runs Dynamo's graph forward and backward on fake tensors, and returns the joint graph."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._guards import detect_fake_mode
from torch.fx.experimental.symbolic_shapes import rebind_unbacked

from lowtide._capture import ir
from lowtide._capture.backward import record_backward
from lowtide._capture.function_site import FunctionSite
from lowtide._capture.markers import MOMENTUM, batch_norm, expect_branch
from lowtide._capture.recorder import Recorder
from lowtide._capture.resizing import interpolate
from lowtide._capture.sources import Names, location_of
from lowtide._capture.symbols import SYMBOLIC
from lowtide._errors import CaptureError, UnsupportedDataError
from lowtide._python_ops.runtime import PythonOp


@dataclass(frozen=True)
class Result:
    """Where one result of Dynamo's graph is found among the inputs and the runtime's outputs."""

    index: int
    is_number: bool = False
    # For a view of an input or of another result: what it must be a view of, for autograd too.
    base: int | None = None


@dataclass
class Trace:
    text: str
    constants: list[torch.Tensor]
    python_ops: list[PythonOp]
    results: list[Result]


def trace(module: fx.GraphModule, examples: Sequence[Any], names: Names) -> Trace:
    fake_mode = detect_fake_mode()
    assert fake_mode is not None
    recorder = Recorder()
    allowed = fake_mode.allow_non_fake_inputs
    fake_mode.allow_non_fake_inputs = True  # Constants of the graph.
    try:
        with fake_mode, _restored_grad_mode():
            return _Tracer(recorder, names, fake_mode).trace(module, examples)
    finally:
        fake_mode.allow_non_fake_inputs = allowed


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
        self._calls = 0
        self._symbolic = False

    def trace(self, module: fx.GraphModule, examples: Sequence[Any]) -> Trace:
        placeholders = module.graph.find_nodes(op="placeholder")
        inputs = [self._add_input(*pair) for pair in zip(placeholders, examples, strict=True)]
        histories = [getattr(item, "grad_fn", None) for item in inputs]
        with self._recorder:
            returned = self._run(module, inputs)
            outputs: list[torch.Tensor] = []
            results = self._place_results(returned, inputs, outputs)
            self._graph.outputs = [(self._recorder.value(item), None) for item in outputs]
            differentiable = dict(enumerate(outputs))
            for index, item in enumerate(inputs):
                if isinstance(item, torch.Tensor) and self._recorder.was_written(item):
                    if item.grad_fn is not histories[index]:
                        differentiable[len(self._graph.outputs)] = item
                    self._update_input(index, item)
            with self._dispatcher(python=self._symbolic):
                record_backward(self._recorder, differentiable, self._leaves)
        return Trace(ir.to_text(self._graph), self._recorder.constants, self._python_ops, results)

    def _add_input(self, node: fx.Node, real: Any) -> Any:
        example = node.meta["example_value"]
        kind, label = self._names.of_input(real, node)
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

    def _place_results(
        self, returned: Sequence[Any], inputs: list[Any], outputs: list[torch.Tensor]
    ) -> list[Result]:
        places = {id(item): index for index, item in enumerate(inputs)}

        def place(tensor: torch.Tensor) -> int:
            if id(tensor) not in places:
                places[id(tensor)] = len(inputs) + len(outputs)
                outputs.append(tensor)
            return places[id(tensor)]

        def base_of(tensor: torch.Tensor) -> torch.Tensor:
            return tensor if tensor._base is None else tensor._base

        tensors = {id(item): item for item in [*inputs, *returned] if torch.is_tensor(item)}
        sharing = Counter(id(base_of(tensor)) for tensor in tensors.values())
        results = []
        for item in returned:
            if not isinstance(item, torch.Tensor):
                results.append(Result(place(_as_tensor(item)), is_number=True))
            elif item._base is not None and item.requires_grad and sharing[id(item._base)] > 1:
                if item.dtype != item._base.dtype:
                    raise CaptureError("an output is a view of another one with another dtype")
                results.append(Result(place(item), base=place(item._base)))
            else:
                results.append(Result(place(item)))
        return results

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
            try:
                values[node] = self._call(node, args, kwargs)
            except CaptureError as error:
                raise type(error)(f"{error} ({site.location})") from None
            for number in range(first, torch._C._autograd._get_sequence_nr()):
                self._recorder.backward_sites.setdefault(number, site)
            if self._shape_env.pending_fresh_unbacked_symbols:
                self._symbolic = True
                rebind_unbacked(self._shape_env, node, values[node])
                self._shape_env.pending_fresh_unbacked_symbols.clear()
        raise AssertionError("the graph has no output")

    def _call(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        target = node.target
        if isinstance(target, FunctionSite):
            return target.trace(self._recorder, self._python_ops, args)
        if target is expect_branch:
            self._recorder.emit("lowtide.expect", [_as_tensor(args[0]), args[1]])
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


def _as_tensor(number: Any) -> torch.Tensor:
    if isinstance(number, torch.Tensor):
        return number
    if isinstance(number, (bool, torch.SymBool)):
        return torch.scalar_tensor(number, dtype=torch.bool, device="cpu")
    if isinstance(number, (int, torch.SymInt)):
        return torch.scalar_tensor(number, dtype=torch.int64, device="cpu")
    if isinstance(number, (float, torch.SymFloat)):
        return torch.scalar_tensor(number, dtype=torch.float64, device="cpu")
    raise CaptureError(f"the model returns a {type(number).__name__} from inside its graph")
