"""Runs that eager does not make: they get copies, and whatever else they change is put back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lowtide._errors import CaptureError
from lowtide._native import C
from lowtide._python_ops.surroundings import Snapshot, Surroundings, silenced
from lowtide._state import shared_copy, snapshot
from lowtide._torch.dispatch import TorchDispatchMode, is_alias_of, is_unwritten_copy
from lowtide._torch.schemas import bind_arguments, written_tensors


@contextlib.contextmanager
def copies_of(operands: Sequence[Any]) -> Iterator[list[Any]]:
    """A large tensor is copied only once it is written to.

    PyTorch cannot do that for a weight that lies in a mapped file. The run gets such a weight
    itself, and is refused if it writes to it.
    """
    lent: list[torch.Tensor] = []

    def copy_of(item: Any) -> Any:
        if not isinstance(item, torch.Tensor) or 0 in item.stride():  # That cannot be written to.
            return item
        copy = shared_copy(item)
        if copy is None and isinstance(item, torch.nn.Parameter) and item.nbytes > C.SNAPSHOT_LIMIT:
            lent.append(copy := item.detach())
        elif copy is None:
            copy = item.new_empty_strided(item.shape, item.stride()).copy_(item)
        vars(copy).update(vars(item))
        return copy

    copies = [*map(copy_of, operands)]
    with _ReadOnly(lent) if lent else contextlib.nullcontext():
        yield copies


class _ReadOnly(TorchDispatchMode):
    def __init__(self, tensors: list[torch.Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._tensors = tensors

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_tensors(func, bind_arguments(func, args, kwargs))
        if any(is_alias_of(a, b) for a in written for b in self._tensors):
            raise CaptureError("an autograd.Function writes to a weight")
        return func(*args, **kwargs)


@contextlib.contextmanager
def undone(
    surroundings: Surroundings, buffers: Sequence[torch.Tensor] = ()
) -> Iterator[tuple[Snapshot, Callable[[], bool]]]:
    """The function tells if the run wrote to a tensor or spoke."""
    before = Snapshot(surroundings)
    tensors = {id(tensor): tensor for tensor in (*buffers, *surroundings.tensors)}
    try:
        with preserved_buffers([*tensors.values()]) as changed, silenced() as said:
            yield before, lambda: bool(said.tell() or changed())
    except Exception:  # After an interrupt no other run follows, so this one stands.
        before.restore()
        raise
    before.restore()


@contextlib.contextmanager
def preserved_buffers(buffers: Sequence[torch.Tensor]) -> Iterator[Callable[[], list[Any]]]:
    """Gives a function that lists the buffers that have been written to, each with its backup."""
    backups = [(b, snapshot(b), b._version) for b in buffers if not b.is_inference()]

    def changed() -> list[Any]:
        return [
            (b, old) for b, old, version in backups if b._version != version or not is_same(b, old)
        ]

    try:
        yield changed
    finally:
        for buffer, backup in changed():
            buffer.data.copy_(backup)


def is_same(a: Any, b: Any) -> bool:
    """Equality in which a NaN equals itself."""
    if isinstance(a, (tuple, list)) and isinstance(b, (tuple, list)):
        return len(a) == len(b) and all(map(is_same, a, b))
    if not isinstance(a, torch.Tensor) or not isinstance(b, torch.Tensor):
        return type(a) is type(b) and (a is b or bool(a == b))
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    if a.layout == torch.strided and is_unwritten_copy(a, b):
        return True
    return torch.equal(a, b) or bool(((a == b) | ((a != a) & (b != b))).all())
