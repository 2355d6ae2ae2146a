"""Runs code in eager PyTorch, and notes its ops so that backward can rebuild what they saved.

Only ops are repeated, never the Python around them. So side effects happen once, and backward sees
the adapters, routing and flags that forward saw.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import graph

from lowtide._native import C
from lowtide._segments.stretch import Saved, Stretch
from lowtide._torch.autograd import innermost_pack_hook, without_pack_hooks
from lowtide._torch.dispatch import TorchDispatchMode, without_mode
from lowtide._torch.patches import patched

_SHORTEST = 3  # In multiples of its largest saved tensor.
_MAX_VERDICTS = 1 << 12


@contextlib.contextmanager
def _disable_hooks(original: Any, message: str) -> Iterator[None]:
    """`torch.func.grad` refuses to run under hooks for saved tensors, so a tape's make way."""
    with (
        without_pack_hooks(lambda hook: isinstance(getattr(hook, "__self__", None), Tape)),
        original(message),
    ):
        yield


class Tape(TorchDispatchMode):
    """For one call. It cuts what Python runs into stretches: at graphs, at modules, and by size."""

    def __init__(
        self,
        call: C.SegmentedCall,
        verdicts: dict[Any, bool],
        note_fallback: Callable[[str, str], None],
        name_of: Callable[[torch.Tensor], str],
    ) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._call = call
        self._verdicts = verdicts
        self._note_fallback, self._name_of = note_fallback, name_of
        self._outer_hook = innermost_pack_hook()
        self._is_installed = False
        self._stretch: Stretch | None = None  # None while nothing is recorded.
        self._path = ""
        self._cuts = 0

    def is_outermost(self) -> bool:
        """The model has installed no hooks for saved tensors, as checkpointing does."""
        return innermost_pack_hook() in (self._outer_hook, self._pack)

    @contextlib.contextmanager
    def installed(self, enabled: bool) -> Iterator[None]:
        self._outer_hook, self._is_installed = innermost_pack_hook(), enabled
        if not enabled:
            yield
            return
        with (
            self,
            graph.saved_tensors_hooks(self._pack, Saved.unpack),
            patched({"disable_pack_hooks": _disable_hooks}),
        ):
            yield

    @contextlib.contextmanager
    def within(self, path: str, records: bool) -> Iterator[None]:
        """For the forward of the module at `path`."""
        was_recording = self._stretch is not None
        self._finish()
        outer, self._path = self._path, path
        self._stretch = Stretch() if records and self._is_installed else None
        try:
            yield
            if path:  # Backward needs the model's last stretch at once, so that one stays.
                self._finish()
        finally:
            self._path, self._stretch = outer, Stretch() if was_recording else None

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        was_recording = self._stretch is not None
        self._finish()
        try:
            with without_mode(self) if self._is_installed else contextlib.nullcontext():
                yield
        finally:
            self._stretch = Stretch() if was_recording else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self._stretch is None:
            return func(*args, **(kwargs or {}))
        return self._stretch.run(func, args, kwargs or {})

    def _pack(self, tensor: torch.Tensor) -> Saved:
        stretch, self._stretch = self._stretch, None
        try:
            saved = Saved(tensor)
        finally:
            self._stretch = stretch
        if stretch is None:
            return saved
        stretch.add(saved)
        # Each stretch keeps its inputs, and is rebuilt as a whole. With each one a tensor longer
        # than the one before, n equal tensors cost about sqrt(n) in both ways.
        if stretch.saved_bytes >= (self._cuts + _SHORTEST) * stretch.largest_bytes > 0:
            self._cuts += 1
            self._finish()
            self._stretch = Stretch()
        return saved

    def _finish(self) -> None:
        stretch, self._stretch = self._stretch, None
        if stretch is None or not (nbytes := stretch.close()):
            return
        key = self._path, stretch.signature()
        if not self._verdicts.get(key, True):
            stretch.keep()
            return
        place = f"Python in {self._path or 'the model'}"
        segment, is_recomputed = self._call.add_stretch(place, self._path, nbytes, stretch.ops())
        try:
            if is_recomputed and self._rebuilds_correctly(stretch, key):
                stretch.drop(self._name_of)
            else:
                stretch.keep()
            stretch.on_first_use = functools.partial(self._call.begin_backward_of, segment)
        finally:
            self._call.end_stretch()

    def _rebuilds_correctly(self, stretch: Stretch, key: Any) -> bool:
        if key not in self._verdicts:
            if len(self._verdicts) > _MAX_VERDICTS:
                self._verdicts.clear()
            self._verdicts[key] = stretch.rebuilds_correctly()
        if not self._verdicts[key]:
            what = f"{self._path or 'the model'} keeps the activations of its Python code"
            self._note_fallback(what, "repeating its ops gave other values")
        return self._verdicts[key]
