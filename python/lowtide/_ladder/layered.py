"""The lower rungs: Python runs the model, each layer is a graph, and the rest is eager blocks."""

from __future__ import annotations

import contextlib
import functools
import json
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from lowtide._capture.graph_call import Runner
from lowtide._capture.hooks import active_transform, around_backward
from lowtide._capture.region import Region
from lowtide._capture.replay import Replay
from lowtide._capture.tracer import Trace
from lowtide._errors import CaptureError, is_out_of_memory
from lowtide._ladder.layers import find_layers, is_sharded
from lowtide._ladder.ledger import Account, Ledger, over_budget
from lowtide._ladder.tape import Tape
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._report import MemoryReport
from lowtide._sessions import Sessions
from lowtide._state import RandomState


class LayeredModel:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._ledger = Ledger(sessions)
        self._regions: dict[str, Region] = {}
        self._verdicts: dict[Any, bool] = {}  # By eager block: it was rebuilt correctly.
        self._lean_plan = _lean_plan(sessions.options.plan)
        self._account = Account((), False)
        self._captures, self._thread = True, 0  # Of the latest call.
        self.ran_natively = False  # Some layer of the latest call did.

    def call(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], captures: bool
    ) -> Any:
        """Without `captures`, as for a single call, every layer is an eager block."""
        weights: list[torch.Tensor] = [w for w in module.parameters() if not is_lazy(w)]
        is_distributed = any(map(is_sharded, module.modules()))
        # FSDP frees the weights that a cache would later be computed from.
        self._sessions.unused_cache.is_unasked &= not is_distributed
        self._captures, self._thread = captures, threading.get_ident()
        account = self._account = self._ledger.open((args, kwargs), weights)
        self.ran_natively = False
        self._warn_about_plan()
        # A trial backward would hold the gradients that stepping in backward frees.
        is_stepping = self._sessions.stepper is not None and self._sessions.stepper._is_active
        is_doubtful = not (account.is_known or is_stepping) and account.budget == account.hard_limit
        undo = _undoing(module) if is_doubtful else None
        name_of = functools.partial(_name_in, weakref.ref(module))
        tape = Tape(account, self._verdicts, self._sessions.note_fallback, name_of)
        try:
            # FSDP gathers and frees weights between the layers, which must never be replayed.
            records = not (account.is_roomy or is_distributed)
            with self._routed(module, tape), tape.recording("", records):
                result = module.forward(*args, **kwargs)
            outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
            if undo is not None and not is_distributed:
                self._refuse_if_hopeless(account, outputs, weights, undo)
        except BaseException as error:
            if is_out_of_memory(error, account.device):
                self._ledger.note_out_of_memory(account)
            self._ledger.abandon()
            raise
        ledger = self._ledger
        ledger.end_forward(account)
        around_backward(
            outputs, lambda: ledger.begin_backward(account), lambda: ledger.close(account)
        )
        return result

    def report(self) -> MemoryReport:
        account = self._account
        native = [item.report() for item in account.recomputed if isinstance(item, C.Session)]
        eager = [op for item in account.recomputed if isinstance(item, list) for op in item]
        return MemoryReport(
            budget_bytes=account.budget if account.budget != 0 else account.peak,
            predicted_peak_bytes=account.peak,
            unoptimized_peak_bytes=account.peak + account.dropped,
            recomputed_ops=sum(report.recomputed_ops for report in native) + len(eager),
            recomputed_python_ops=sum(report.recomputed_python_ops for report in native),
            fused_kernels=sum(report.fused_kernels for report in native),
            recomputed=[op for report in native for op in report.recomputed] + eager,
        )

    def _warn_about_plan(self) -> None:
        plan = self._sessions.options.plan
        counted = (
            f"{plan.source}: the model runs layer by layer, so occurrences are counted anew in "
            'each layer; name the layers with "module" instead'
        )
        for warning in plan.warnings + [counted] * plan.counts_occurrences:
            self._sessions.log.say(LogLevel.WARNING, warning)

    def _refuse_if_hopeless(
        self,
        account: Account,
        outputs: list[torch.Tensor],
        weights: list[torch.Tensor],
        undo: Callable[[], None],
    ) -> None:
        """Where the step is sure to exceed the budget, a trial backward finds the true minimum."""
        trained = [weight for weight in weights if weight.requires_grad]
        gradients = 0 if account.accumulating else sum(weight.nbytes for weight in trained)
        if max(self._ledger.peak_so_far(), gradients) <= account.hard_limit or not outputs:
            return
        losses = [output for output in outputs if output.numel() == 1] or outputs
        outputs.clear()
        torch.autograd.grad(losses, trained, [*map(torch.ones_like, losses)], allow_unused=True)
        peak = self._ledger.peak_so_far()
        undo()
        raise over_budget(account, max(peak, gradients))

    @contextlib.contextmanager
    def _routed(self, module: nn.Module, tape: Tape) -> Iterator[None]:
        """While the model runs, each layer's `forward` is ours. Its hooks run as they always do."""
        layers = {id(layer): (path, layer) for path, layer in find_layers(module)}
        self._sessions.unused_cache.graphs = len(layers)
        with contextlib.ExitStack() as stack:
            for path, layer in layers.values():
                own = vars(layer).get("forward")
                call = functools.partial(self._call_layer, tape, path, layer, own)
                routed = functools.update_wrapper(call, layer.forward)
                stack.enter_context(_forward_of(layer, routed))
            yield

    def _call_layer(
        self, tape: Tape, path: str, layer: nn.Module, own: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        if threading.get_ident() != self._thread:
            return (own or type(layer).forward.__get__(layer))(*args, **kwargs)
        with _forward_of(layer, own):
            # Under the model's own checkpoint, a second run would not come through here.
            if not torch.is_grad_enabled() or not tape.is_outermost() or active_transform():
                return layer.forward(*args, **kwargs)
            if path not in self._regions:
                self._regions[path] = self._sessions.region(path)
            region, refusal = self._regions[path], None
            with tape.paused():
                try:
                    if self._captures:
                        return region.call(self._compile, layer, args, kwargs)
                except CaptureError as error:
                    refusal = self._sessions.excuse(error)
                with tape.recording(path, not self._account.is_roomy):
                    result = layer.forward(*args, **kwargs)
            if refusal is not None:
                region.give_up(refusal, for_good=not self._sessions.options.retry)
                what = f"{type(layer).__name__} runs in eager PyTorch"
                self._sessions.note_fallback(what, str(refusal))
            return result

    def _compile(self, trace: Trace) -> Runner:
        sessions, unlimited = self._sessions, C.Budget(None)
        lean = sessions.make(trace, unlimited, self._lean_plan, 0)
        plan = C.Plan() if sessions.options.is_layerwise else sessions.options.plan
        keeping = sessions.make(trace, unlimited, plan, 0)
        lean.serve_as_layer()
        keeping.serve_as_layer()
        sessions.note_capture(keeping)
        return functools.partial(LayeredModel._run, weakref.proxy(self), keeping, lean)

    def _run(
        self, keeping: C.Session, lean: C.Session, inputs: list[Any], replay: Replay
    ) -> list[torch.Tensor]:
        sessions, account = self._sessions, self._account
        kept, dropped = account.kept, account.dropped
        keeps = account.is_roomy or account.may_keep(
            keeping.stash_bytes(inputs) - lean.stash_bytes(inputs)
        )
        session = keeping if keeps else lean
        try:
            outputs = sessions.run(session, inputs, replay)
        except Exception:  # Another graph, or an eager block, is tried.
            account.kept, account.dropped = kept, dropped
            raise
        finally:  # Most rules of a plan select nothing in some layer.
            sources = sessions.options.plan.source, self._lean_plan.source
            sessions.pass_on_warnings(session, but_from=sources)
        account.recomputed.append(session)
        self.ran_natively = True
        return outputs


def _name_in(model: Callable[[], nn.Module | None], tensor: torch.Tensor) -> str:
    module = model()
    for name, item in (*module.named_parameters(), *module.named_buffers()) if module else ():
        if torch._C._is_alias_of(item, tensor):  # type: ignore[attr-defined]
            return name
    return f"a tensor of the sizes {list(tensor.shape)}"


def _lean_plan(plan: C.Plan) -> C.Plan:
    """Recomputes all of a layer, but for what the user's rules keep."""
    given = json.loads(plan.to_json())
    rules = given.get("rules", []) if isinstance(given, dict) else []
    everything = {"action": "recompute", "module": "*"}
    return C.parse_plan(json.dumps({"version": 1, "rules": [everything, *rules]}))


def _undoing(module: nn.Module) -> Callable[[], None]:
    random = RandomState()
    buffers = [(buffer, buffer.clone()) for buffer in module.buffers() if not is_lazy(buffer)]

    def undo() -> None:
        random.restore()
        for buffer, before in buffers:
            buffer.data.copy_(before)

    return undo


@contextlib.contextmanager
def _forward_of(layer: nn.Module, forward: Any) -> Iterator[None]:
    """Sets the `forward` in the layer's own dictionary, or with None removes it, for a while."""

    def put(value: Any) -> None:
        vars(layer).pop("forward", None)
        vars(layer).update({} if value is None else {"forward": value})

    before = vars(layer).get("forward")
    put(forward)
    try:
        yield
    finally:
        put(before)
