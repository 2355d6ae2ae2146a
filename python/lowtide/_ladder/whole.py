"""The first rung: the whole model is one graph, and the C++ planner keeps the budget."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from lowtide._capture.graph_call import Runner
from lowtide._capture.replay import Replay
from lowtide._capture.tracer import Trace
from lowtide._export import InputSources
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._report import MemoryReport
from lowtide._sessions import Sessions


class WholeModel:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self.region = sessions.region()
        self.latest: C.Session | None = None
        self.sources = InputSources()

    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.sources.during(module, (args, kwargs)):
            return self.region.call(self._compile, module, args, kwargs)

    def report(self) -> MemoryReport:
        if self.latest is None:
            return MemoryReport()
        self._sessions.pass_on_warnings(self.latest)
        planned = self.latest.report()
        return MemoryReport(
            budget_bytes=planned.budget,
            predicted_peak_bytes=planned.predicted_peak,
            unoptimized_peak_bytes=planned.unoptimized_peak,
            predicted_seconds=planned.predicted_seconds,
            recomputed_ops=planned.recomputed_ops,
            recomputed_python_ops=planned.recomputed_python_ops,
            chunked_regions=planned.chunked_regions,
            fused_kernels=planned.fused_kernels,
            recomputed=planned.recomputed,
            plan_table=planned.table,
        )

    def _compile(self, trace: Trace) -> Runner:
        sessions = self._sessions
        session = sessions.make(
            trace,
            sessions.budget,
            sessions.options.plan,
            sessions.options.level,
            sessions.placement.options(),
        )
        sessions.placement.settle(session)
        sessions.graphs.serve(session)
        sessions.note_capture(session)
        return functools.partial(WholeModel._run, weakref.proxy(self), session)

    def _run(self, session: C.Session, inputs: list[Any], replay: Replay) -> list[torch.Tensor]:
        sessions = self._sessions
        sessions.graphs.before_call()
        sessions.read_free_memory(inputs)
        self.sources.note(session, inputs)
        is_other, self.latest = session is not self.latest, session
        try:
            outputs = sessions.run(session, inputs, replay)
        finally:
            sessions.pass_on_warnings(session)
        if is_other and sessions.log.shows(LogLevel.INFO):
            sessions.log.say(LogLevel.INFO, C.format_plan_table(session.report().table))
        return outputs
