"""Runs a captured call again in eager PyTorch, for what the runtime's own backward cannot give."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from lowtide._capture import markers
from lowtide._capture.function_site import FunctionSite
from lowtide._capture.joint.tracer import JointGraph
from lowtide._capture.layers.site import LayerSite
from lowtide._errors import LowtideError
from lowtide._native import C
from lowtide._python_ops.invocation import Invocation
from lowtide._python_ops.settings import Remembered, as_it_was
from lowtide._python_ops.surroundings import Snapshot, Surroundings
from lowtide._state import Precision, RandomState
from lowtide._subclasses import rebuilt
from lowtide._torch.dispatch import outside_transforms
from lowtide._torch.dynamo import attribute_of

_BATCH_NORMS = (torch.nn.functional.batch_norm, markers.batch_norm)


class HiddenState:
    """What a graph changes beside its inputs: generators, and its Functions' Python state."""

    def __init__(self, parts: list[Remembered]) -> None:
        self._parts = parts

    @staticmethod
    def now(generators: Sequence[torch.Generator], writers: Sequence[Invocation]) -> HiddenState:
        snapshots = [Snapshot(Surroundings(invocation)) for invocation in writers]
        return HiddenState([RandomState(generators), *snapshots])

    def again(self) -> HiddenState:
        return HiddenState([part.again() for part in self._parts])

    def restore(self) -> None:
        for part in self._parts:
            part.restore()


class EagerGraph:
    """Dynamo's graph of PyTorch calls, without the fake tensors that hang on it."""

    def __init__(
        self,
        module: fx.GraphModule,
        examples: Sequence[Any],
        trace: JointGraph,
        announce: Callable[[], None],
    ) -> None:
        self.announce = announce  # Says that a backward pass runs outside the budget.
        self.results, self.labels, self.updated = trace.results, trace.labels, trace.updated
        self.has_effects = trace.has_effects
        graph, copies = fx.Graph(), dict[fx.Node, fx.Node]()
        self._returned: Any = graph.graph_copy(module.graph, copies)
        for node in graph.nodes:
            node.meta = {}
        self._nodes = list(graph.nodes)
        self._constants = {
            copies[node]: attribute_of(module, node.target)
            for node in module.graph.find_nodes(op="get_attr")
        }
        inputs = module.graph.find_nodes(op="placeholder")
        self._inputs = [copies[node] for node in inputs]
        self.boundary, self.devices = trace.boundary, trace.devices
        flat = self.boundary.flat(examples)
        tensors = {i: item for i, item in enumerate(flat) if isinstance(item, torch.Tensor)}
        self.arguments = [i for i, item in tensors.items() if type(item) is torch.Tensor]
        self.versioned = [i for i, item in tensors.items() if not item.is_inference()]
        returned: Any = module.graph.output_node().args[0]
        fakes = enumerate(node.meta.get("example_value") for node in returned)
        self.differentiable = {i for i, fake in fakes if getattr(fake, "requires_grad", False)}
        # The updated inputs whose old values have a bearing on the results.
        self.reread = {*self.updated} - {
            place
            for place, node in zip(self.boundary.outlines, inputs, strict=True)
            if place in self.updated
            and place not in self.boundary.shared
            and _is_only_updated(node)
        }

    def run(self, inputs: Sequence[Any], wanted: Sequence[int], keep: Callable[..., Any]) -> Any:
        """`keep` of each of those results, by position. It runs no further than they need."""
        outlines = dict(zip(self._inputs, self.boundary.outlines, strict=True))
        values = dict(self._constants)

        def at_home(index: int) -> Any:
            item = inputs[index]
            return item.to(self.devices[index]) if isinstance(item, torch.Tensor) else item

        def read(node: fx.Node) -> Any:  # Weights that are away come one op or layer at a time.
            return rebuilt(outlines[node], at_home) if node in outlines else values[node]

        waiting = {self._returned[position] for position in wanted}
        last_reader = {used: node for node in self._nodes for used in node.all_input_nodes}
        kept = {}
        for node in self._nodes:
            if wanted and not waiting and len(wanted) < len(self._returned):
                break
            if node not in values and node not in outlines:
                values[node] = run_node(node, *fx.map_arg((node.args, node.kwargs), read))
            if node in waiting:
                waiting.remove(node)
                kept[node] = keep(read(node))
            for used in (node, *node.all_input_nodes):
                if last_reader.get(used, node) is node:
                    values.pop(used, None)
        return {position: kept[self._returned[position]] for position in wanted}


