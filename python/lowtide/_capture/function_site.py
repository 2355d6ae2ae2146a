"""One call of an autograd.Function in Dynamo's graph, which stays opaque."""

from __future__ import annotations

import math
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from lowtide._capture.joint.ir import Value
from lowtide._capture.joint.recorder import Recorder
from lowtide._python_ops.invocation import Invocation, as_tuple
from lowtide._python_ops.record import Record, operand_bytes
from lowtide._python_ops.registry import qualified_name, verdict
from lowtide._python_ops.runtime import PythonOp
from lowtide._python_ops.sizes import Formula, features_of, fit
from lowtide._python_ops.surroundings import Surroundings
from lowtide._python_ops.trial import undone
from lowtide._runtime.cublas import passing_bytes
from lowtide._state import Precision
from lowtide._torch.fake import FakeTensor, active_fake_mode, assume_true, detect_fake_mode


class FunctionSite:
    """Called with the operands, fake or real, it returns the Function's tensor results."""

    def __init__(self, invocation: Invocation, record: Record, fakes: Sequence[Any]) -> None:
        self.name = qualified_name(invocation.function)
        self.__name__ = self.__qualname__ = invocation.function.__name__
        self.invocation = invocation
        self.record = record
        self._histories: list[list[int]] = []  # Of each data-dependent size.
        self.shapes = [
            [self._rule(fakes, index, d, len(kind.order)) for d in range(len(kind.order))]
            for index, kind in enumerate(record.tensor_results)
        ]

    def __call__(self, *operands: Any) -> tuple[torch.Tensor, ...]:
        if _is_faking(operands):
            return self._apply(None, operands)
        with undone(Surroundings(self.invocation)):
            _, result = self.invocation.run(list(operands))
        return tuple(item.detach() for item in as_tuple(result) if isinstance(item, torch.Tensor))

    def apply(self, operands: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        """The same on real operands, with the Function's own history."""
        with undone(Surroundings(self.invocation)):
            result = self.invocation.apply(list(operands))
        return tuple(item for item in as_tuple(result) if isinstance(item, torch.Tensor))

    def trace(
        self, recorder: Recorder, python_ops: list[PythonOp], operands: Sequence[Any]
    ) -> tuple[torch.Tensor, ...]:
        python_ops.append(PythonOp(self.invocation, self.record, self.shapes, Precision.current()))
        with recorder.paused():
            return self._apply(_Emitter(self, recorder, python_ops), operands)

    def _apply(self, emitter: _Emitter | None, operands: Sequence[Any]) -> tuple[torch.Tensor, ...]:
        # Autograd follows only the tensors that are arguments themselves, not those in lists.
        followed = set(self.invocation.differentiable.values())
        operands = [
            item.detach() if getattr(item, "requires_grad", False) and i not in followed else item
            for i, item in enumerate(operands)
        ]
        results: tuple[torch.Tensor, ...] = _StandIn.apply(self, emitter, *operands)
        return results

    def _rule(self, fakes: Sequence[Any], result: int, dimension: int, rank: int) -> Formula | int:
        runs = [(features, shapes[result][dimension]) for features, shapes in self.record.runs]
        formula = fit(runs, _preferred(fakes, dimension, rank))
        if formula is not None:
            return formula
        history = [size for _, size in runs]
        if history not in self._histories:
            self._histories.append(history)
        return self._histories.index(history)

    def fake_results(
        self, operands: Sequence[Any], recorder: Recorder | None
    ) -> list[torch.Tensor]:
        fake_mode: Any = detect_fake_mode(operands)
        unknown = [fake_mode.shape_env.create_unbacked_symint() for _ in self._histories]
        for size, history in zip(unknown, self._histories, strict=True):
            assume_true(size >= 0)
            if recorder is not None:
                recorder.graph.symbols.guess(size, max(history))
        features = features_of(operands)
        results = []
        for index, kind in enumerate(self.record.tensor_results):
            if index in self.record.dirty:
                results.append(operands[self.record.dirty[index]])
                continue
            sizes = [unknown[r] if isinstance(r, int) else r(features) for r in self.shapes[index]]
            results.append(
                torch.empty_permuted(sizes, kind.order, dtype=kind.dtype, device=kind.device)
            )
        return results

    def context_value(self, operands: Sequence[Any]) -> Value:
        """The ctx, with an estimate of the bytes that only it holds on its main device."""
        record = self.record
        kinds = [*record.tensor_results, *record.owned]
        device = next((k.device for k in kinds if k.device.type != "cpu"), torch.device("cpu"))
        features = features_of(operands)
        preferred = _preferred(operands, 0, -1)

        def size_now(size: int) -> Any:
            return (fit([(record.owned_features, size)], preferred) or Formula(scale=size))(
                features
            )

        nbytes = sum(
            kind.dtype.itemsize * math.prod(map(size_now, shape))
            for kind, shape in zip(record.owned, record.owned_shapes, strict=True)
            if kind.device == device
        )
        return Value(nbytes=nbytes, device=device)


def _is_faking(operands: Sequence[Any]) -> bool:
    return active_fake_mode() is not None or any(isinstance(item, FakeTensor) for item in operands)


def _preferred(operands: Sequence[Any], dimension: int, rank: int) -> list[int]:
    """The same dimension of operands of the same rank, then the features that can vary."""
    same_place, start = [], 0
    for operand in operands:
        if isinstance(operand, torch.Tensor) and operand.dim() == rank:
            same_place.append(start + dimension)
        start += len(features_of([operand]))
    varying = [i for i, size in enumerate(features_of(operands)) if isinstance(size, torch.SymInt)]
    return [*same_place, *varying]


class _Emitter:
    """Writes a site's two nodes into the graph."""

    def __init__(self, site: FunctionSite, recorder: Recorder, python_ops: list[PythonOp]) -> None:
        self.recorder = recorder
        self.op = python_ops[-1]
        self.operands: Sequence[Any] = ()
        recorder.helpers.append(self)
        self._site = site
        self._handle = len(python_ops) - 1
        self._context = Value()
        self._scratch: Any = 0

    def forward(self, operands: Sequence[Any], results: list[torch.Tensor]) -> None:
        record, recorder = self._site.record, self.recorder
        self._context = self._site.context_value(operands)
        node = recorder.emit(
            "lowtide.python",
            [self._handle, list(operands)],
            [self._context],
            [operands[position] for position in record.written],
        )
        node.results += [
            None if i in record.dirty else recorder.new_root(r) for i, r in enumerate(results)
        ]
        self._scratch = operand_bytes(operands) * math.ceil(record.workspace * 16) // 16
        node.scratch = self._scratch + record.library_workspace
        allowed = verdict(self._site.name)
        node.random = True  # Whatever it drew at capture, it may draw next time.
        node.effect = not (record.repeats if allowed is None else allowed)

    def backward(self, saved: Sequence[Any], given: Sequence[Any], made: Sequence[Any]) -> None:
        arguments = [self._handle, [self._context, *saved, *given]]
        results = [*map(self.recorder.new_root, made)]
        node = self.recorder.emit("lowtide.python_backward", arguments, results)
        # A guess, until a step has run: a backward is never tried out, as it may have effects.
        node.scratch = 2 * (self._scratch + operand_bytes(made)) + max(
            _unpacking_bytes(saved, made), self._site.record.library_workspace
        )


def _unpacking_bytes(saved: Sequence[Any], made: Sequence[Any]) -> Any:
    """A quantized weight that forward multiplies as it is, backward unpacks for a plain product."""
    packed = [item for item in saved if item.dtype == torch.uint8 and item.dim() == 2]
    if not packed or not made:
        return 0
    return 2 * made[0].dtype.itemsize * operand_bytes(packed) + passing_bytes(made[0].device)


class _StandIn(torch.autograd.Function):
    """Has the Function's place in autograd, on fake tensors."""

    @staticmethod
    def forward(
        ctx: Any, site: FunctionSite, emitter: _Emitter | None, *operands: Any
    ) -> tuple[torch.Tensor, ...]:
        results = site.fake_results(operands, emitter.recorder if emitter else None)
        ctx.mark_dirty(*(operands[position] for position in site.record.dirty.values()))
        ctx.mark_non_differentiable(*(results[i] for i in site.record.non_differentiable))
        ctx.set_materialize_grads(False)
        for position in set(site.record.written) - set(site.record.dirty.values()):
            if emitter is None:  # Dynamo must know that the operand changes.
                torch.autograd.graph.increment_version(operands[position])
        if emitter is not None:
            emitter.forward(operands, results)
            carriers = [*operands, *results]
            ctx.save_for_backward(*(carriers[index] for index in emitter.op.carriers))
            # Autograd's node holds its ctx, and the emitter's recorder holds the node's results.
            ctx.emitter, emitter.operands = weakref.proxy(emitter), operands
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Any) -> tuple[torch.Tensor | None, ...]:
        emitter: _Emitter = ctx.emitter
        positions = emitter.op.invocation.differentiable.values()
        saved = ctx.saved_tensors
        with emitter.recorder.paused():
            made = {
                position: torch.empty_like(emitter.operands[position]) for position in positions
            }
        emitter.backward(saved, given, list(made.values()))
        return None, None, *(made.get(position) for position in range(len(emitter.operands)))
