"""Records a repeated layer's ops once, and puts a stamp of them into the graph for each call.

The recording is made apart from the graph, on tensors of its own. In the graph's autograd, a call
is a chain of stand-ins: one for each gradient that the layer gives an operand, in the order in
which the layer's own nodes would give them. So the engine adds gradients up as it does in eager.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._capture.joint import ir
from lowtide._capture.joint.recorder import Recorder, Unstampable
from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._capture.layers import fakes
from lowtide._python_ops.runtime import PythonOp
from lowtide._subclasses import leaves, outline, rebuilt
from lowtide._torch.pytree import tree_leaves

_PYTHON_OPS = ("lowtide.python", "lowtide.python_backward")

# Runs a body under that recorder, which collects those PythonOps, on those inputs.
Run = Callable[[Recorder, list[PythonOp], list[Any]], Sequence[torch.Tensor]]


@dataclass(frozen=True)
class _Edge:
    """A result of one of the layer's autograd nodes that is a gradient of an operand."""

    node: Any
    slot: int
    operand: int


@dataclass
class _Backward:
    seeds: list[ir.Value | None]  # By output.
    stretches: list[list[ir.Node]]  # Before each edge's gradient, and after the last.
    gradients: list[tuple[torch.Tensor, ir.Value] | None]  # By edge.


class Recording:
    """One body's ops, for operands of one kind. `own` are the weights that only one call reads."""

    def __init__(self, main: Recorder, run: Run, inputs: list[Any], own: Sequence[int]) -> None:
        self._recorder = recorder = Recorder()
        self.python_ops: list[PythonOp] = []
        self._own = own
        self._backwards: dict[Any, _Backward] = {}
        with main.paused():
            self._operands = [fakes.like_with_history(t) for t in tensors_of(inputs)]
            self.operands = [recorder.new_root(tensor) for tensor in self._operands]
            fresh = iter(self._operands)
            inputs = rebuilt(
                outline(inputs, lambda leaf, _: leaf),
                lambda leaf: next(fresh) if torch.is_tensor(leaf) else leaf,
            )
            with recorder:
                self._outputs = run(recorder, self.python_ops, inputs)
            self.outputs = [(tensor, recorder.value(tensor)) for tensor in self._outputs]
        self.forward = self._finished(recorder.nodes)
        self.is_random = any(node.random for node in self.forward)
        self._defined = {*self.operands, *_results(self.forward)}
        links = [*self._links()]
        ends = {t.grad_fn: index for index, t in enumerate(self._operands) if t.grad_fn}
        edges = (_Edge(node, slot, ends[to]) for node, slot, to in links if to in ends)
        # The engine runs the latest node first.
        self.edges = sorted(edges, key=lambda edge: (-edge.node._sequence_nr(), edge.slot))
        self.makers = {tensor.grad_fn for tensor in self._outputs if tensor.grad_fn}
        storages = [*map(fakes.storage_of, (*self._operands, *self._outputs))]
        self.is_usable = (
            not recorder.constants
            and len({*storages}) == len(storages)
            and all(map(fakes.is_ordinary, self._outputs))
            and not any(map(recorder.was_written, self._operands))
            and not any(map(_is_irregular, self.forward))
            # The hooks of an output must see what the layer's own nodes add to its gradient.
            and self.makers.isdisjoint(to for _, _, to in links)
        )

    def _links(self) -> Iterator[tuple[Any, int, Any]]:
        """Each of the layer's autograd nodes, with a slot of its results and where that goes."""
        pending: list[Any] = [*{tensor.grad_fn for tensor in self._outputs if tensor.grad_fn}]
        seen = {None, *pending, *(tensor.grad_fn for tensor in self._operands)}
        while pending:
            node = pending.pop()
            for slot, (target, _) in enumerate(node.next_functions):
                yield node, slot, target
                if target not in seen:
                    seen.add(target)
                    pending.append(target)

    def site_of(self, node: Any) -> ir.Site:
        return self._recorder.backward_sites.get(node._sequence_nr(), ir.Site())

    def backward(self, main: Recorder, given: Sequence[torch.Tensor | None]) -> _Backward:
        key = tuple(map(fakes.metadata, given))
        if key not in self._backwards:
            if not all(item is None or fakes.is_ordinary(item) for item in given):
                raise Unstampable
            with main.paused():
                seeds = [None if item is None else fakes.like(item) for item in given]
                self._backwards[key] = self._record_backward(seeds)
        return self._backwards[key]

    def _record_backward(self, seeds: list[torch.Tensor | None]) -> _Backward:
        recorder = self._recorder
        nodes = recorder.nodes = []
        made = _Backward([s if s is None else recorder.new_root(s) for s in seeds], [], [])
        ends: dict[_Edge, int] = {}
        found: dict[_Edge, tuple[torch.Tensor, ir.Value]] = {}

        def take(node: Any, gradients: tuple[Any, ...], _: Any) -> tuple[Any, ...]:
            kept = list(gradients)
            for edge in (edge for edge in self.edges if edge.node is node):
                if (gradient := kept[edge.slot]) is not None:
                    found[edge], kept[edge.slot] = (gradient, recorder.value(gradient)), None
                ends[edge] = len(nodes)
            return tuple(kept)

        def finish(operand: int, gradient: torch.Tensor | None) -> None:
            if gradient is not None:
                recorder.emit("lowtide.gradient", [ir.Slot("input", operand), gradient])

        wanted = [tensor for tensor in self._operands if tensor.requires_grad]
        hooks = [n.register_hook(functools.partial(take, n)) for n in {e.node for e in self.edges}]
        hooks += [self._operands[i].register_hook(functools.partial(finish, i)) for i in self._own]
        seeded = [(o, s) for o, s in zip(self._outputs, seeds, strict=True) if s is not None]
        try:
            with recorder:
                outputs, given = zip(*seeded, strict=True)
                torch.autograd.grad(outputs, wanted, given, retain_graph=True, allow_unused=True)
        finally:
            for hook in hooks:
                hook.remove()
        # An edge that the engine never reaches would still lead its stand-in to earlier nodes.
        if [*ends] != self.edges:
            raise Unstampable
        bounds = [0, *ends.values(), len(self._finished(nodes))]
        made.stretches = [nodes[start:end] for start, end in itertools.pairwise(bounds)]
        made.gradients = [found.get(edge) for edge in self.edges]
        self._check_backward(made, nodes)
        return made

    def _check_backward(self, made: _Backward, nodes: list[ir.Node]) -> None:
        """It must change nothing that it did not make, and need nothing of another recording."""
        results = set(_results(nodes))
        known = self._defined | results | {*made.seeds}
        read = [a for n in nodes for a in tree_leaves(n.arguments) if isinstance(a, ir.Value)]
        gradients = [gradient for gradient in made.gradients if gradient is not None]
        if (
            self._recorder.constants
            or any(map(_is_irregular, nodes))
            or not known.issuperset([*read, *(value for _, value in gradients)])
            or not results.issuperset(t.root or t for node in nodes for t, _ in node.writes)
            or not all(fakes.is_ordinary(tensor) for tensor, _ in gradients)
        ):
            raise Unstampable

    @staticmethod
    def _finished(nodes: list[ir.Node]) -> list[ir.Node]:
        for node in nodes:
            if node.op in _PYTHON_OPS:
                node.arguments[0] = ir.Slot("python", node.arguments[0])
        return nodes


