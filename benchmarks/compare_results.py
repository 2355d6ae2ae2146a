"""The comparison's results, and their JSON file."""

import dataclasses
import json
import statistics
from dataclasses import dataclass, field
from pathlib import Path

from lowtide._native import C

VERSION = 1


@dataclass
class Row:
    label: str
    error: str | None = None
    step_bytes: int = 0
    seconds: list[float] = field(default_factory=list)  # By round.
    first_step_seconds: float = 0
    loss: float = 0
    fallbacks: list[str] = field(default_factory=list)  # For a peer, its graph breaks.
    # Lowtide's alone.
    budget_bytes: int | None = None
    predicted_bytes: int | None = None

    @property
    def median_seconds(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Run:
    """All the contenders of one workload. Times compare only within a run."""

    workload: str
    device: str
    full: bool
    machine: str
    jobs: int
    wall_seconds: float
    rows: dict[str, Row]
    modelled: bool = False  # The steps' times are the simulated GPU's.

    @property
    def title(self) -> str:
        place = "simulated GPU, modelled times" if self.modelled else self.device
        return f"{self.workload}, {'full' if self.full else 'small'} size, {place}"

    def finished(self) -> dict[str, Row]:
        return {name: row for name, row in self.rows.items() if row.error is None}


@dataclass
class Context:
    """The longest row of tokens that LoRA trains on in `memory_bytes`."""

    contender: str
    memory_bytes: int
    tokens: int  # Zero if nothing fitted.
    predicted: bool  # Otherwise it was really run.
    machine: str = ""
    seconds: float | None = None
    step_bytes: int | None = None


@dataclass
class Results:
    runs: list[Run] = field(default_factory=list)
    contexts: list[Context] = field(default_factory=list)

    def merge(self, newer: "Results") -> None:
        self.runs = list({run.title: run for run in self.runs + newer.runs}.values())
        contexts = self.contexts + newer.contexts
        self.contexts = list({(c.contender, c.predicted): c for c in contexts}.values())

    def save(self, path: Path) -> None:
        fields = {"version": VERSION, **dataclasses.asdict(self)}
        C.write_atomically(path, json.dumps(fields, indent=1) + "\n")


def load(path: Path) -> Results:
    """Raises ValueError, with the file's name and the cause."""
    try:
        fields = json.loads(path.read_bytes())
        if fields["version"] != VERSION:
            raise ValueError(f"its version is {fields['version']}, and not {VERSION}")
        runs = [
            Run(**{**run, "rows": {name: Row(**row) for name, row in run["rows"].items()}})
            for run in fields["runs"]
        ]
        return Results(runs, [Context(**context) for context in fields["contexts"]])
    except (OSError, ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{path} does not hold results of this benchmark: {error}") from error
