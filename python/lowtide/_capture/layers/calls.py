"""Decides, for each module that Dynamo is about to trace, whether it repeats an earlier call."""

from __future__ import annotations

import collections
import contextlib
import functools
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._capture.dynamo.function_calls import FunctionCalls
from lowtide._capture.handlers import is_under_handler
from lowtide._capture.layers import fakes
from lowtide._capture.layers.arguments import Arguments, is_cache
from lowtide._capture.layers.cache_update import OtherUpdate, is_update
from lowtide._capture.layers.changes import Changes
from lowtide._capture.layers.reads import Unrepeatable, chain
from lowtide._capture.layers.routes import Routes
from lowtide._capture.layers.template import Template
from lowtide._capture.layers.tracing import Tracing
from lowtide._torch.dynamo import RestartAnalysis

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


class EqualLayers:
    """For one capture. Dynamo may start that again, with another graph."""

    def __init__(self, model: torch.nn.Module, functions: FunctionCalls) -> None:
        self._model, self._functions = model, functions
        self._follows_updates = True
        self.forget()

    def forget(self) -> None:
        self._output: Any = None
        self._families: dict[int, _Family] = {}
        self._templates: list[tuple[_Family, Any, Template]] = []  # Each with its setting.
        self._routes = Routes()
        self._changes = Changes()
        self._tracing: Tracing | None = None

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
        if self._tracing:
            self._tracing.watch(variable)
        return variable

    def note_change(self, item: Any) -> None:
        """A template is void once an object that its layer was given has changed."""
        if self._changes.note(item):
            return
        if self._tracing:
            self._tracing.note_change(item)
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
                    return self._repeat(template, tx, layer, objects, arguments)
        if not wants_template:
            return original(layer, tx, args, kwargs)

        tracing = self._tracing = Tracing(tx, layer, arguments)
        before = self._effects(tx)
        try:
            result = original(layer, tx, args, kwargs)
            self._tracing = None
            family.credit -= 1
            is_pure = not tracing.has_effect() and before == self._effects(tx)
            is_pure &= Arguments(tx, args, kwargs, self._changes.variables).key == arguments.key
            if not (is_pure and self._routes.is_enclosed(layer, arguments.sources)):
                raise Unrepeatable
            runs, built = tracing.runs(), self._routes.built
            template = Template(tx, layer, arguments, runs, tracing.updates, result, built)
            self._templates.append((family, setting, template))
        except Unrepeatable:
            family.credit -= 1  # The next gets a try, as a first layer may fill a cache.
        finally:
            self._tracing = None
            for update in tracing.updates:
                update.guard_indices(layer)
        return result

    def _repeat(self, template: Template, tx: Any, *args: Any) -> Any:
        before = self._effects(tx)
        with contextlib.suppress(OtherUpdate):
            result = template.repeat(tx, *args)
            if before == self._effects(tx):
                return result
        self._follows_updates = False
        tx.speculation_log.clear()  # The next attempt takes other steps.
        raise RestartAnalysis(restart_reason="the layers update their cache in different ways")

    def call_method(self, original: Any, method: Any, tx: Any, args: Any, kwargs: Any) -> Any:
        """Stands in for Dynamo's call of a method that is written in Python."""
        if self._tracing and self._follows_updates and is_update(method, self._tracing.arguments):
            call = functools.partial(original, method, tx)
            return self._tracing.update(tx, method, call, args, kwargs)
        return original(method, tx, args, kwargs)

    def load_attribute(self, original: Any, effects: Any, item: Any, *args: Any, **kw: Any) -> Any:
        """Stands in for Dynamo's read of an attribute that this call has set."""
        if self._tracing and is_cache(item):
            self._tracing.note_cache_read()
        return original(effects, item, *args, **kw)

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
