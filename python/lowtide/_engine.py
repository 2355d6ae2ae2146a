"""Everything that a wrapper does with a call: capture, run, fall back, and report."""

from __future__ import annotations

import functools
import weakref
from pathlib import Path
from typing import Any

import torch

from lowtide._capture.region import Region, Runner
from lowtide._capture.tracer import Trace
from lowtide._errors import CaptureError, LowtideError
from lowtide._files import write_atomically
from lowtide._kv_cache import CACHE_NOTICE, returns_unwanted_cache
from lowtide._log import Log
from lowtide._native import C
from lowtide._options import LogLevel, Options, ignored_variables
from lowtide._report import MemoryReport


class Engine:
    def __init__(self, options: Options) -> None:
        self.options = options
        self._log = Log(options.debug.log_level)
        self._region = Region()
        self._latest: C.Session | None = None
        self._captures = 0
        self._native_calls = 0
        self._fallbacks: list[str] = []
        if ignored := ignored_variables():
            self._log.say(LogLevel.INFO, f"no effect in Lowtide: {', '.join(ignored)}")

    def call(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not torch.is_grad_enabled():  # Nothing is stashed, so there is nothing to plan.
            return module.forward(*args, **kwargs)
        if not returns_unwanted_cache(module, args, kwargs):
            return self._train(module, args, kwargs)
        result = self._train(module, args, {**kwargs, "use_cache": False})
        if hasattr(result, "past_key_values") or isinstance(result, tuple):
            self._log.say(LogLevel.WARNING, CACHE_NOTICE)
        return result

    def _train(self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._fallbacks and not self.options.retry:
            return module.forward(*args, **kwargs)
        try:
            return self._region.call(self._compile, module, args, kwargs)
        except CaptureError as error:
            if not self.options.allows_fallback(error):
                raise
            reason = str(error)
        # If the call itself is wrong, this raises eager's error, and the next call is captured.
        result = module.forward(*args, **kwargs)
        self._latest = None
        if reason not in self._fallbacks:
            self._fallbacks.append(reason)
        self._log.say(LogLevel.WARNING, f"running in eager PyTorch, with no plan: {reason}")
        return result

    def report(self) -> MemoryReport:
        report = functools.partial(
            MemoryReport,
            captures=self._captures,
            native_calls=self._native_calls,
            fallbacks=list(self._fallbacks),
        )
        if self._latest is None:
            return report()
        planned = self._latest.report()
        return report(
            predicted_peak_bytes=planned.predicted_peak,
            unoptimized_peak_bytes=planned.unoptimized_peak,
            recomputed_ops=planned.recomputed_ops,
            recomputed_python_ops=planned.recomputed_python_ops,
            recomputed=planned.recomputed,
            plan_table=planned.table,
        )

    def plan_json(self) -> str:
        if self._latest is None:
            raise LowtideError(
                "there is no plan yet: the runtime must first run a call with gradients"
            )
        return self._latest.plan().to_json()

    def _compile(self, trace: Trace) -> Runner:
        session = C.Session(trace.text, self.options.plan, self.options.level, trace.python_ops)
        self._captures += 1
        debug = self.options.debug
        if debug.save_onnx:
            name = f"{debug.onnx_prefix}_graph_{self._captures}.txt"
            write_atomically(Path(debug.save_path) / name, session.graph_text())
        return functools.partial(Engine._run, weakref.proxy(self), session)

    def _run(self, session: C.Session, inputs: list[Any]) -> list[torch.Tensor]:
        outputs = session.forward(inputs)
        self._native_calls += 1
        if session is not self._latest:
            self._latest = session
            if self._log.shows(LogLevel.INFO):
                self._log.say(LogLevel.INFO, C.format_plan_table(session.report().table))
        for warning in session.take_warnings():
            self._log.say(LogLevel.WARNING, warning)
        return outputs
