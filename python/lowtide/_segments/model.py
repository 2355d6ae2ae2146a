"""Runs a model as segments. C++ decides what each keeps; this tells it what Python is doing."""

from __future__ import annotations

import contextlib
import functools
import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from lowtide._capture.graph_call import Runner
from lowtide._capture.joint.tracer import JointGraph
from lowtide._capture.region import Callee, Compiled, Region
from lowtide._capture.replay import Replay
from lowtide._errors import BudgetError, CaptureError, SegmentEdge, is_out_of_memory
from lowtide._lazy.tensor import gradient_entries
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._runtime.sessions import Sessions
from lowtide._segments.checkpoint import Checkpoint
from lowtide._segments.layers import ModuleTree, largest_gathering
from lowtide._segments.router import Refusals, Router, Units
from lowtide._segments.tape import Tape
from lowtide._state import RandomState
from lowtide._torch.autograd import around_backward, is_in_backward
from lowtide._torch.dispatch import is_alias_of
from lowtide._torch.pytree import tree_leaves

_CPU = torch.device("cpu")
_SHORTEST_GROUP = 3


class SegmentedModel:
    """For the model, or for the part of it at `path`."""

    def __init__(self, sessions: Sessions, path: str, splits_at_layers: bool) -> None:
        self._sessions, self._path, self._splits_at_layers = sessions, path, splits_at_layers
        self._history = C.TraceHistory(sessions.budget)
        note = functools.partial(_note_refusal, sessions)
        self._units = Units(
            Refusals(sessions.region, sessions.excuse, note, sessions.options.retry)
        )
        self._verdicts: dict[Any, bool] = {}  # By recorded stretch: it was rebuilt correctly.
        self._opened: _Step | None = None
        self.router: Router | None = None  # Of the call that is under way.
        self._backward = _BackwardWatch(sessions)
        self.latest: C.SegmentedCall | None = None
        self.graphs: list[C.Session] = []  # That the latest call ran.

    @property
    def is_opened(self) -> bool:
        return self._opened is not None

    @contextlib.contextmanager
    def opened(self, module: nn.Module, arguments: Any) -> Iterator[None]:
        """Has the next call count what is allocated from now on, as by its module's hooks."""
        self._opened = self._open(module, arguments, is_root_sharded=True)
        try:
            yield
        finally:
            step, self._opened = self._opened, None
            if step is not None:
                step.call.abandon()

    def call(
        self,
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        refusal: CaptureError | None,
    ) -> Any:
        """`refusal` is why the model is not one graph, if that was tried."""
        step, self._opened = self._opened or self._open(module, (args, kwargs)), None
        call, sessions = step.call, self._sessions
        # FSDP frees the weights that a cache would later be computed from.
        sessions.unused_cache.is_unasked &= not step.tree.is_sharded
        sessions.unused_cache.graphs = max(step.tree.layer_count, 1)
        self._warn_about_plan()
        # Stepping in backward changes weights before the step's whole peak is known.
        is_stepping = sessions.stepper is not None and sessions.stepper._is_active
        undo = _undoing(module) if call.may_be_refused and not is_stepping else None
        try:
            with step.running(is_captured=refusal is None or not refusal.is_passing):
                self.router = Router(self._units, step.tree, step, refusal)
                result = self.router.run(module, args, kwargs)
            handle = call.pause()
            # A trial backward would have FSDP reduce its gradients.
            if undo is not None and not step.tree.is_sharded:
                _refuse_if_over_budget(call, module, result, undo)
        except BaseException as error:
            if is_out_of_memory(error, step.device):
                _warn(sessions, call.note_out_of_memory())
            call.abandon()
            raise
        finally:
            self.router = None
        self.latest, self.graphs = call, step.graphs
        self._backward.watch(call, handle, step.device, result, undo)
        return result

    def _open(self, module: nn.Module, arguments: Any, is_root_sharded: bool = False) -> _Step:
        sessions = self._sessions
        self._backward.notice_failure()
        if self.latest is not None:
            self.latest.abandon()
        elif sessions.options.budget is not None:
            gc.collect()  # Older garbage that is freed during the step would hide its peak.
        tensors = [item for item in tree_leaves(arguments) if isinstance(item, torch.Tensor)]
        weights: list[torch.Tensor] = [w for w in module.parameters() if not is_lazy(w)]
        device = next((item.device for item in (*weights, *tensors) if item.is_cuda), _CPU)
        if sessions.options.budget is not None:
            sessions.read_free_memory([*weights, *tensors])
        tree = ModuleTree(module, self._path, self._splits_at_layers, is_root_sharded)
        call = C.SegmentedCall(
            self._history,
            sessions.budget,
            sessions.asked,
            [size for tensor in tensors if not tensor.is_nested for size in tensor.shape],
            all(w.grad is not None for w in weights if w.requires_grad and w.is_leaf),
            str(device),
            self._path,
            # The thread of gloo, which gathers on a CPU, lets go of each buffer at no fixed time.
            largest_gathering(module) if tree.is_sharded and device == _CPU else 0,
        )
        return _Step(sessions, call, tree, device, self._verdicts)

    def _warn_about_plan(self) -> None:
        plan = self._sessions.options.plan
        counted = (
            f"{plan.source}: the model runs as segments, so occurrences are counted anew in "
            'each segment; name the layers with "module" instead'
        )
        for warning in plan.warnings + [counted] * plan.counts_occurrences:
            self._sessions.log.say(LogLevel.WARNING, warning)


