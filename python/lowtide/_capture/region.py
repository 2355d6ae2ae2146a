"""The captures of one module, and the choice among them for each call."""

from __future__ import annotations

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from lowtide._capture.dynamo import Translation, Translator
from lowtide._capture.intercepts import Intercepts
from lowtide._capture.sources import Names
from lowtide._capture.tracer import Result, Trace, trace
from lowtide._errors import CaptureError, GraphMiss
from lowtide._python_ops.registry import verdict
from lowtide._python_ops.runtime import StaleSizes

MAX_GRAPHS = 32  # Per region. The one that has gone unused for longest makes room.
_MAX_ATTEMPTS = 4  # Captures within one call, as a PythonOp's sizes are learned.

Runner = Callable[[list[Any]], list[torch.Tensor]]


class Compiler(Protocol):
    def __call__(self, trace: Trace) -> Runner: ...


@dataclass(eq=False)
class _Capture:
    translation: Translation
    verdicts: dict[str, bool | None]

    def accepts(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        return self.translation.accepts(module, args, kwargs) and all(
            verdict(name) == then for name, then in self.verdicts.items()
        )


class Region:
    """Runs `module.forward` through graphs that `compiler` makes runnable."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._translator = Translator()
        self._captures: list[_Capture] = []  # The most recently used first.
        self._size_runs: dict[str, list[Any]] = {}

    def call(
        self,
        compiler: Compiler,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Raises CaptureError, with nothing changed, if no graph can be made for this call."""
        python_random = random.getstate()  # Dynamo's code draws from it ahead of the graph.
        untried = list(self._captures)
        attempts = 0
        while True:
            is_new = not untried
            capture = self._capture(compiler, module, args, kwargs) if is_new else untried.pop(0)
            if not is_new and not capture.accepts(module, args, kwargs):
                continue
            try:
                result = capture.translation.run(module, args, kwargs)
            except GraphMiss as miss:
                random.setstate(python_random)
                attempts += is_new
                if isinstance(miss, StaleSizes) and not is_new:
                    self._captures.remove(capture)
                if attempts == _MAX_ATTEMPTS or (is_new and not isinstance(miss, StaleSizes)):
                    raise CaptureError(f"{miss}, even for the inputs of its capture") from None
                continue
            others = [other for other in self._captures if other is not capture]
            self._captures = [capture, *others][:MAX_GRAPHS]
            return result

    def _capture(
        self,
        compiler: Compiler,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> _Capture:
        # Dynamo may hold on to its backend, which must then hold neither the call nor the model.
        job = [(compiler, Names(module, self._prefix, args, kwargs))]

        def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            traced = trace(graph, examples, job[0][1])
            return _GraphCall(job[0][0](traced), traced.constants, traced.results)

        intercepts = Intercepts(module, self._size_runs)
        try:
            translation = self._translator.translate(backend, intercepts, args, kwargs)
        finally:
            job.clear()
        return _Capture(translation, intercepts.verdicts)


class _GraphCall:
    """What Dynamo's code calls in place of its graph."""

    def __init__(
        self, runner: Runner, constants: list[torch.Tensor], results: list[Result]
    ) -> None:
        self._runner, self._constants, self._results = runner, constants, results

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        values = [*inputs, *self._runner([*inputs, *self._constants])]
        return tuple(_result(result, values) for result in self._results)


def _result(result: Result, values: list[Any]) -> Any:
    value = values[result.index]
    if result.is_number:
        return value.item()
    if result.base is None:
        return value
    return values[result.base].as_strided(value.shape, value.stride(), value.storage_offset())