def run_node(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if isinstance(node.target, LayerSite):
        return node.target.run(args, run_node)
    if isinstance(node.target, FunctionSite):
        return node.target.apply(args)
    if isinstance(node.target, str):
        return getattr(args[0], node.target)(*args[1:], **kwargs)
    return node.target(*args, **kwargs)


def _is_only_updated(node: fx.Node) -> bool:
    """As are the statistics and the counter of a batch norm in training."""
    return all(
        (user.target in _BATCH_NORMS and user.args[5:6] == (True,) and node in user.args[1:3])
        or (user.target == "add_" and user.args[0] is node and not user.users)
        for user in node.users
    )


class Replay:
    """For one call. It serves a backward that is differentiated, batched or watched."""

    def __init__(self, graph: EagerGraph, inputs: Sequence[Any], state: HiddenState | None) -> None:
        self.graph, self._state, self._precision = graph, state, Precision.current()
        self.inputs = list(inputs)
        for index in graph.arguments:
            self.inputs[index] = _pinned(inputs[index])
        self._versions = {index: inputs[index]._version for index in graph.versioned}
        # Set while some of the inputs have let go of their memory. It gives that back.
        self.restorer: Callable[[], None] | None = None

    def restore(self) -> None:
        if self.restorer is not None:
            self.restorer()

    def before_updates(self, spare: int) -> None:
        for index in self.graph.updated:
            tensor = self.inputs[index]
            if index not in self.graph.reread:
                self._versions.pop(index, None)
            elif tensor.nbytes <= max(spare, C.SNAPSHOT_LIMIT):
                spare -= tensor.nbytes
                self.inputs[index] = tensor.clone()
                self._versions.pop(index, None)

    def start(self, inputs: list[int], outputs: list[int]) -> Pass:
        self.graph.announce()
        stand_ins, results = self.differentiable(range(len(self.graph.results)))
        return Pass(
            {index: stand_ins[index] for index in inputs}, self._outputs(results), set(outputs)
        )

    def values(self, wanted: Sequence[int]) -> dict[int, torch.Tensor]:
        """Those results, without history and on the host."""
        with self._as_it_was(), torch.no_grad():
            inputs = self._working(self.inputs)
            return self.graph.run(inputs, wanted, lambda t: t.detach().to("cpu", copy=True))  # type: ignore[no-any-return]

    def differentiable(self, wanted: Sequence[int]) -> tuple[list[Any], dict[int, Any]]:
        """Stand-ins for the inputs, which have none of their hooks, and those results from them.

        An updated input is among the results, under minus one minus its index.
        """
        with self._as_it_was(), torch.enable_grad():
            stand_ins = [
                item.view_as(item) if getattr(item, "requires_grad", False) else item
                for item in self.inputs
            ]
            inputs = self._working(stand_ins)
            results = self.graph.run(inputs, wanted, lambda value: value)
        return stand_ins, results | {-1 - index: inputs[index] for index in self.graph.updated}

    def _working(self, inputs: list[Any]) -> list[Any]:
        updated = set(self.graph.updated)
        return [
            item.to(device, copy=True) if index in updated else item
            for index, (item, device) in enumerate(zip(inputs, self.graph.devices, strict=True))
        ]

    def _outputs(self, results: dict[int, Any]) -> list[Any]:
        """In the order of the runtime's graph."""
        found: dict[int, Any] = {}
        for position, result in enumerate(self.graph.results):
            if result.base is not None:
                found.setdefault(result.base, results[position]._base)
            found[result.index] = results[position]
        returned = [found[index] for index in sorted(found) if index >= len(self.inputs)]
        return [*returned, *(results[-1 - index] for index in self.graph.updated)]

    @contextlib.contextmanager
    def _as_it_was(self) -> Iterator[None]:
        self.restore()
        lead = "the call would have to be repeated in eager PyTorch, but"
        if self.graph.has_effects:
            raise LowtideError(f"{lead} it has side effects; call the model's `module` instead")
        for index, version in self._versions.items():
            if self.inputs[index]._version != version:
                label = self.graph.labels[index]
                raise LowtideError(f"{lead} {label} has been modified by an inplace operation")
        with (
            outside_transforms(),
            torch.inference_mode(False),
            self._precision.applied(),
            as_it_was(self._state),
        ):
            yield


def _pinned(tensor: torch.Tensor) -> torch.Tensor:
    """With its present history. A later one may lead to the call, which holds the replay."""
    if not tensor.requires_grad:
        return tensor.detach()
    return tensor if tensor.is_leaf else C.with_same_history(tensor)


class Pass:
    """One backward over a replay. What reaches one of `stops` goes no further until it returns
    in that output's tangent, since the output's hooks must see all of its gradient."""

    def __init__(self, inputs: dict[int, Any], outputs: list[Any], stops: set[int]) -> None:
        self._inputs, self.outputs, self._stops = inputs, outputs, stops
        self._tangents: dict[int, torch.Tensor] = {}
        self._sums: dict[tuple[bool, int], torch.Tensor] = {}

    def deliver(self, output: int, tangent: torch.Tensor) -> None:
        self._tangents[output] = tangent

    def take(self, is_output: bool, index: int) -> torch.Tensor | None:
        if self._tangents:
            self._propagate()
        return self._sums.pop((is_output, index), None)

    def _propagate(self) -> None:
        tangents, self._tangents = self._tangents, {}
        stops = {k: self.outputs[k] for k in self._stops - tangents.keys()}
        targets = {(False, i): item for i, item in self._inputs.items()}
        targets |= {(True, k): item for k, item in stops.items()}
        with contextlib.ExitStack() as hooks:
            for stop in stops.values():
                hooks.enter_context(stop.grad_fn.register_prehook(_withholding(stop.output_nr)))
            gradients = torch.autograd.grad(
                [self.outputs[k] for k in tangents],
                list(targets.values()),
                list(tangents.values()),
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
                allow_unused=True,
            )
        for key, gradient in zip(targets, gradients, strict=True):
            if gradient is not None:
                self._sums[key] = self._sums[key] + gradient if key in self._sums else gradient


def _withholding(slot: int) -> Callable[..., Any]:
    return lambda gradients: (*gradients[:slot], None, *gradients[slot + 1 :])