class _Step:
    """The forward pass of one call."""

    def __init__(
        self,
        sessions: Sessions,
        call: C.SegmentedCall,
        tree: ModuleTree,
        device: torch.device,
        verdicts: dict[Any, bool],
    ) -> None:
        self.sessions, self.call, self.tree, self.device = sessions, call, tree, device
        self.graphs: list[C.Session] = []
        self._is_captured = True
        self._name_of = functools.partial(_name_in, weakref.ref(tree.root))
        self._tape = Tape(call, verdicts, sessions.note_fallback, self._name_of)
        self.checkpoint: Checkpoint | None = None  # Of the open group, if it may be checkpointed.
        self._members: int | None = None  # Its graphs so far. None if no group is open.
        self._long_groups = 0
        self._is_in_layer = False

    @contextlib.contextmanager
    def running(self, is_captured: bool) -> Iterator[None]:
        self._is_captured = is_captured
        with self._tape.installed(self.call.records_stretches):
            yield
        self.checkpoint = None  # Backward needs the last group at once.

    def is_routable(self) -> bool:
        # Under the model's own checkpoint, a second run would not come through the router.
        return self._is_captured and self._tape.is_outermost()

    @contextlib.contextmanager
    def within(self, path: str) -> Iterator[None]:
        is_layer = self.tree.is_layer(path) and not self._is_in_layer
        # FSDP gathers and frees weights between its modules, which must never be replayed.
        records = not self.tree.is_sharded or self.tree.is_in_layer(path)
        with contextlib.ExitStack() as stack:
            if is_layer:
                stack.enter_context(self._layer())
            stack.enter_context(self._tape.within(path, records))
            yield

    @contextlib.contextmanager
    def _layer(self) -> Iterator[None]:
        """The segments of a layer are one group."""
        with self._tape.paused():
            self._end_group()
            self._begin_group(is_layer=True)
        self._is_in_layer = True
        try:
            yield
            with self._tape.paused():
                self._end_group()
        finally:
            self._is_in_layer = False

    def before_graph(self) -> None:
        """Outside the layers each group is one graph longer than the one before, which gives n
        graphs about sqrt(n) groups of as many members."""
        if not (self._is_in_layer or self.tree.is_sharded):
            if self._members is not None and self._members >= _SHORTEST_GROUP + self._long_groups:
                self._long_groups += 1
                self._end_group()
            if self._members is None:
                self._begin_group(is_layer=False)
        if self._members is not None:
            self._members += 1

    def _begin_group(self, is_layer: bool) -> None:
        self.checkpoint = Checkpoint() if self.call.begin_group(is_layer) else None
        self._members = 0

    def _end_group(self) -> None:
        if self._members is None:
            return
        checkpoint, self.checkpoint, self._members = self.checkpoint, None, None
        first = self.call.end_group(checkpoint is not None and checkpoint.close())
        if checkpoint is not None and first is not None:
            checkpoint.drop(functools.partial(self.call.begin_rerun, first), self._name_of)
            self.call.end_checkpoint()

    def run_graph(self, region: Region, callee: Callee, args: Any, kwargs: Any) -> Any:
        with self._tape.paused(), _running(self, callee):
            return region.call(_compile, callee, args, kwargs)


class _Running(threading.local):
    """The step and the callee whose graph this thread is about to run. A graph serves many."""

    step: _Step
    callee: Callee


_now = _Running()


@contextlib.contextmanager
def _running(step: _Step, callee: Callee) -> Iterator[None]:
    outer = dict(vars(_now))
    _now.step, _now.callee = step, callee
    try:
        yield
    finally:
        vars(_now).clear()
        vars(_now).update(outer)


def _compile(trace: JointGraph) -> Compiled:
    if not trace.has_ops:
        return Compiled(None, lambda _: lambda inputs, replay: [])
    graph = _Graph(trace.text, trace.python_ops)
    session = graph.session()  # It may refuse the graph.

    def adopt(_: bool) -> Runner:
        _now.step.sessions.note_capture(session)
        return graph.run

    return Compiled(session, adopt)


