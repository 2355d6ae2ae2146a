"""Splits a model among providers: C++ decides, and this moves the weights where it says."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from lowtide._capture.remote_weights import RemoteWeights
from lowtide._errors import CaptureError, LowtideError
from lowtide._log import Log
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._placement_settings import PlacementSettings
from lowtide._runtime.free_memory import free_bytes
from lowtide._runtime.moves import OptimizerState, move
from lowtide._torch.pytree import tree_leaves


def providers_for(home: torch.device) -> list[C.Provider]:
    """The model's own GPU, the other ones, and the CPU."""
    indices = list(range(torch.cuda.device_count())) if torch.cuda.is_available() else []
    if indices:
        first = home.index if home.type == "cuda" else torch.cuda.current_device()
        indices.sort(key=lambda index: index != first)
    vendor = "amd" if torch.version.hip else "nvidia"
    gpus = [
        C.Provider(C.CUDA_PROVIDER + (f":{i}" if rank else ""), f"cuda:{i}", True, i, vendor)
        for rank, i in enumerate(indices)
    ]
    return [*gpus, C.Provider(C.CPU_PROVIDER, "cpu", False, 0, "")]


class Placement:
    """The model is captured as if all of it were on its home: the device of the first inputs."""

    def __init__(self, settings: PlacementSettings | None, log: Log) -> None:
        self._settings, self._log = settings, log
        self._home = torch.device("cpu")
        self._providers: list[C.Provider] = []
        self._limits: dict[str, int] = {}
        self.settled: dict[str, str] = {}  # A provider's name for each weight that has one.
        self._weights: dict[str, nn.Parameter] = {}  # During a call.
        self._state = OptimizerState() if settings else None

    @contextlib.contextmanager
    def around(self, module: nn.Module, inputs: Any) -> Iterator[None]:
        """Holds for one call of the model, with gradients or without."""
        if self._settings is None:
            yield
            return
        self._weights = dict(module.named_parameters())
        try:
            if not self._providers:
                self._choose_home(self._settings, inputs)
            for buffer in module.buffers():
                if buffer.device != self._home:
                    move(buffer, self._home)
            remote = RemoteWeights(self._remote_weights(), self._home)
            with remote.for_capture() if torch.is_grad_enabled() or not remote.ids else remote:
                yield
        finally:
            self._weights = {}

    def options(self) -> C.Placement | None:
        if self._settings is None:
            return None
        weights = {label: self.settled.get(label, "") for label in self._weights}
        rules, statistics = self._settings.rules, self._settings.statistics
        return C.Placement(
            self._providers, str(self._home), rules, self._limits, statistics, weights
        )

    def settle(self, session: C.Session) -> None:
        """Moves the weights of a new graph. It must come before Dynamo makes the graph's guards."""
        if self._state is None:
            return
        wanted = C.weight_providers(session)
        devices = {provider.name: torch.device(provider.device) for provider in self._providers}
        moves = {
            label: devices[name]
            for label, name in wanted.items()
            if self._weights[label].device != devices[name]
            or self.settled.get(label, self._home_provider()) != name
        }
        self._check_movable(list(moves))
        # What leaves a GPU makes room for what comes.
        for label in sorted(moves, key=lambda label: moves[label].type != "cpu"):
            move(self._weights[label], moves[label])
            self._state.moved.add(id(self._weights[label]))
            self.settled[label] = wanted[label]
        self.settled |= wanted
        counts = ", ".join(f"{n} with {name}" for name, n in Counter(self.settled.values()).items())
        self._log.say(LogLevel.INFO, f"weights: {counts}")

    def check_segments(self, refusal: CaptureError | None) -> None:
        """Only a graph of the whole model has copies between providers."""
        if self._settings is None:
            return
        if self._remote_weights():
            cause = refusal or "HierarchicalORTModule and FSDP run it as segments"
            raise CaptureError(f"a model that is split among devices must be one graph: {cause}")
        notice = "layer_assignment and resource_limits are ignored: the model runs as segments"
        self._log.say(LogLevel.WARNING, notice)

    def _choose_home(self, settings: PlacementSettings, inputs: Any) -> None:
        tensors = [*filter(torch.is_tensor, tree_leaves(inputs)), *self._weights.values()]
        self._home = next((t.device for t in tensors if t.is_cuda), torch.device("cpu"))
        providers = providers_for(self._home)
        for designation, limit in settings.limits.items():
            if (index := C.find_provider(providers, designation)) < 0:
                notice = f'resource_limits: there is no device "{designation}" here'
                self._log.say(LogLevel.WARNING, notice)
                continue
            if limit is None:
                device = torch.device(providers[index].device)
                held = sum(w.nbytes for w in self._weights.values() if w.device == device)
                limit = free_bytes(device) + held
            self._limits[providers[index].name] = limit
        self._providers = providers

    def _home_provider(self) -> str:
        return next(p.name for p in self._providers if p.device == str(self._home))

    def _remote_weights(self) -> list[nn.Parameter]:
        home = self._home_provider()
        return [
            weight
            for label, weight in self._weights.items()
            if weight.device != self._home or self.settled.get(label, home) != home
        ]

    def _check_movable(self, labels: list[str]) -> None:
        if labels and DistributedDataParallel._get_active_ddp_module() is not None:
            raise LowtideError(
                f"{labels[0]} cannot move to another device under DistributedDataParallel, which "
                "would no longer average its gradient"
            )
        owners = Counter(w.data_ptr() for w in self._weights.values() if w.numel())
        for label in labels:
            if owners[self._weights[label].data_ptr()] > 1:
                raise LowtideError(
                    f"{label} cannot move to another device, since it shares its memory with "
                    "another Parameter. Tie weights by using one Parameter in both places."
                )
