"""Adds up a run's memory, and finds the sizes that fit a GPU."""

from __future__ import annotations

from collections.abc import Callable

from lowtide._estimate.optimizers import OPTIMIZERS
from lowtide._estimate.search import largest_fitting
from lowtide._estimate.subject import MAX_ELEMENTS, Size, Subject
from lowtide._native import C
from lowtide._progress import progress

# Assumed for the CUDA context, and for the workspaces that cuBLAS keeps.
CONTEXT_BYTES = 768 << 20


class Estimator:
    def __init__(
        self, subject: Subject, optimizer: str, device: str = "cuda", exact: bool = False
    ) -> None:
        self._subject, self._device, self._exact = subject, device, exact
        self._graphs: dict[Size, str] = {}
        self._smallest: dict[Size, int] = {}
        weights = list(subject.model.parameters())
        trained = [weight for weight in weights if weight.requires_grad]
        rule = OPTIMIZERS[optimizer]
        self.parameters = sum(weight.numel() for weight in weights)
        self.trained_parameters = sum(weight.numel() for weight in trained)
        self.weight_bytes = sum(tensor.nbytes for tensor in (*weights, *subject.model.buffers()))
        self.gradient_bytes = sum(weight.nbytes for weight in trained)
        self.optimizer_bytes = sum(map(rule.state_bytes, trained))
        self.update_bytes = (1 + rule.temporary_copies) * self.gradient_bytes

    def total(self, step_bytes: int) -> int:
        """The peak of a run, which comes in a step or in the optimizer's update."""
        return self.weight_bytes + self.optimizer_bytes + max(step_bytes, self.update_bytes)

    def eager(self, size: Size) -> C.StepForecast:
        return C.forecast_eager(self._graph(size))

    def curve(self, size: Size, points: int) -> list[C.StepForecast]:
        graph = self._graph(size)
        with progress(f"planning {size.batch} x {size.length}"):
            curve = C.forecast_curve(graph, points, self._exact)
        self._smallest[size] = curve[0].peak
        return curve

    def eager_bytes(self, size: Size) -> int:
        return self.eager(size).peak

    def smallest_bytes(self, size: Size) -> int:
        return self._smallest.get(size) or self.curve(size, 1)[0].peak

    def room(self, memory: int) -> int:
        """What memory_budget="auto" would allow a step on an empty device of that size."""
        context = CONTEXT_BYTES if self._device == "cuda" else 0
        budget = C.Budget("auto")
        budget.set_free_memory(max(memory - context - self.weight_bytes - self.optimizer_bytes, 0))
        return budget.allowance

    def largest(self, step_bytes: Callable[[Size], int], room: int, size: Size, axis: str) -> int:
        """How far `axis` of `size` can grow; zero if nothing fits."""
        if room < self.update_bytes:
            return 0
        if axis == "batch":
            most = MAX_ELEMENTS // size.length
        else:
            most = min(self._subject.max_length, MAX_ELEMENTS // size.batch)

        def cost(value: int) -> int:
            return step_bytes(size._replace(**{axis: value}))

        values = {getattr(known, axis) for known in self._graphs}
        cheap = sorted(value for value in values if size._replace(**{axis: value}) in self._graphs)
        return largest_fitting(cost, room, cheap[:1] + cheap[-1:] or [getattr(size, axis)], most)

    def _graph(self, size: Size) -> str:
        if size not in self._graphs:
            self._graphs[size] = self._subject.graph(size, self._device)
        return self._graphs[size]
