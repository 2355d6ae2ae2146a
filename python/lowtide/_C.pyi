from collections.abc import Sequence
from typing import Any

import torch

torch_version: str

class Plan:
    source: str
    warnings: list[str]
    def __init__(self) -> None: ...
    def to_json(self) -> str: ...

class PlanRow:
    config: str
    frequency: int
    applied: int
    on: bool
    saved_bytes: int
    saved_symbolic: str

def load_plan(path_or_text: str) -> Plan: ...
def read_plan_file(path: str) -> Plan: ...
def parse_plan(text: str, source_name: str = ...) -> Plan: ...
def format_plan_table(rows: Sequence[PlanRow]) -> str: ...
def is_flash_attn_function(qualified_name: str) -> bool: ...
def plan_trace(
    bytes: Sequence[int],
    inputs: Sequence[int],
    outputs: Sequence[int],
    nodes: Sequence[tuple[Sequence[int], Sequence[int], float, int, bool, bool]],
    budget: int | None,
) -> tuple[list[int], int]: ...

class StepForecast:
    peak: int
    seconds: float

class PlanForecast:
    step: StepForecast
    recomputed: list[tuple[str, str]]
    table: list[PlanRow]
    warnings: list[str]

def forecast_eager(graph: str) -> StepForecast: ...
def forecast_curve(graph: str, points: int, exact: bool) -> list[StepForecast]: ...
def forecast_plan(graph: str, plan: Plan, exact: bool) -> PlanForecast: ...

class MemoryReading:
    peak: int
    net: int
    phase_peaks: dict[str, int]

class recomputing:
    def __enter__(self) -> None: ...
    def __exit__(self, *exception: object) -> None: ...

class MemoryRecording:
    def __init__(self, device: str) -> None: ...
    def stop(self) -> None: ...
    def read(self) -> MemoryReading: ...

CPU_PROVIDER: str
CUDA_PROVIDER: str

class Provider:
    name: str
    device: str
    def __init__(
        self, name: str, device: str, is_gpu: bool, index: int, vendor: str, /
    ) -> None: ...

class Placement:
    def __init__(
        self,
        providers: Sequence[Provider],
        home: str,
        rules: str,
        limits: dict[str, int],
        statistics: str,
        weights: dict[str, str],
        /,
    ) -> None: ...

def find_provider(providers: Sequence[Provider], designation: str, /) -> int: ...
def parse_size(text: str, /) -> float | None: ...
def check_layer_rules(rules: str, /) -> None: ...
def check_statistics(text: str, name: str, /) -> None: ...
def weight_providers(session: Session, /) -> dict[str, str]: ...
def statistics_csv(session: Session, /) -> str: ...

class Budget:
    is_auto: bool
    def __init__(self, text: str | None) -> None: ...
    def limit(self, unoptimized_peak: int, /) -> tuple[int, int]: ...
    def note_out_of_memory(self, peak: int, /) -> None: ...
    def set_free_memory(self, free: int, /) -> None: ...

class ContentSample:
    def __init__(self, tensors: Sequence[torch.Tensor], /) -> None: ...
    def differs(self) -> bool: ...

SNAPSHOT_LIMIT: int

def as_view_of(output: torch.Tensor, base: torch.Tensor, /) -> torch.Tensor: ...
def is_discrete_choice(op: str) -> bool: ...

class SessionReport:
    budget: int | None
    predicted_seconds: float
    predicted_peak: int
    unoptimized_peak: int
    recomputed_ops: int
    recomputed_python_ops: int
    fused_kernels: int
    recomputed: list[tuple[str, str, str]]
    table: list[PlanRow]

class Session:
    def __init__(
        self,
        graph: str,
        plan: Plan,
        level: int,
        exact: bool,
        budget: Budget,
        python_ops: list[Any],
        placement: Placement | None = None,
    ) -> None: ...
    def forward(self, inputs: Sequence[Any], /) -> list[torch.Tensor]: ...
    def stash_bytes(self, inputs: Sequence[Any], /) -> int: ...
    def report(self) -> SessionReport: ...
    def curve(self, points: int, /) -> list[tuple[int, float]]: ...
    def planning_seconds(self) -> float: ...
    def plan(self) -> Plan: ...
    def take_warnings(self) -> list[str]: ...
    def graph_text(self) -> str: ...
