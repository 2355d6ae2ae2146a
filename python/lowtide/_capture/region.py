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
from lowtide._capture.sources import Names, definition_of
from lowtide._capture.tracer import Result, Trace, trace
from lowtide._errors import BudgetError, CaptureError, GraphMiss
from lowtide._native import C
from lowtide._python_ops.registry import verdict
from lowtide._python_ops.runtime import StaleSizes
from lowtide._state import RandomState

MAX_GRAPHS = 32  # Per region. The one that has gone unused for longest makes room.
# A region that keeps needing graphs is given up. Capture costs credit, which calls earn back.
_MAX_CREDIT = 24.0
_CREDIT_PER_CALL = 0.02
_COST_AFTER_A_MISS = 3.0  # Random branches can have as many paths as there are steps.
_MAX_ATTEMPTS = 4  # Captures within one call, as a PythonOp's sizes are learned.

Runner = Callable[[list[Any]], list[torch.Tensor]]


class Compiler(Protocol):
    def __call__(self, trace: Trace) -> Runner: ...


@dataclass(eq=False)
class _Capture:
    translation: Translation
    verdicts: dict[str, bool | None]
    generators: list[torch.Generator]  # The runtime restores only the default ones.
    backends: tuple[Any, ...]

    def accepts(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        return (
            self.backends == _backends()
            and self.translation.accepts(module, args, kwargs)
            and all(verdict(name) == then for name, then in self.verdicts.items())
        )


def _backends() -> tuple[Any, ...]:
    """The switches by which PyTorch chooses among ops, and which Dynamo does not guard."""
    cuda = torch.backends.cuda
    attention: tuple[Any, ...] = (
        cuda.flash_sdp_enabled,
        cuda.mem_efficient_sdp_enabled,
        cuda.math_sdp_enabled,
        cuda.cudnn_sdp_enabled,
    )
    return (
        *(enabled() for enabled in attention),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
    )


class Region:
    """Runs `module.forward` through graphs that `compiler` makes runnable."""

    def __init__(self, prefix: str = "") -> None:
        self._prefix = prefix
        self._translator = Translator()
        self._captures: list[_Capture] = []  # The most recently used first.
        self._size_runs: dict[str, list[Any]] = {}
        self._credit = _MAX_CREDIT
        self._refusal: CaptureError | None = None

    def give_up(self, refusal: CaptureError, for_good: bool) -> None:
        """No more captures are tried. Calls that an existing graph accepts still run in it."""
        if for_good:
            self._refusal = refusal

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
        last_miss = None
        self._credit = min(self._credit + _CREDIT_PER_CALL, _MAX_CREDIT)
        while True:
            is_new = not untried
            if is_new:
                self._pay_for_capture(module, last_miss)
            capture = self._capture(compiler, module, args, kwargs) if is_new else untried.pop(0)
            if not is_new and not capture.accepts(module, args, kwargs):
                continue
            before = self._captures
            self._captures = [capture, *(c for c in before if c is not capture)][:MAX_GRAPHS]
            own_random = RandomState(capture.generators) if capture.generators else None
            try:
                return capture.translation.run(module, args, kwargs)
            except GraphMiss as miss:
                random.setstate(python_random)
                if own_random:
                    own_random.restore()
                last_miss = str(miss)
                is_stale = isinstance(miss, StaleSizes)
                self._captures = [c for c in before if not (is_stale and c is capture)]
                attempts += is_new
                if attempts == _MAX_ATTEMPTS or (is_new and not is_stale):
                    raise CaptureError(f"{miss}, even for the inputs of its capture") from None
            except (BudgetError, CaptureError):
                random.setstate(python_random)
                raise

    def _pay_for_capture(self, module: torch.nn.Module, last_miss: str | None) -> None:
        if self._refusal is not None:
            raise type(self._refusal)(str(self._refusal))
        if self._credit < 1:
            cause = last_miss or f"something that it reads keeps changing ({definition_of(module)})"
            raise CaptureError(f"it needs a new graph for nearly every call: {cause}")
        self._credit -= _COST_AFTER_A_MISS if last_miss else 1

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
        except CaptureError:
            self._credit += 1  # A call that is simply wrong must not count against the model.
            raise
        finally:
            job.clear()
        return _Capture(
            translation, intercepts.functions.verdicts, intercepts.functions.generators, _backends()
        )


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
    base = values[result.base]
    if torch._C._is_alias_of(value, base):  # type: ignore[attr-defined]
        return C.as_view_of(value, base)
    # A view of an input that the model has changed lies on the runtime's copy of that input.
    offset = base.storage_offset() + value.storage_offset()
    return base.as_strided(value.shape, value.stride(), offset)
