"""Takes tensor subclasses apart into the plain tensors that they wrap, and puts them together."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._errors import UnsupportedDataError
from lowtide._torch.dispatch import is_traceable_wrapper_subclass

_PLAIN = (torch.Tensor, torch.nn.Parameter)


@dataclass(frozen=True)
class Wrapper:
    """A subclass's metadata, with something else in the place of each tensor that it wraps."""

    kind: Any
    context: Any
    size: tuple[int, ...]
    stride: tuple[int, ...]
    parts: dict[str, Any]


def is_wrapper(item: Any) -> bool:
    return type(item) not in _PLAIN and is_traceable_wrapper_subclass(item)


def leaves(tree: Any) -> Iterator[Any]:
    """What is left of a value once its lists and subclasses are taken apart."""
    if type(tree) is list:
        for item in tree:
            yield from leaves(item)
    elif is_wrapper(tree):
        for name in tree.__tensor_flatten__()[0]:
            yield from leaves(getattr(tree, name))
    else:
        yield tree


def outline(tree: Any, replace: Callable[[Any, tuple[str, ...]], Any]) -> Any:
    """`replace` gives what stands for each leaf, from it and the attributes that lead to it."""

    def visit(item: Any, path: tuple[str, ...]) -> Any:
        if type(item) is list:
            return [visit(part, path) for part in item]
        if not is_wrapper(item):
            return replace(item, path)
        names, context = item.__tensor_flatten__()
        parts = {name: visit(getattr(item, name), (*path, name)) for name in names}
        return Wrapper(type(item), context, tuple(item.shape), item.stride(), parts)

    return visit(tree, ())


def rebuilt(outlined: Any, fill: Callable[[Any], Any]) -> Any:
    if type(outlined) is list:
        return [rebuilt(item, fill) for item in outlined]
    if not isinstance(outlined, Wrapper):
        return fill(outlined)
    parts = {name: rebuilt(part, fill) for name, part in outlined.parts.items()}
    size = torch.Size(outlined.size)
    return outlined.kind.__tensor_unflatten__(parts, outlined.context, size, outlined.stride)


def check_flattens(wrapper: Any, label: str) -> None:
    """The wrapped tensors have no edge in autograd's graph, so no gradient can be asked for."""
    name, parts = type(wrapper).__name__, list(leaves(wrapper))
    if type(wrapper).__module__.startswith("torch.distributed."):
        raise UnsupportedDataError(f"{label} is a {name}, whose ops may communicate")
    if wrapper.is_nested or not all(isinstance(part, torch.Tensor) for part in parts):
        raise UnsupportedDataError(f"{label} is not a plain, dense tensor")
    if any(tensor.requires_grad for tensor in (wrapper, *parts)):
        raise UnsupportedDataError(
            f"{label} is a {name} that requires a gradient, and a graph takes a tensor subclass "
            "only if it is frozen"
        )
    if not all(isinstance(size, int) for tensor in (wrapper, *parts) for size in tensor.shape):
        raise UnsupportedDataError(f"{label} is a {name} whose sizes change between calls")
