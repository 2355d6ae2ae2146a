"""Computes real values in the middle of capture, and leaves no trace of having done so."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import fx

from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._capture.layers.site import LayerSite
from lowtide._capture.remote_weights import weights_at_home
from lowtide._state import Precision, preserved_randomness
from lowtide._torch.autograd import set_grad_enabled
from lowtide._torch.fake import unset_fake_temporarily


@contextlib.contextmanager
def real_execution(generators: Sequence[torch.Generator]) -> Iterator[None]:
    """Leaves the fake mode; random numbers that are drawn inside will be drawn again later."""
    with (
        unset_fake_temporarily(),
        torch.no_grad(),
        preserved_randomness(generators),
        weights_at_home(),
    ):
        yield


def evaluate(output_graph: Any, wanted: Sequence[Any], precision: Precision) -> list[Any]:
    """Runs what Dynamo has traced so far on the real inputs, and gives the values of `wanted`.

    Call it inside real_execution(). `precision` is the autocast state in which the call began.
    """
    targets = [item for item in wanted if isinstance(item, fx.Node)]
    nodes = _nodes_to_run(output_graph.graph, targets)
    last_reader = {read: node for node in nodes for read in node.all_input_nodes}
    values: dict[fx.Node, Any] = {}
    with precision.applied():
        for node in nodes:
            values[node] = _run(node, values, output_graph)
            for read in node.all_input_nodes:
                if last_reader[read] is node and read not in targets:
                    del values[read]
    return [values[item] if isinstance(item, fx.Node) else item for item in wanted]


def _nodes_to_run(graph: fx.Graph, targets: list[fx.Node]) -> list[fx.Node]:
    """Any node may matter, through the generator or a write, unless the targets need no weight."""
    weighted: set[fx.Node] = set()
    for node in graph.nodes:
        example = node.meta.get("example_value")
        examples = example if type(example) is list else [example]
        is_trained = any(getattr(item, "requires_grad", False) for item in examples)
        if is_trained or weighted.intersection(node.all_input_nodes):
            weighted.add(node)
    ancestors, pending = set(targets), list(targets)
    while pending:
        fresh = set(pending.pop().all_input_nodes) - ancestors
        ancestors |= fresh
        pending += fresh
    draws = any("rand" in str(node.target) or "bernoulli" in str(node.target) for node in ancestors)
    draws |= any(isinstance(node.target, LayerSite) for node in ancestors)  # Its nodes may.
    if draws or weighted.intersection(targets):
        return list(graph.nodes)
    return [node for node in graph.nodes if node not in weighted]


def _run(node: fx.Node, values: dict[fx.Node, Any], output_graph: Any) -> Any:
    if node.op == "placeholder":
        return _real_input(node)
    if node.op == "get_attr":
        return output_graph.nn_modules[node.target]
    return _call(node, *fx.map_arg((node.args, node.kwargs), values.__getitem__))


def _call(node: fx.Node, args: Any, kwargs: Any) -> Any:
    if node.target is set_grad_enabled:
        return None
    if isinstance(node.target, LayerSite):
        return node.target.run(args, _call)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    assert callable(node.target)
    return node.target(*args, **kwargs)


def _real_input(node: fx.Node) -> Any:
    real = node.meta["grapharg"].example
    if isinstance(real, SYMBOLIC):
        return real.node.hint
    if type(real) is list:  # A repeated layer's weights, none of which counts a version.
        return [_protected(weight, changes=False) for weight in real]
    if not isinstance(real, torch.Tensor):
        return real
    return _protected(real, node.meta["example_value"]._version not in (0, real._version))


def _protected(real: torch.Tensor, changes: bool) -> torch.Tensor:
    # Batch norm changes its statistics, which are vectors, without counting a version.
    if changes or (real.dim() <= 1 and not isinstance(real, torch.nn.Parameter)):
        return real.detach().clone()
    return real
