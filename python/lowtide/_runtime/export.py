"""Writes a session's graph to a file, with the tensors that are not the caller's to give."""

from __future__ import annotations

import contextlib
import gc
import os
import types
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from lowtide._errors import LowtideError
from lowtide._native import C

_MAX_DEPTH = 8
_MAX_OBJECTS = 100_000  # At one depth.
_NOT_DATA = (torch.Tensor, torch.nn.Module, type, types.FunctionType, types.ModuleType)

_Reference = Callable[[], "torch.Tensor | None"]


@dataclass
class _Inputs:
    """By position. The call's own arguments are in neither."""

    paths: dict[int, str]  # The model's weights and buffers.
    # Constants, tensor attributes, and the Python floats that Dynamo passes as tensors.
    others: dict[int, _Reference]


class InputSources:
    """Finds the latest call's tensor inputs again after it, and keeps none of any size alive."""

    def __init__(self) -> None:
        self._call: tuple[torch.nn.Module, Any] | None = None
        self._known: weakref.WeakKeyDictionary[C.Session, _Inputs] = weakref.WeakKeyDictionary()
        self._latest = _Inputs({}, {})

    @contextlib.contextmanager
    def during(self, module: torch.nn.Module, arguments: Any) -> Iterator[None]:
        outer, self._call = self._call, (module, arguments)
        try:
            yield
        finally:
            self._call = outer

    def note(self, session: C.Session, inputs: list[Any]) -> None:
        known = self._known.get(session)
        if known is None and self._call is not None:
            known = self._known[session] = _sort_inputs(*self._call, inputs)
        self._latest = known or _Inputs({}, {})
        for index in self._latest.others:
            self._latest.others[index] = _reference(inputs[index])

    def stored(self, module: torch.nn.Module) -> dict[int, torch.Tensor]:
        """By position. One that is gone is left for whoever runs the graph to give."""
        state = _state_of(module)
        found = {index: state.get(path) for index, path in self._latest.paths.items()}
        found |= {index: reference() for index, reference in self._latest.others.items()}
        return {index: tensor for index, tensor in sorted(found.items()) if tensor is not None}


def export(
    session: C.Session, tensors: dict[int, torch.Tensor], path: str | os.PathLike[str]
) -> None:
    if any(tensor.is_meta for tensor in tensors.values()):
        raise LowtideError("the model's weights are on the meta device, so they have no values")
    kinds = [(i, str(t.dtype).removeprefix("torch."), list(t.shape)) for i, t in tensors.items()]
    C.export_graph(session, os.fsencode(path), kinds, lambda index: _bytes_of(tensors[index]))


def _sort_inputs(module: torch.nn.Module, arguments: Any, inputs: list[Any]) -> _Inputs:
    paths = {id(tensor): path for path, tensor in _state_of(module).items()}
    given = _reachable(arguments)
    tensors = {i: id(item) for i, item in enumerate(inputs) if torch.is_tensor(item)}
    return _Inputs(
        {i: paths[key] for i, key in tensors.items() if key in paths},
        {
            i: _reference(inputs[i])
            for i, key in tensors.items()
            if key not in paths and key not in given
        },
    )


def _reachable(arguments: Any) -> set[int]:
    """The ids of what the caller passed, also inside objects: a batch must not end up in a file."""
    found: set[int] = set()
    level = [arguments]
    for _ in range(_MAX_DEPTH):
        fresh = {id(item): item for item in level if id(item) not in found}
        found.update(fresh)
        level = gc.get_referents(*(x for x in fresh.values() if not isinstance(x, _NOT_DATA)))
        del level[_MAX_OBJECTS:]
    return found


def _state_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_buffers(remove_duplicate=False)),
        **dict(module.named_parameters(remove_duplicate=False)),
    }


def _reference(tensor: torch.Tensor) -> _Reference:
    is_number = tensor.dim() == 0 and tensor.is_cpu and not tensor.requires_grad
    return (lambda: tensor) if is_number and tensor._base is None else weakref.ref(tensor)


def _bytes_of(tensor: torch.Tensor) -> memoryview:
    """Row-major. Only one tensor at a time is copied to the host."""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data
