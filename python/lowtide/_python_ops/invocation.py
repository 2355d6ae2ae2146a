"""Calls a Function's forward without autograd, with a ctx of our own."""

from __future__ import annotations

from collections.abc import Sequence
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


# Where a ctx holds a tensor: in an attribute, or at a position of a tuple or list that is one.
HeldKey = tuple[str, int | None]
_NOT_HELD = ("dirty_tensors", "non_differentiable")


# These two are not methods, since a Function may give its ctx an attribute of any name.
def held_tensors(context: Context) -> dict[HeldKey, torch.Tensor]:
    """Its saved tensors and those in its attributes. Subclass weights are left out."""
    held: dict[HeldKey, Any] = {}
    for name, item in vars(context).items():
        if type(item) not in (tuple, list):
            held[name, None] = item
        elif name not in _NOT_HELD:
            held |= {(name, position): part for position, part in enumerate(item)}
    weights = context._lowtide_weights
    return {
        key: item
        for key, item in held.items()
        if isinstance(item, torch.Tensor)
        and not (is_wrapper(item) and weights.issuperset(map(id, leaves(item))))
    }


def replace_held(context: Context, key: HeldKey, tensor: torch.Tensor | None) -> None:
    """A tuple or list is replaced by a new one, since copies of the ctx share it."""
    name, position = key
    value: Any = tensor
    if position is not None:
        items = getattr(context, name)
        value = type(items)([*items[:position], tensor, *items[position + 1 :]])
    setattr(context, name, value)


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
    def original(self) -> Any:
        """The model's own Function, if `function` runs it in chunks."""
        return vars(self.function).get("__wrapped__", self.function)

    @property
    def objects(self) -> list[Any]:
        """The arguments that have attributes."""
        shared = [item.value for item in self.template if isinstance(item, Shared)]
        return [item for item in shared if hasattr(item, "__dict__")]

    def apply(self, operands: list[Any]) -> Any:
        """The call as the model makes it, under autograd."""
        return self.original.apply(*self.arguments(operands))

    def arguments(self, operands: list[Any]) -> tuple[Any, ...]:
        return tuple(_filled(self.template, operands))

    def run(self, operands: list[Any]) -> tuple[Context, Any]:
        """Replaces `operands` by what the Function was given, and returns its ctx and result."""
        for position, (item, wanted) in enumerate(zip(operands, self.requires_grad, strict=True)):
            # flash-attn, for one, saves nothing unless an argument requires a gradient.
            if isinstance(item, torch.Tensor) and item.requires_grad != wanted:
                operands[position] = item.detach().requires_grad_(wanted)
        differentiable = self.differentiable
        needs = tuple(index in differentiable for index in range(len(self.template)))
        return call_forward(self.function, [*self.arguments(operands)], needs)


def call_forward(
    function: Any, arguments: list[Any], needs: tuple[bool, ...]
) -> tuple[Context, Any]:
    """An argument that is said to need a gradient is replaced by one that requires it."""
    context = Context(function, needs)
    for index, (item, is_needed) in enumerate(zip(arguments, needs, strict=True)):
        if is_needed and not item.requires_grad:
            arguments[index] = item.detach().requires_grad_()
    if wrappers := [item for item in arguments if is_wrapper(item)]:
        context._lowtide_weights = frozenset(map(id, leaves(wrappers)))
    with torch.no_grad():
        if function.setup_context is torch.autograd.Function.setup_context:
            return context, function.forward(context, *arguments)
        result = function.forward(*arguments)
        function.setup_context(context, tuple(arguments), result)
    return context, result


def call_backward(
    context: Context, gradients: Sequence[torch.Tensor | None], results: Sequence[Any]
) -> tuple[Any, ...]:
    """`results` has the shape, dtype and device of each tensor result, and None for any other."""
    given = [
        torch.zeros(kind[0], dtype=kind[1], device=kind[2])
        if kind is not None and gradient is None and context.materialize_grads
        else gradient
        for gradient, kind in zip(gradients, results, strict=True)
    ]
    function: Any = context._forward_cls
    backward = function.backward if function.vjp is torch.autograd.Function.vjp else function.vjp
    returned = as_tuple(backward(context, *given))
    expected = len(context.needs_input_grad)
    if len(returned) < expected or any(item is not None for item in returned[expected:]):
        raise RuntimeError(
            f"function {function.__name__}Backward returned an incorrect number of gradients "
            f"(expected {expected}, got {len(returned)})"
        )
    return returned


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
