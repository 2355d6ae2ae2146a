"""What a wrapper does with a call: it runs the model as one graph, or else as segments."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import threading
from collections.abc import Callable
from typing import Any

import torch

from lowtide._capture.sources import definition_of
from lowtide._errors import CaptureError, LowtideError
from lowtide._native import C
from lowtide._options import LogLevel, Options, ignored_variables
from lowtide._profiler.calls import observed
from lowtide._report import CurvePoint, MemoryReport, report_of
from lowtide._runtime.export import export
from lowtide._runtime.optimizer import BackwardStepper
from lowtide._runtime.sessions import Sessions
from lowtide._segments.layers import is_sharded
from lowtide._segments.model import SegmentedModel
from lowtide._torch.dispatch import active_transform
from lowtide._whole import WholeModel


class Engine:
    """All the state of one wrapper. One call with gradients runs at a time, on any thread."""

    def __init__(self, options: Options, by_layer: bool) -> None:
        self.options = options
        self._sessions = Sessions(options)
        self._whole = WholeModel(self._sessions)
        self._segmented = SegmentedModel(self._sessions, splits_at_layers=by_layer)
        self._has_edges = by_layer
        self._has_looked_for_shards = False
        self._ran_segments = False  # The latest call did.
        self._native_calls = 0
        # Each method that has replaced the model's forward calls the wrapper's for the one before.
        self.replaced_forwards: list[Callable[..., Any]] = []
        self._thread = threading.local()
        self._turn = (
            threading.RLock()
        )  # Held by the one call that may plan, capture or move weights.
        if ignored := ignored_variables():
            self._sessions.log.say(LogLevel.INFO, f"no effect in Lowtide: {', '.join(ignored)}")

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self.replaced_forwards:
            return self._place(module, args, kwargs)
        depth = getattr(self._thread, "depth", 0)
        self._thread.depth = depth + 1
        try:
            if depth > 0:
                earlier, router = self.replaced_forwards[-depth], self._segmented.router
                return (router.route(earlier) if router else earlier)(*args, **kwargs)
            return self._place(module, args, kwargs)
        finally:
            self._thread.depth = depth

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def call_sharded(
        self,
        with_hooks: Callable[..., Any],
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """FSDP gathers the model's own weights in a hook, and they count in the step."""
        if not torch.is_grad_enabled() or active_transform():
            return with_hooks(*args, **kwargs)
        with self._turn, self._segmented.opened(module, (args, kwargs)):
            return with_hooks(*args, **kwargs)

    def _place(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        takes_turns = torch.is_grad_enabled() or self.options.placement is not None
        with (
            self._turn if takes_turns else contextlib.nullcontext(),
            self._sessions.placement.around(module, (args, kwargs)),
        ):
            return self._call(module, args, kwargs)

    def _call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():  # Nothing is stashed, so there is nothing to plan.
            return module.forward(*args, **kwargs)
        if transform := active_transform():
            refusal = CaptureError(f"it is called under {transform} ({definition_of(module)})")
            reason = str(self._sessions.excuse(refusal))
            self._sessions.note_fallback("a call ran in eager PyTorch, outside the budget", reason)
            return module.forward(*args, **kwargs)
        self._sessions.capture.sizes.note_call((*args, *kwargs.values()))
        cache = self._sessions.unused_cache
        cache.begin_call(module, args, kwargs)
        if cache.is_unasked and not self._sessions.captures:
            self._sessions.read_free_memory([*module.parameters()])
        return self._train(module, args, kwargs)

    def use_stepper(self, stepper: BackwardStepper) -> None:
        if self._sessions.stepper is not None:
            self._sessions.stepper.remove()
        self._sessions.stepper = stepper

    def report(self) -> MemoryReport:
        host = self._sessions.offloader.statistics()
        for session in (
            self._segmented.graphs if self._ran_segments else filter(None, [self._whole.latest])
        ):
            self._sessions.pass_on_warnings(
                session, self.options.plan.source if self._ran_segments else ()
            )
        latest = self._latest()
        return dataclasses.replace(
            self._sessions.graphs.added_to(
                report_of(latest.report()) if latest else MemoryReport()
            ),
            capture_seconds=self._sessions.capture.clock.seconds,
            offloaded_bytes=host.offloaded,
            pinned_requested_bytes=host.requested,
            pinned_allocated_bytes=host.allocated,
            pinned_reserved_bytes=host.reserved,
            captures=self._sessions.captures,
            cache_hits=self._sessions.caches.counts()[0],
            cache_misses=self._sessions.caches.counts()[1],
            native_calls=self._native_calls,
            planning_seconds=self._sessions.planning_seconds,
            fallbacks=list(self._sessions.fallbacks),
        )

    def plan_json(self) -> str:
        return self._planned().plan().to_json()

    def statistics_csv(self) -> str:
        return C.statistics_csv(self._one_graph())

    def export(self, module: torch.nn.Module, path: str | os.PathLike[str]) -> None:
        export(self._one_graph(), self._whole.sources.stored(module), path)

    def curve(self, points: int) -> list[CurvePoint]:
        if isinstance(points, bool) or not isinstance(points, int) or not 2 <= points <= 1000:
            raise ValueError(f"a curve has from 2 to 1000 points, not {points!r}")
        return [CurvePoint(*point) for point in self._planned().curve(points)]

    def _latest(self) -> C.Session | C.SegmentedCall | None:
        return self._segmented.latest if self._ran_segments else self._whole.latest

    def _planned(self) -> C.Session | C.SegmentedCall:
        if (latest := self._latest()) is None:
            raise LowtideError("there is no plan yet: first call the model with gradients enabled")
        return latest

    def _one_graph(self) -> C.Session:
        if not isinstance(planned := self._planned(), C.Session):
            raise LowtideError("there is no one graph, since the model ran as segments")
        return planned

    @observed
    def _train(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._has_looked_for_shards:  # FSDP must get its turn between the layers.
            self._has_looked_for_shards = True
            self._has_edges |= any(map(is_sharded, module.modules()))
        self._has_edges |= self._segmented.is_opened
        if self._sessions.stepper is not None:
            self._sessions.stepper._begin_call()
        self._sessions.offloader.reset_statistics()
        refusal = None
        if not self._has_edges:
            self._ran_segments = False
            try:
                result = self._whole.call(module, args, kwargs)
            except CaptureError as error:
                refusal = self._sessions.excuse(error)
            else:
                self._native_calls += 1
                return result
        self._sessions.placement.check_segments(refusal)
        self._sessions.graphs.release()
        # If the call itself is wrong, this raises eager's error, and the next call is captured.
        result = self._segmented.call(module, args, kwargs, refusal)
        self._ran_segments = True
        self._native_calls += bool(self._segmented.graphs)
        if refusal is not None:
            self._whole.region.give_up(refusal, for_good=not self.options.retry)
            self._sessions.note_refusal(refusal)
        return result
