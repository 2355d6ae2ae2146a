"""Runs one module's calls with gradients as one graph, or else as segments."""

from __future__ import annotations

from typing import Any

from torch import nn

from lowtide._errors import BudgetError, CaptureError
from lowtide._native import C
from lowtide._runtime.sessions import Sessions
from lowtide._segments.layers import is_sharded
from lowtide._segments.model import SegmentedModel
from lowtide._whole import WholeModel


class Training:
    """For the model, or for the part of it at `path`."""

    def __init__(self, sessions: Sessions, path: str, by_layer: bool) -> None:
        self._sessions = sessions
        self.whole = WholeModel(sessions, path)
        self.segmented = SegmentedModel(sessions, path, splits_at_layers=by_layer)
        self._has_edges = by_layer
        self._has_looked_for_shards = False
        self._ran_segments = False  # The latest call did.

    @property
    def latest(self) -> C.Session | C.SegmentedCall | None:
        return self.segmented.latest if self._ran_segments else self.whole.latest

    @property
    def padding(self) -> tuple[int, str]:
        """The positions that the latest call left out, and why it computed padded ones."""
        if not self._ran_segments:
            return self.whole.skipped_positions, self.whole.padding_reason
        return 0, "the model ran as segments" if self._sessions.options.skip_padding else ""

    def pass_on_warnings(self) -> None:
        if self._ran_segments:
            for session in self.segmented.graphs:
                self._sessions.pass_on_warnings(session, self._sessions.options.plan.source)
        elif self.whole.latest is not None:
            self._sessions.pass_on_warnings(self.whole.latest)

    def call(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        sessions = self._sessions
        if not self._has_looked_for_shards:  # FSDP must get its turn between the layers.
            self._has_looked_for_shards = True
            self._has_edges |= any(map(is_sharded, module.modules()))
        self._has_edges |= self.segmented.is_opened
        refusal = None
        if not self._has_edges:
            self._ran_segments = False
            try:
                result = self._as_one_graph(module, args, kwargs)
            except CaptureError as error:
                refusal = sessions.excuse(error)
            else:
                sessions.native_calls += 1
                return result
        sessions.placement.check_segments(refusal)
        if sessions.residency is not None and not sessions.residency.allows_segments(refusal):
            assert refusal is not None
            with sessions.in_eager():  # It raises eager's error, if the call itself is wrong.
                result = module.forward(*args, **kwargs)
            sessions.note_refusal(refusal)
            return result
        sessions.graphs.release()
        # If the call itself is wrong, this raises eager's error, and the next call is captured.
        result = self.segmented.call(module, args, kwargs, refusal)
        self._ran_segments = True
        sessions.native_calls += bool(self.segmented.graphs)
        if refusal is not None:
            self.whole.region.give_up(refusal, for_good=not sessions.options.retry)
            sessions.note_refusal(refusal)
        return result

    def _as_one_graph(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        try:
            return self.whole.call(module, args, kwargs)
        except BudgetError:  # Nothing has changed, and capture may divide the head further.
            if not (
                self._sessions.capture.has_divisible_head
                and self._sessions.budget.prefer_smallest_parts()
            ):
                raise
        return self.whole.call(module, args, kwargs)
