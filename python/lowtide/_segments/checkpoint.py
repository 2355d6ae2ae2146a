"""Lets a group of graphs give up their tensors, and runs them forward again in backward.

Only the graphs run again, never the Python between them. So a tensor counts as passing from one
graph to another only if Python has handed it on untouched, and any other input is held.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from lowtide._capture.replay import Replay
from lowtide._errors import LowtideError
from lowtide._native import C
from lowtide._segments.held import HeldInput, Watch
from lowtide._torch.dispatch import disable_current_modes


@dataclass(frozen=True)
class _Passed:
    """An input that lies on an output of an earlier member."""

    member: int
    output: int
    layout: tuple[Any, ...]


@dataclass
class _Output:
    member: int
    position: int
    dtype: torch.dtype
    checksum: C.Checksums

    def is_untouched(self) -> bool:
        """A write through `.data` or NumPy counts no version, so this waits for the device."""
        try:
            self.checksum.verify(True)
        except LowtideError:
            return False
        return True


@dataclass
class _Member:
    call: C.Call
    inputs: list[Any]  # Each is a number, a HeldInput or a _Passed.
    # Its inputs' history leads to the earlier members, whose replays hold this group.
    replay: weakref.ref[Replay]
    is_read: bool = False


class Checkpoint:
    """For one group of one call."""

    def __init__(self) -> None:
        self._members: list[_Member] = []
        self._outputs: dict[StorageWeakRef, _Output] = {}
        self._watch: Watch | None = None
        self._lock = threading.RLock()

    def before_run(self, inputs: list[Any]) -> list[Any]:
        """What to pass to add(). It comes first, since a graph may update its inputs."""
        return [self._source_of(item) if torch.is_tensor(item) else item for item in inputs]

    def add(
        self,
        call: C.Call,
        sources: list[Any],
        inputs: list[Any],
        outputs: list[Any],
        replay: Replay,
    ) -> None:
        given = {_storage(item) for item in inputs if torch.is_tensor(item)}
        for source in sources:
            if isinstance(source, _Passed):
                self._members[source.member].is_read = True
        for position, output in enumerate(outputs):
            if _storage(output) not in given and output.numel():
                whole = torch.empty(0, dtype=torch.uint8, device=output.device).set_(
                    output.untyped_storage()
                )
                checksum = C.Checksums([whole], lambda _: "changed")
                self._outputs.setdefault(
                    _storage(output), _Output(len(self._members), position, output.dtype, checksum)
                )
        self._members.append(_Member(call, sources, weakref.ref(replay)))

    def close(self) -> bool:
        """Whether checkpointing is possible, and would free a tensor that passes between graphs."""
        self._outputs = {}
        is_intact = not any(held.has_changed for held in self._held())
        return is_intact and any(member.is_read for member in self._members)

    def drop(self, announce: Callable[[], None], name_of: Callable[[torch.Tensor], str]) -> None:
        """`announce` is called before the members run again."""
        self._watch = Watch(self._held(), name_of)
        for member in self._members:
            member.call.suspend()
            if (replay := member.replay()) is None:
                continue
            replay.restorer = functools.partial(self._restore, announce)
            for index in _passed_to(member, replay):
                replay.inputs[index].data = replay.inputs[index].new_empty(0)

    def _restore(self, announce: Callable[[], None]) -> None:
        with self._lock, disable_current_modes(), torch.no_grad(), C.recomputing():
            if self._watch is None:
                return
            self._watch.check()
            announce()
            outputs: list[list[torch.Tensor]] = []
            for member in self._members:
                inputs = [_tensor_for(source, outputs) for source in member.inputs]
                outputs.append(member.call.resume(inputs, member.is_read))
                if (replay := member.replay()) is not None:
                    for index in _passed_to(member, replay):
                        replay.inputs[index].data = inputs[index]
            self._members, self._watch = [], None

    def _source_of(self, tensor: torch.Tensor) -> HeldInput | _Passed:
        made = self._outputs.get(_storage(tensor))
        is_plain = type(tensor) is torch.Tensor and not (tensor.is_conj() or tensor.is_neg())
        is_own_leaf = tensor.is_leaf and tensor.requires_grad  # A replay holds the very tensor.
        if (
            made
            and is_plain
            and not is_own_leaf
            and made.dtype == tensor.dtype
            and made.is_untouched()
        ):
            layout = tuple(tensor.shape), tensor.stride(), tensor.storage_offset()
            return _Passed(made.member, made.position, layout)
        held = HeldInput(tensor)
        held.settle()
        return held

    def _held(self) -> list[HeldInput]:
        return [s for member in self._members for s in member.inputs if isinstance(s, HeldInput)]


def _storage(tensor: torch.Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _passed_to(member: _Member, replay: Replay) -> list[int]:
    return [i for i in replay.graph.arguments if isinstance(member.inputs[i], _Passed)]


def _tensor_for(source: Any, outputs: list[list[torch.Tensor]]) -> Any:
    if isinstance(source, _Passed):
        return outputs[source.member][source.output].as_strided(*source.layout)
    return source.tensor if isinstance(source, HeldInput) else source
