"""Calls a Function's forward without autograd, with a ctx of our own."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd.function import FunctionCtx

from lowtide._subclasses import Wrapper, is_wrapper, leaves, rebuilt


class Context(FunctionCtx):
    """What a Function sees as `ctx`. Unlike autograd's, it keeps no edge to the inputs."""

    to_save: tuple[Any, ...] = ()
    dirty_tensors: tuple[torch.Tensor, ...] = ()
    non_differentiable: tuple[torch.Tensor, ...] = ()
    materialize_grads = True
    _lowtide_weights: frozenset[int] = frozenset()  # The ids of what its subclass arguments wrap.

    def __init__(self, function: type, needs_input_grad: tuple[bool, ...]) -> None:
        self._forward_cls = function
        self.needs_input_grad = needs_input_grad

    @property
    def saved_tensors(self) -> tuple[Any, ...]:
        return tuple(self.to_save)

    def maybe_clear_saved_tensors(self) -> None:
        self.to_save = ()


# These two are not methods, since a Function may give its ctx an attribute of any name.
def held_tensors(context: Context) -> dict[int | str, torch.Tensor]:
    """Saved tensors by position, and tensor attributes by name. Subclass weights are left out."""
    held: dict[Any, Any] = {**dict(enumerate(context.to_save)), **vars(context)}
    weights = context._lowtide_weights
    return {
        key: item
        for key, item in held.items()
        if isinstance(item, torch.Tensor)
        and not (is_wrapper(item) and weights.issuperset(map(id, leaves(item))))
    }


def replace_held(context: Context, key: int | str, tensor: torch.Tensor | None) -> None:
    if isinstance(key, int):
        context.to_save = (*context.to_save[:key], tensor, *context.to_save[key + 1 :])
    else:
        setattr(context, key, tensor)


@dataclass(frozen=True)
class Operand:
    """In a template of arguments: the graph's operand at this position goes here."""

    position: int


@dataclass(frozen=True)
class Shared:
    """In a template: an object of the model's, which is passed itself and not a copy."""

    value: Any

    def __repr__(self) -> str:
        return f"Shared({id(self.value)})"


@dataclass(frozen=True)
class Invocation:
    function: Any
    template: tuple[Any, ...]  # The arguments, with an Operand for each tensor and symbolic number.
    requires_grad: tuple[bool, ...]  # By operand.

    @property
    def differentiable(self) -> dict[int, int]:
        """For each argument that gets a gradient, the position of its operand."""
        return {
            index: item.position
            for index, item in enumerate(self.template)
            if isinstance(item, Operand) and self.requires_grad[item.position]
        }

    @property
    def objects(self) -> list[Any]:
        """The arguments that have attributes."""
        shared = [item.value for item in self.template if isinstance(item, Shared)]
        return [item for item in shared if hasattr(item, "__dict__")]

    def apply(self, operands: list[Any]) -> Any:
        """The call as the model makes it, under autograd."""
        return self.function.apply(*_filled(self.template, operands))

    def run(self, operands: list[Any]) -> tuple[Context, Any]:
        """Replaces `operands` by what the Function was given, and returns its ctx and result."""
        for position, (item, wanted) in enumerate(zip(operands, self.requires_grad, strict=True)):
            # flash-attn, for one, saves nothing unless an argument requires a gradient.
            if isinstance(item, torch.Tensor) and item.requires_grad != wanted:
                operands[position] = item.detach().requires_grad_(wanted)
        arguments = _filled(self.template, operands)
        differentiable = self.differentiable
        context = Context(self.function, tuple(i in differentiable for i in range(len(arguments))))
        if wrappers := [item for item in arguments if is_wrapper(item)]:
            context._lowtide_weights = frozenset(map(id, leaves(wrappers)))
        with torch.no_grad():
            if self.function.setup_context is torch.autograd.Function.setup_context:
                return context, self.function.forward(context, *arguments)
            result = self.function.forward(*arguments)
            self.function.setup_context(context, arguments, result)
        return context, result


def as_tuple(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def _filled(template: Any, operands: list[Any]) -> Any:
    if isinstance(template, Operand):
        return operands[template.position]
    if isinstance(template, Shared):
        return template.value
    if isinstance(template, Wrapper):
        return rebuilt(template, lambda part: operands[part.position])
    if type(template) in (tuple, list):
        return type(template)(_filled(item, operands) for item in template)
    return template
