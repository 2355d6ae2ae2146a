"""Goes through lazy rows a chunk at a time, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lowtide._errors import LowtideError
from lowtide._lazy.rows import Chunk, RowCall, Rows
from lowtide._torch.autograd import backward_retains_graph
from lowtide._torch.dispatch import outside_transforms


def reduce(call: RowCall) -> Any:
    """The result of a call that makes each row small. Backward computes the rows again."""
    loop = _Loop(call.inputs[0], call)
    results = _with_history(loop, loop.forward, call.differentiable)
    return results[0] if loop.result_type is torch.Tensor else loop.result_type(results)


def build(rows: Rows) -> torch.Tensor:
    """All of the rows, without history."""
    with torch.inference_mode(False), torch.no_grad():
        return _Loop(rows).forward()[0]


def stand_in(rows: Rows, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What `make` returns, with the history that the rows would have."""
    return _with_history(_Loop(rows), lambda: [make()], rows.differentiable)[0]


class _Loop:
    """Over the rows of `rows`. Its results are those of `call`, or else the rows themselves."""

    def __init__(self, rows: Rows, call: RowCall | None = None) -> None:
        self.rows, self._call = rows, call
        self.result_type: Any = torch.Tensor

    def _chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        output = self.rows.output
        output.check()
        step = max(output.chunk_rows // (1 + (self._call or self.rows).steps), 1)
        numbers = self.rows.numbers().view(-1)
        for start in range(0, max(len(numbers), 1), step):
            yield slice(start, start + step), numbers[start : start + step]

    def _run(self, chunk: Chunk, index: torch.Tensor) -> list[torch.Tensor]:
        if self._call is None:
            return [chunk.matrix(self.rows, index)]
        result = chunk.call(self._call, index)
        self.result_type = type(result)
        rank = len(self.rows.shape) - 1
        pieces = [result] if isinstance(result, torch.Tensor) else result
        return [piece.reshape(len(index), *piece.shape[rank:]) for piece in pieces]

    def _table(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(self.rows.count, *tensor.shape[len(self.rows.shape) - 1 :])

    def forward(self) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        for place, index in self._chunks():
            pieces = self._run(Chunk(), index)
            results = results or [p.new_empty(*self.rows.shape[:-1], *p.shape[1:]) for p in pieces]
            for result in results:
                self._table(result)[place] = pieces.pop(0)
        return results

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor]:
        """The gradients of the output's ports."""
        tables = {i: self._table(given) for i, given in enumerate(gradients) if given is not None}
        totals: list[torch.Tensor] = []
        for place, index in self._chunks() if tables else ():
            given = {i: table[place] for i, table in tables.items()}
            totals = self._pull(index, given, totals)
        return totals

    def whole_gradient(self, gradients: Sequence[torch.Tensor | None]) -> torch.Tensor | None:
        """The gradient of the output itself, by ordinary ops that can be differentiated again."""
        given = {i: gradient for i, gradient in enumerate(gradients) if gradient is not None}
        if not given:
            return None
        output = self.rows.output
        rows = Rows(output, tuple(output.placeholder.shape), output.placeholder.dtype, True)
        with outside_transforms(), torch.enable_grad():
            whole = stand_in(rows, lambda: build(rows))
            pieces = self._run(Chunk(whole.flatten(0, -2)), self.rows.numbers().view(-1))
        return torch.autograd.grad(
            [pieces[i] for i in given],
            whole,
            [gradient.reshape(pieces[i].shape) for i, gradient in given.items()],
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )[0]

    def _pull(
        self, index: torch.Tensor, given: dict[int, torch.Tensor], totals: list[torch.Tensor]
    ) -> list[torch.Tensor]:
        output = self.rows.output
        if self._call is None and (own := self.rows.in_output(index)) is not None:
            return output.pull(own, given[0], totals)
        chunk = Chunk()
        with torch.enable_grad():
            pieces = self._run(chunk, index)
        leaves = chunk.leaves
        del chunk
        found = torch.autograd.grad(
            [pieces[i] for i in given],
            [leaf for _, leaf in leaves],
            list(given.values()),
            allow_unused=True,
        )
        for (numbers, _), gradient in zip(leaves, found, strict=True):
            totals = totals if gradient is None else output.pull(numbers, gradient, totals)
        return totals


def _with_history(
    loop: _Loop, forward: Callable[[], list[torch.Tensor]], differentiable: bool
) -> Sequence[torch.Tensor]:
    if differentiable:
        output = loop.rows.output
        return tuple(LowtideLazyRows.apply(loop, forward, output.anchor, *output.ports))
    with torch.no_grad():
        return forward()


class LowtideLazyRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, loop: _Loop, forward: Callable[[], list[torch.Tensor]], *sources: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        return tuple(forward())

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        loop: _Loop | None = ctx.loop
        if loop is None:
            raise LowtideError(
                "Trying to backward through the graph a second time (or directly access saved "
                "tensors after they have already been freed). Specify retain_graph=True if you "
                "need to."
            )
        if not backward_retains_graph():  # A loss that is kept must not keep the output's sources.
            ctx.loop = None
        nothing = (None,) * len(ctx.needs_input_grad)
        if loop.rows.output.is_replayed():
            return None, None, loop.whole_gradient(gradients), *nothing[3:]
        with torch.no_grad():
            totals = loop.backward(gradients)
        return (None, None, None, *totals) if totals else nothing
