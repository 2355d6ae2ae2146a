"""Goes through lazy rows a chunk at a time, forward and backward."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from lowtide._errors import LowtideError
from lowtide._lazy.rows import Chunk, Operand, Origin, RowCall, Rows
from lowtide._torch.autograd import backward_retains_graph
from lowtide._torch.dispatch import outside_transforms

_Totals = dict[Origin, list[torch.Tensor]]  # For an output's ports, or for an operand.


def reduce(call: RowCall) -> Any:
    """The result of a call that makes each row small. Backward computes the rows again."""
    loop = _Loop(call.inputs[0], call)
    results = _with_history(loop, loop.forward)
    return results[0] if loop.result_type is torch.Tensor else loop.result_type(results)


def add_up(rows: Rows, groups: torch.Tensor, count: int) -> torch.Tensor:
    """`count` sums of rows, in float32 at least. `groups` has the one that each row goes into."""
    loop = _Sums(rows, groups, count)
    return _with_history(loop, loop.forward)[0]


def build(rows: Rows) -> torch.Tensor:
    """All of the rows, without history."""
    with torch.inference_mode(False), torch.no_grad():
        return _Loop(rows).forward()[0].movedim(-1, rows.axis).contiguous().detach()


def stand_in(rows: Rows, make: Callable[[], torch.Tensor]) -> torch.Tensor:
    """What `make` returns, with the history that the rows would have."""
    return _with_history(_Loop(rows), lambda: [make()])[0]


def overwrite(tensor: torch.Tensor, rows: Rows) -> None:
    """Gives the tensor that history in place of its own."""
    _with_history(_Loop(rows), lambda: [tensor], changed=tensor)


class _Loop:
    """Over the rows of `rows`. Its results are those of `call`, or else the rows themselves."""

    def __init__(self, rows: Rows, call: RowCall | None = None) -> None:
        self._rows, self._call, self._work = rows, call, call or rows
        self.origins = self._work.origins
        self.result_type: Any = torch.Tensor

    def _chunks(self) -> Iterator[tuple[slice, torch.Tensor]]:
        outputs = self._work.outputs
        for output in outputs:
            output.check()
        most = min(output.chunk_rows for output in outputs)
        step = max(most // (len(outputs) + len(self._work.steps)), 1)
        numbers = self._rows.numbers().view(-1)
        for start in range(0, max(len(numbers), 1), step):
            yield slice(start, start + step), numbers[start : start + step]

    def _run(self, chunk: Chunk, index: torch.Tensor) -> list[torch.Tensor]:
        if self._call is None:
            return [chunk.matrix(self._rows, index)]
        result = chunk.call(self._call, index)
        self.result_type = type(result)
        rank = len(self._rows.shape) - 1
        pieces = [result] if isinstance(result, torch.Tensor) else result
        return [piece.reshape(len(index), *piece.shape[rank:]) for piece in pieces]

    def _table(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.reshape(self._rows.count, *tensor.shape[len(self._rows.shape) - 1 :])

    def _reader(self, gradient: torch.Tensor) -> Callable[[slice], torch.Tensor]:
        """Gives the gradient of some of the rows."""
        return self._table(
            gradient if self._call else gradient.movedim(self._rows.axis, -1)
        ).__getitem__

    def forward(self) -> list[torch.Tensor]:
        results: list[torch.Tensor] = []
        for place, index in self._chunks():
            pieces = self._run(Chunk(), index)
            results = results or [p.new_empty(*self._rows.shape[:-1], *p.shape[1:]) for p in pieces]
            for result in results:
                self._table(result)[place] = pieces.pop(0)
        return results

    def backward(self, gradients: Sequence[torch.Tensor | None]) -> list[torch.Tensor | None]:
        """Those of `_inputs_of()` each origin."""
        readers = {i: self._reader(g) for i, g in enumerate(gradients) if g is not None}
        totals: _Totals = {}
        wholes: dict[Origin, torch.Tensor] = {}
        replayed = [o for o in self.origins if not isinstance(o, Operand) and o.is_replayed()]
        if readers and (replayed or torch.is_grad_enabled()):
            wholes = self._whole_gradients({i: read(slice(None)) for i, read in readers.items()})
            for output in [o for o in wholes if not isinstance(o, Operand) and o not in replayed]:
                numbers = Rows.of(output).numbers().view(-1)
                _add(totals, output, numbers, wholes.pop(output).flatten(0, -2))
        elif readers:
            for place, index in self._chunks():
                self._pull(index, {i: read(place) for i, read in readers.items()}, totals)
        found: list[torch.Tensor | None] = []
        for origin in self.origins:
            if isinstance(origin, Operand):
                found += totals.get(origin) or [wholes.get(origin)]
            else:
                found += [wholes.get(origin), *totals.get(origin, [None] * len(origin.ports))]
        return found

    def _whole_gradients(self, given: dict[int, torch.Tensor]) -> dict[Origin, torch.Tensor]:
        """By ordinary ops, which can be differentiated again."""

        def whole(origin: Origin) -> torch.Tensor:
            if isinstance(origin, Operand):
                assert origin.history is not None
                return origin.history.view_as(origin.history)
            return stand_in(Rows.of(origin), lambda: build(Rows.of(origin)))

        with outside_transforms(), torch.enable_grad():
            wholes = {origin: whole(origin) for origin in self.origins}
            pieces = self._run(Chunk(wholes), self._rows.numbers().view(-1))
        found = torch.autograd.grad(
            [pieces[i] for i in given],
            list(wholes.values()),
            list(given.values()),
            create_graph=torch.is_grad_enabled(),
            allow_unused=True,
        )
        return {
            o: gradient for o, gradient in zip(wholes, found, strict=True) if gradient is not None
        }

    def _pull(self, index: torch.Tensor, given: dict[int, torch.Tensor], totals: _Totals) -> None:
        table, own = self._rows.selection(index)
        if self._call is None and table.call is None:
            return _add(totals, self.origins[0], own, given[0])
        chunk = Chunk()
        with torch.enable_grad():
            pieces = self._run(chunk, index)
        leaves = chunk.leaves
        del chunk
        given = {i: gradient for i, gradient in given.items() if pieces[i].requires_grad}
        if not given:
            return None
        found = torch.autograd.grad(
            [pieces[i] for i in given],
            [leaf for _, _, leaf in leaves],
            list(given.values()),
            allow_unused=True,
        )
        for (origin, numbers, _), gradient in zip(leaves, found, strict=True):
            if gradient is not None:
                _add(totals, origin, numbers, gradient)
        return None


class _Sums(_Loop):
    def __init__(self, rows: Rows, groups: torch.Tensor, count: int) -> None:
        super().__init__(rows)
        self._groups, self._count = groups.reshape(-1), count

    def _reader(self, gradient: torch.Tensor) -> Callable[[slice], torch.Tensor]:
        return lambda place: gradient[self._groups[place]].to(self._rows.dtype)

    def forward(self) -> list[torch.Tensor]:
        rows = self._rows
        wide = torch.promote_types(rows.dtype, torch.float32)
        total = torch.zeros(self._count, rows.shape[-1], dtype=wide, device=rows.device)
        for place, index in self._chunks():
            total.index_put_((self._groups[place],), Chunk().matrix(rows, index).to(wide), True)
        return [total]


def _add(totals: _Totals, origin: Origin, index: torch.Tensor, gradient: torch.Tensor) -> None:
    if not isinstance(origin, Operand):
        totals[origin] = origin.pull(index, gradient, totals.get(origin, []))
        return
    if origin not in totals:
        values = origin.values
        dtype = values.dtype if origin.rank else torch.promote_types(values.dtype, torch.float32)
        totals[origin] = [values.new_zeros(values.shape, dtype=dtype)]
    (total,) = totals[origin]
    if origin.rank:
        total.flatten(0, origin.rank - 1).index_add_(0, index, gradient)
    else:
        total += gradient


def _inputs_of(origin: Origin) -> list[Any]:
    return [origin.history] if isinstance(origin, Operand) else [origin.anchor, *origin.ports]


def _with_history(
    loop: _Loop, forward: Callable[[], list[torch.Tensor]], changed: torch.Tensor | None = None
) -> Sequence[torch.Tensor]:
    if loop.origins:
        inputs = [tensor for origin in loop.origins for tensor in _inputs_of(origin)]
        return tuple(LowtideLazyRows.apply(changed, loop, forward, *inputs))
    with torch.no_grad():
        return forward()


class LowtideLazyRows(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        changed: torch.Tensor | None,
        loop: _Loop,
        forward: Callable[[], list[torch.Tensor]],
        *sources: torch.Tensor,
    ) -> tuple[torch.Tensor, ...]:
        ctx.loop = loop
        ctx.set_materialize_grads(False)
        if changed is not None:
            ctx.mark_dirty(changed)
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
        return None, None, None, *loop.backward(gradients)
