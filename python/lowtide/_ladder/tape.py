"""Runs code in eager PyTorch, and notes its ops so that backward can rebuild what they saved.

Only ops are repeated, never the Python around them. So side effects happen once, and backward sees
the adapters, routing and flags that forward saw.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch.autograd import graph
from torch.autograd.graph import disable_saved_tensors_hooks
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from lowtide._capture.hooks import innermost_pack_hook, without_pack_hooks
from lowtide._ladder.block import Block, Saved
from lowtide._ladder.ledger import Account


@contextlib.contextmanager
def _disable_hooks(message: str) -> Iterator[None]:
    """`torch.func.grad` refuses to run under hooks for saved tensors, so a tape's make way."""
    with (
        without_pack_hooks(lambda hook: isinstance(getattr(hook, "__self__", None), Tape)),
        disable_saved_tensors_hooks(message),
    ):
        yield


class Tape(TorchDispatchMode):
    """For one call. A layer is one block; the code between layers is cut into blocks by size."""

    def __init__(
        self,
        account: Account,
        verdicts: dict[Any, bool],
        note_fallback: Callable[[str, str], None],
        name_of: Callable[[torch.Tensor], str],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._account = account
        self._verdicts = verdicts
        self._note_fallback, self._name_of = note_fallback, name_of
        self._outer_hook = innermost_pack_hook()
        self._block: Block | None = None
        self._path = ""
        self._cuts = 0

    def is_outermost(self) -> bool:
        """The model has installed no hooks for saved tensors, as checkpointing does."""
        return innermost_pack_hook() in (self._outer_hook, self._pack)

    @contextlib.contextmanager
    def recording(self, path: str, enabled: bool) -> Iterator[None]:
        if not enabled:
            yield
            return
        outer, self._path, self._block = self._path, path, Block()
        try:
            with (
                self,
                graph.saved_tensors_hooks(self._pack, Saved.unpack),
                mock.patch.object(graph, "disable_saved_tensors_hooks", _disable_hooks),
            ):
                yield
                if path:  # Backward needs the model's last block at once, so that one stays.
                    self._finish_block()
        finally:
            self._path, self._block = outer, None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_recording = self._block is not None
        self._finish_block()
        try:
            with _disable_current_modes() if was_recording else contextlib.nullcontext():
                yield
        finally:
            self._block = Block() if was_recording else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._block is None:
            return func(*args, **(kwargs or {}))
        return self._block.run(func, args, kwargs or {})

    def _pack(self, tensor: torch.Tensor) -> Saved:
        block, self._block = self._block, None
        try:
            saved = Saved(tensor)
        finally:
            self._block = block
        if block is None:
            return saved
        block.add(saved)
        # The k-th block holds k of its largest tensors, which gives about sqrt(n) of each.
        if not self._path and block.saved_bytes >= (self._cuts + 3) * block.largest_bytes > 0:
            self._cuts += 1
            self._finish_block()
            self._block = Block()
        return saved

    def _finish_block(self) -> None:
        block, self._block = self._block, None
        if block is None:
            return
        saving = block.close()
        key = self._path, block.signature()
        if not self._verdicts.get(key, True) or self._account.may_keep(saving):
            return
        if key not in self._verdicts:
            if len(self._verdicts) > 1 << 12:
                self._verdicts.clear()
            self._verdicts[key] = block.rebuilds_correctly()
        if self._verdicts[key]:
            ops = block.drop(self._name_of)
            self._account.recomputed.append([(self._path, op, "") for op in ops])
        else:
            self._account.dropped -= saving
            self._note_fallback(
                f"{self._path or 'the model'} keeps its activations",
                "repeating its ops gave other values",
            )
