"""Decides, for each module that Dynamo is about to trace, whether it repeats an earlier call."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from lowtide._capture.function_calls import FunctionCalls
from lowtide._capture.handlers import is_under_handler
from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, fake_of, is_tensor
from lowtide._capture.layers.changes import Changes
from lowtide._capture.layers.reads import Unrepeatable, chain
from lowtide._capture.layers.routes import Routes
from lowtide._capture.layers.template import Template

MIN_LAYERS = 3  # Of one shape. With fewer, a template costs about what it saves.
_MAX_UNUSED = 3  # Templates of one shape beyond its repeats. Then its parts get their turn.


@dataclass
class _Family:
    """The modules of one shape."""

    remaining: int
    credit: int = _MAX_UNUSED


def _is_sized(weight: torch.Tensor) -> bool:
    return not (torch.nn.parameter.is_lazy(weight) or weight.is_nested)


def _families(model: torch.nn.Module) -> dict[int, _Family]:
    """By id, for the modules that have parts and are alike in classes and weights' shapes."""
    shapes: dict[int, int] = {}

    def shape_of(module: torch.nn.Module) -> int:
        if id(module) not in shapes:
            shapes[id(module)] = 0  # A module may be a part of its own part.
            weights = [
                w.shape for w in module._parameters.values() if w is not None and _is_sized(w)
            ]
            parts = [shape_of(part) for part in module._modules.values() if part is not None]
            shapes[id(module)] = hash((type(module), *weights, *parts))
        return shapes[id(module)]

    groups = collections.defaultdict(list)
    for module in model.modules():
        if module._modules:
            groups[shape_of(module)].append(id(module))
    large = [(ids, _Family(len(ids))) for ids in groups.values() if len(ids) >= MIN_LAYERS]
    return {key: family for ids, family in large for key in ids}


@dataclass
class _Tracing:
    """A call that Dynamo is tracing, and that may become a template."""

    arguments: Arguments
    versions: dict[int, tuple[torch.Tensor, int]]  # By id, of the tensors that it did not make.
    has_effect: bool = False

    def watch(self, fake: Any) -> None:
        if torch.is_tensor(fake) and not fake.is_inference():
            self.versions.setdefault(id(fake), (fake, fake._version))

    def has_written(self) -> bool:
        return any(fake._version != then for fake, then in self.versions.values())


class EqualLayers:
    """For one capture. Dynamo may start that again, with another graph."""

    def __init__(self, model: torch.nn.Module, functions: FunctionCalls) -> None:
        self._model, self._functions = model, functions
        self.forget()

    def forget(self) -> None:
        self._output: Any = None
        self._families: dict[int, _Family] = {}
        self._templates: list[tuple[_Family, Any, Template]] = []  # Each with its setting.
        self._routes = Routes()
        self._changes = Changes()
        self._tracing: list[_Tracing] = []

    def _follow(self, tx: Any) -> None:
        if tx.output is not self._output:
            self.forget()
            self._output, self._families = tx.output, _families(self._model)

    def build(self, original: Any, builder: Any, value: Any) -> Any:
        """Stands in for Dynamo's maker of variables, also where it gives one that it has."""
        self._follow(builder.tx)
        variable = original(builder, value)
        if self._families:
            self._routes.add(builder.source, value, variable)
        for tracing in self._tracing if is_tensor(variable) else ():
            tracing.watch(fake_of(variable))
        return variable

    def note_change(self, item: Any) -> None:
        """A template is void once an object that its layer was given has changed."""
        if self._changes.note(item):
            return
        for tracing in self._tracing:
            tracing.has_effect |= id(item) in tracing.arguments.reach
        self._templates = [t for t in self._templates if id(item) not in t[2].arguments.reach]

    def store_attribute(self, *args: Any, **kwargs: Any) -> Any:
        return self._changes.store_attribute(*args, **kwargs)

    def call(self, original: Any, layer: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Stands in for Dynamo's call of a module."""
        self._follow(tx)
        family = self._families.get(id(layer.value))
        if family is None or self._tracing or not _is_ordinary_call(tx, layer):
            return original(layer, tx, args, kwargs)
        family.remaining -= 1
        candidates = [entry[1:] for entry in self._templates if entry[0] is family]
        wants_template = family.credit > 0 and family.remaining > 0
        if not (candidates or wants_template):
            return original(layer, tx, args, kwargs)
        arguments, setting = Arguments(tx, args, kwargs, self._changes.variables), self._setting(tx)
        if not self._routes.is_enclosed(layer, arguments.sources):
            return original(layer, tx, args, kwargs)
        for then, template in candidates:
            if then == setting and template.arguments.key == arguments.key:
                objects = template.objects_of(layer)
                if objects and self._routes.are_own(tx, template, layer, objects):
                    family.credit += 1
                    return template.repeat(tx, layer, objects, arguments)
        if not wants_template:
            return original(layer, tx, args, kwargs)

        result, nodes = self._trace(tx, arguments, lambda: original(layer, tx, args, kwargs))
        family.credit -= 1
        try:
            is_pure = (
                nodes and Arguments(tx, args, kwargs, self._changes.variables).key == arguments.key
            )
            if not (is_pure and self._routes.is_enclosed(layer, arguments.sources)):
                raise Unrepeatable
            template = Template(tx, layer, arguments, nodes, result, self._routes.built)
            self._templates.append((family, setting, template))
        except Unrepeatable:
            family.credit -= 1  # The next gets a try, as a first layer may fill a cache.
        return result

    def _trace(
        self, tx: Any, arguments: Arguments, trace: Callable[[], Any]
    ) -> tuple[Any, list[fx.Node]]:
        """The call's result, and the nodes that it adds unless it has a side effect."""
        graph, tracing = tx.output.graph, _Tracing(arguments, {})
        for node in graph.find_nodes(op="placeholder"):
            tracing.watch(node.meta.get("example_value"))
        for variable in filter(is_tensor, arguments.reach.values()):
            tracing.watch(fake_of(variable))
        known, before = set(graph.nodes), self._effects(tx)
        self._tracing.append(tracing)
        try:
            result = trace()
        finally:
            self._tracing.pop()
        if tracing.has_effect or tracing.has_written() or before != self._effects(tx):
            return result, []
        return result, [n for n in graph.nodes if n not in known and n.op != "placeholder"]

    def _setting(self, tx: Any) -> tuple[Any, ...]:
        """What a layer can read, beside its arguments and the objects as they were found."""
        state = tx.symbolic_torch_function_state
        return (
            self._changes.state(tx),
            fakes.switches(),
            state.torch_function_subclass_enabled,
            state.torch_function_mode_enabled,
            *state.mode_stack,
        )

    def _effects(self, tx: Any) -> tuple[Any, ...]:
        output = tx.output
        return (
            len(output.root_tx.debug_locals),
            len(output.side_effects.tensor_hooks),
            len(output.backward_state),
            len(self._functions.writers),
            self._setting(tx),
        )


def _is_ordinary_call(tx: Any, layer: Any) -> bool:
    is_local = layer.source is not None and [*chain(layer.source)][-1].name.startswith("L[")
    return is_local and tx.output.current_tracer.parent is None and not is_under_handler(tx)
