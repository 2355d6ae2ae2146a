"""Runs a model that is one graph."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch

from lowtide._capture.graph_call import Runner
from lowtide._capture.joint.tracer import JointGraph
from lowtide._capture.region import Callee
from lowtide._capture.replay import Replay
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._runtime.export import InputSources
from lowtide._runtime.sessions import Sessions


class WholeModel:
    """For one wrapper."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self.region = sessions.region()
        self.latest: C.Session | None = None
        self.sources = InputSources()

    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self.sources.during(module, (args, kwargs)):
            return self.region.call(self._compile, Callee(module), args, kwargs)

    def _compile(self, trace: JointGraph) -> Runner:
        sessions = self._sessions
        session = sessions.make(trace.text, trace.python_ops)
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
            outputs = sessions.run(session, session.forward, inputs, replay)
        finally:
            sessions.pass_on_warnings(session)
        if is_other and sessions.log.shows(LogLevel.INFO):
            sessions.log.say(LogLevel.INFO, C.format_plan_table(session.report().table))
        return outputs