def tensors_of(inputs: list[Any]) -> list[torch.Tensor]:
    return [leaf for leaf in leaves(inputs) if isinstance(leaf, torch.Tensor)]


def may_stamp(operands: list[torch.Tensor], own: Collection[int]) -> bool:
    """Autocast casts a leaf once for all layers, and such a cast would be no layer's own."""
    shared = (tensor for index, tensor in enumerate(operands) if index not in own)
    has_shared_leaf = any(tensor.requires_grad and tensor.is_leaf for tensor in shared)
    return not has_shared_leaf and all(map(fakes.is_ordinary, operands))


def kind_of(inputs: list[Any]) -> tuple[Any, ...]:
    """Calls of one body and kind run the same ops."""
    return fakes.switches(), *map(fakes.metadata, leaves(inputs))


def _results(nodes: list[ir.Node]) -> Iterator[ir.Value]:
    for node in nodes:
        yield from (value for value in node.results if value is not None)
        yield from (value for _, value in node.writes)


def _is_irregular(node: ir.Node) -> bool:
    """It defines a symbol, or has an effect that the tracer must know of."""
    is_foreign = node.effect and not node.op.startswith(("aten.", "lowtide."))
    return is_foreign or any(
        value and isinstance(value.example, SYMBOLIC) for value in node.results
    )


