"""The real values of those fake tensors that follow from the inputs alone, such as masks."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from lowtide._capture.joint.recorder import _storage_key
from lowtide._torch.dispatch import disable_current_modes
from lowtide._torch.fake import FakeTensor, unset_fake_temporarily
from lowtide._torch.pytree import tree_leaves, tree_map_only
from lowtide._torch.schemas import bind_arguments, written_tensors


@dataclass(frozen=True)
class _Call:
    op: Any
    arguments: Any  # Positional and named.
    result: Any
    reads: set[int]  # Storages.
    makes: set[int]


class KnownValues:
    """Nothing is computed until a value is asked for, and then only what that one needs."""

    def __init__(self) -> None:
        self._given: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}  # By storage: fake, real.
        self._known: set[int] = set()
        self._calls: list[_Call] = []

    def give(self, fake: torch.Tensor, real: torch.Tensor) -> None:
        self._given[_storage_key(fake)] = fake, real
        self._known.add(_storage_key(fake))

    def note(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        reads = _storages((args, kwargs))
        is_known = reads <= self._known
        if not is_known and not op._schema.is_mutable:
            return
        makes = _storages((result, written_tensors(op, bind_arguments(op, args, kwargs))))
        if is_known:
            self._known |= makes
            self._calls.append(_Call(op, (args, kwargs), result, reads, makes))
        else:
            self._known -= makes

    def knows(self, arguments: Any) -> bool:
        return _storages(arguments) <= self._known

    def answer(self, op: Any, args: Any) -> Any:
        """What `op` gives for the real values of `args`."""
        needed, calls = _storages(args), []
        for call in reversed(self._calls):
            if call.makes & needed:
                needed |= call.reads
                calls.append(call)
        values: dict[int, torch.Tensor] = {}

        def real(arguments: Any) -> Any:
            on_cpu = tree_map_only(torch.device, lambda _: torch.device("cpu"), arguments)
            return tree_map_only(FakeTensor, lambda fake: values[id(fake)], on_cpu)

        with unset_fake_temporarily(), disable_current_modes(), torch.no_grad():
            for fake, given in (self._given[key] for key in needed & self._given.keys()):
                copy = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype)
                values[id(fake)] = copy.copy_(given)
            for call in reversed(calls):
                positional, named = real(call.arguments)
                results = tree_leaves(call.op(*positional, **named))
                values.update(zip(map(id, tree_leaves(call.result)), results, strict=True))
            return op(*real(args))


def _storages(tree: Any) -> set[int]:
    return {_storage_key(item) for item in tree_leaves(tree) if isinstance(item, FakeTensor)}
