"""The captures of one module, and the choice among them for each call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import fx

from lowtide._capture.dynamo import Translation, Translator, cache_entries
from lowtide._capture.graph_call import GraphCall, Runner
from lowtide._capture.handlers import HANDLED
from lowtide._capture.intercepts import Intercepts
from lowtide._capture.replay import EagerGraph, HiddenState
from lowtide._capture.sources import Names, definition_of
from lowtide._capture.tracer import Trace, trace
from lowtide._errors import CaptureError, GraphMiss, PassingRefusal
from lowtide._kv_cache import UnusedCache
from lowtide._python_ops.registry import verdict
from lowtide._python_ops.runtime import StaleSizes

MAX_GRAPHS = 32  # Per region. The one that has gone unused for longest makes room.
# A region that keeps needing graphs is given up. Capture costs credit, which calls earn back.
_MAX_CREDIT = 24.0
_CREDIT_PER_CALL = 0.02
_COST_AFTER_A_MISS = 3.0  # Random branches can have as many paths as there are steps.
_MAX_ATTEMPTS = 4  # Captures within one call, as a PythonOp's sizes are learned.

_GLOBAL_HOOKS = [
    hooks for name, hooks in vars(torch.nn.modules.module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]  # fmt: skip


class Compiler(Protocol):
    def __call__(self, trace: Trace) -> Runner: ...


@dataclass(eq=False)
class _Capture:
    translation: Translation
    verdicts: dict[str, bool | None]
    conditions: list[Callable[[], bool]]
    backends: tuple[Any, ...]

    def accepts(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        return (
            self.backends == _backends()
            and self.translation.accepts(module, args, kwargs)
            and all(verdict(name) == then for name, then in self.verdicts.items())
            and all(holds() for holds in self.conditions)
        )


def _backends() -> tuple[Any, ...]:
    """The switches and global hooks by which PyTorch chooses its ops, unguarded by Dynamo."""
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
        *map(tuple, _GLOBAL_HOOKS),
    )


class Region:
    """Runs `module.forward` through graphs that `compiler` makes runnable."""

    def __init__(
        self, cache: UnusedCache, announce_replay: Callable[[], None], prefix: str = ""
    ) -> None:
        self._cache, self._announce_replay, self._prefix = cache, announce_replay, prefix
        self._translator = Translator()
        self._captures: list[_Capture] = []  # The most recently used first.
        self._size_runs: dict[str, list[Any]] = {}
        self._credit = _MAX_CREDIT
        self._refusal: CaptureError | None = None

    def give_up(self, refusal: CaptureError, for_good: bool) -> None:
        """No more captures are tried. Calls that an existing graph accepts still run in it."""
        if for_good and not isinstance(refusal, PassingRefusal):
            self._refusal = refusal

    def call(
        self,
        compiler: Compiler,
        module: torch.nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Raises CaptureError, with nothing changed, if no graph can be made for this call."""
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
            try:
                return capture.translation.run(module, args, kwargs)
            except GraphMiss as miss:
                last_miss = str(miss)
                is_stale = isinstance(miss, StaleSizes)
                self._captures = [c for c in before if not (is_stale and c is capture)]
                attempts += is_new
                if attempts == _MAX_ATTEMPTS or (is_new and not is_stale):
                    raise CaptureError(f"{miss}, even for the inputs of its capture") from None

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
        intercepts = Intercepts(module, self._size_runs)
        # Dynamo may hold on to its backend, which must then hold neither the call nor the model.
        names = Names(module, self._prefix, args, kwargs)
        job = [functools.partial(self._compile, compiler, names, intercepts)]

        def backend(graph: fx.GraphModule, examples: Sequence[Any]) -> Callable[..., Any]:
            return job[0](graph, examples)

        try:
            translation = self._translator.translate(backend, intercepts, args, kwargs)
            intercepts.functions.check_unread(lambda: translation.accepts(module, args, kwargs))
        except CaptureError as error:
            self._credit += 1  # A call that is simply wrong must not count against the model.
            if not str(error).endswith(")"):
                error.args = (f"{error} ({definition_of(module)})",)
            raise
        finally:
            job.clear()
        conditions = list(intercepts.conditions.values())
        return _Capture(translation, intercepts.functions.verdicts, conditions, _backends())

    def _compile(
        self,
        compiler: Compiler,
        names: Names,
        intercepts: Intercepts,
        graph: fx.GraphModule,
        examples: Sequence[Any],
    ) -> GraphCall:
        intercepts.check()
        deferred, intercepts.conditions["cache"] = self._cache.choose(cache_entries(graph))
        traced = trace(graph, examples, names, deferred)
        functions = intercepts.functions
        hidden_state = functools.partial(HiddenState.now, functions.generators, functions.writers)
        return GraphCall(
            compiler(traced),
            EagerGraph(graph, examples, traced, self._announce_replay),
            traced.constants,
            hidden_state if traced.is_random else None,
            any(node.meta.get(HANDLED) for node in graph.graph.nodes),
            self._cache.defer,
        )