class Call:
    """One call's stamps."""

    def __init__(self, recorder: Recorder, recording: Recording, copy: ir.Copy) -> None:
        self._recorder, self._recording, self._copy = recorder, recording, copy
        self._backward: _Backward | None = None
        self._tensors: dict[ir.Value, torch.Tensor] = {}  # By the recording's value.
        recorder.helpers.append(self)

    def forward(
        self, operands: list[torch.Tensor], own: dict[int, int], python_ops: list[PythonOp]
    ) -> tuple[torch.Tensor, ...]:
        """`own` gives the input index of each operand that is a weight of this call's alone."""
        recorder, recording, slots = self._recorder, self._recording, self._copy.slots
        slots |= {ir.Slot("input", operand): index for operand, index in own.items()}
        for index, op in enumerate(recording.python_ops):
            slots[ir.Slot("python", index)] = len(python_ops)
            python_ops.append(dataclasses.replace(op))
        for value, tensor in zip(recording.operands, operands, strict=True):
            self._bring_in(value, tensor)
        self._stamp(recording.forward)
        weak = weakref.proxy(self)  # Autograd's node holds its ctx, and the recorder its results.
        with recorder.paused(), torch.enable_grad():
            link = _Start.apply(weak, operands[next(iter(own))]) if own else None
            for index, edge in reversed(list(enumerate(recording.edges))):
                link = _Gradient.apply(weak, index, link, operands[edge.operand])
                self._stand_for(link.grad_fn, edge.node)
            outputs: tuple[torch.Tensor, ...] = _Outputs.apply(weak, link)
        if maker := next((output.grad_fn for output in outputs if output.grad_fn), None):
            self._stand_for(maker, min(recording.makers, key=lambda node: node._sequence_nr()))
        return outputs

    def _stand_for(self, stand_in: Any, node: Any) -> None:
        site = self._copy.site(self._recording.site_of(node))
        self._recorder.backward_sites[stand_in._sequence_nr()] = site

    def outputs(self, ctx: Any) -> tuple[torch.Tensor, ...]:
        pairs = self._recording.outputs
        made = [self._bring_out(*pair) for pair in pairs]
        constant = [new for new, (old, _) in zip(made, pairs, strict=True) if not old.requires_grad]
        ctx.mark_non_differentiable(*constant)
        return tuple(made)

    def start_backward(self, given: Sequence[torch.Tensor | None]) -> None:
        if all(item is None for item in given):
            raise Unstampable  # The layer's own nodes would each decide what that means.
        self._backward = self._recording.backward(self._recorder, given)
        for value, tensor in zip(self._backward.seeds, given, strict=True):
            if value is not None and tensor is not None:
                self._bring_in(value, tensor)
        self._stamp(self._backward.stretches[0])

    def gradient(self, edge: int) -> torch.Tensor | None:
        assert self._backward is not None
        if edge:
            self._stamp(self._backward.stretches[edge])
        if (gradient := self._backward.gradients[edge]) is None:
            return None
        with self._recorder.paused():
            return self._bring_out(*gradient)

    def finish_backward(self) -> None:
        assert self._backward is not None
        if self._recording.edges:
            self._stamp(self._backward.stretches[-1])

    def _stamp(self, nodes: list[ir.Node]) -> None:
        if nodes:
            self._recorder.nodes.append(
                ir.Stamp("", [], random=self._recording.is_random, nodes=nodes, copy=self._copy)
            )

    def _bring_in(self, value: ir.Value, tensor: torch.Tensor) -> None:
        self._tensors[value] = tensor
        self._copy.values[value] = self._recorder.value(tensor)
        self._recorder.seal(tensor)

    def _bring_out(self, example: torch.Tensor, value: ir.Value) -> torch.Tensor:
        if value not in self._tensors:
            tensor = self._tensors[value] = fakes.like(example)
            self._recorder.adopt_sealed(tensor, self._copy.value(value))
        return self._tensors[value]


class _Start(torch.autograd.Function):
    """Last in backward. Through a weight of the layer's, it makes the engine run the chain."""

    @staticmethod
    def forward(ctx: Any, call: Call, weight: torch.Tensor) -> torch.Tensor:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return fakes.token()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[None, None]:
        ctx.call.finish_backward()
        return None, None


class _Gradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, edge: int, link: Any, operand: torch.Tensor) -> torch.Tensor:
        ctx.call, ctx.edge = call, edge
        ctx.set_materialize_grads(False)
        return fakes.token()

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[torch.Tensor | None, ...]:
        return None, None, None, ctx.call.gradient(ctx.edge)


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Call, link: Any) -> tuple[torch.Tensor, ...]:
        ctx.call = call
        ctx.set_materialize_grads(False)
        return call.outputs(ctx)

    @staticmethod
    def backward(ctx: Any, *given: torch.Tensor | None) -> tuple[None, None]:
        ctx.call.start_backward(given)
        return None, None