class _Graph:
    """One capture, with a session for each kind of segment that it serves as."""

    def __init__(self, text: str, python_ops: list[Any]) -> None:
        self._text, self._python_ops = text, python_ops
        self._sessions: dict[Any, C.Session] = {}

    def session(self) -> C.Session:
        step, path = _now.step, _now.callee.path
        name, is_in_layer = step.call.name_for(_place(path)), step.tree.is_in_block(path)
        key = is_in_layer if step.sessions.asked.treats_segments_alike else name
        if key not in self._sessions:
            segment = name, path, is_in_layer
            self._sessions[key] = step.sessions.make(self._text, self._python_ops, segment=segment)
        return self._sessions[key]

    def run(self, inputs: list[Any], replay: Replay) -> list[torch.Tensor]:
        step, path, session = _now.step, _now.callee.path, self.session()
        sessions = step.sessions

        def forward(*given: Any) -> list[Any]:
            step.before_graph()
            checkpoint = step.checkpoint
            sources = checkpoint.before_run(inputs) if checkpoint else []
            outputs, call = step.call.run(session, _place(path), path, *given)
            if checkpoint and call:
                checkpoint.add(call, sources, inputs, outputs, replay)
            for output in outputs if step.tree.is_sharded else ():
                if isinstance(output, C.LazyOutput):
                    output.share_weights()
            return outputs

        try:
            outputs = sessions.run(session, forward, inputs, replay)
        finally:  # Most rules of a plan select nothing in some segment.
            sessions.pass_on_warnings(session, but_from=sessions.options.plan.source)
        step.graphs.append(session)
        return outputs


def _place(path: str) -> str:
    return path or "the model"


class _BackwardWatch:
    """Tells a call when its backward begins and ends."""

    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._unfinished: tuple[C.SegmentedCall, torch.device, int] | None = None

    def watch(
        self,
        call: C.SegmentedCall,
        handle: C.OpenCall,
        device: torch.device,
        result: Any,
        undo: Callable[[], None] | None,
    ) -> None:
        weak = weakref.ref(self)  # Autograd's nodes must not keep the wrapper's state alive.
        pending = [undo]

        def begin(_: C.OpenCall = handle) -> None:  # The call is open while autograd holds this.
            call.resume()
            if (watch := weak()) and not watch._unfinished:
                watch._unfinished = call, device, _allocator_failures(device)

        def end() -> None:
            restore, pending[0] = pending[0], None
            if watch := weak():
                watch._unfinished = None
            try:
                warning = call.finish(restore is not None)
            except BudgetError:
                assert restore is not None
                restore()
                raise
            if watch:
                _warn(watch._sessions, warning)

        around_backward(gradient_entries(result), begin, end)

    def notice_failure(self) -> None:
        """Autograd shows its errors to no hook, and only a GPU's allocator counts its failures."""
        failed, self._unfinished = self._unfinished, None
        if failed is None or is_in_backward():
            return
        call, device, failures = failed
        is_likely = device == _CPU and self._sessions.budget.is_auto
        if is_likely or _allocator_failures(device) > failures:
            _warn(self._sessions, call.note_out_of_memory())


def _allocator_failures(device: torch.device) -> int:
    if device == _CPU:
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0))


def _refuse_if_over_budget(
    call: C.SegmentedCall, module: nn.Module, result: Any, undo: Callable[[], None]
) -> None:
    """Where the step is sure to exceed the budget, a trial backward finds the true minimum."""
    trained = [w for w in module.parameters() if w.requires_grad and not is_lazy(w)]
    gradient_bytes = sum(weight.nbytes for weight in trained)
    outputs = [t for t in tree_leaves(result) if torch.is_tensor(t) and t.requires_grad]
    if not outputs or not trained or not call.is_over_budget(gradient_bytes):
        return
    losses = [output for output in outputs if output.numel() == 1] or outputs
    call.resume()
    torch.autograd.grad(losses, trained, [*map(torch.ones_like, losses)], allow_unused=True)
    undo()
    call.refuse(gradient_bytes)


def _note_refusal(sessions: Sessions, refusal: CaptureError) -> None:
    if not isinstance(refusal, SegmentEdge):
        sessions.note_refusal(refusal)


def _warn(sessions: Sessions, warning: str) -> None:
    if warning:
        sessions.log.say(LogLevel.WARNING, warning)


def _name_in(model: Callable[[], nn.Module | None], tensor: torch.Tensor) -> str:
    module = model()
    for name, item in (*module.named_parameters(), *module.named_buffers()) if module else ():
        if is_alias_of(item, tensor):
            return name
    return f"a tensor of the sizes {list(tensor.shape)}"


def _undoing(module: nn.Module) -> Callable[[], None]:
    """The copies are on the host, where they take none of a GPU's budget."""
    random = RandomState()
    buffers = [(b, b.to("cpu", copy=True)) for b in module.buffers() if not is_lazy(b)]

    def undo() -> None:
        random.restore()
        for buffer, before in buffers:
            buffer.data.copy_(before)

    return undo
