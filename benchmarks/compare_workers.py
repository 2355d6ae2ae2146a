"""Gives each contender a process. They compile side by side, and use the device one at a time."""

import contextlib
import ctypes
import fcntl
import gc
import os
import signal
import tempfile
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import multiprocessing
from torch._dynamo.utils import counters

import measure
import simulator
import workloads
from compare_contenders import Contender, Lowtide
from compare_results import Row
from lowtide import ORTModule

_SECONDS_TO_EXIT = 5
_CACHE_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME")


@dataclass(frozen=True)
class Setting:
    name: str
    device: str
    full: bool
    shared: workloads.Workload | None  # One copy of the weights on the GPU serves every process.


class _Turn:
    """The right to use the device. It is a lock on a file, so that a crash gives it back."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w")
        self._is_held = False
        self.waited = 0.0

    def take(self) -> None:
        if not self._is_held:
            start = time.perf_counter()
            fcntl.flock(self._file, fcntl.LOCK_EX)
            self.waited += time.perf_counter() - start
            self._is_held = True

    def give_back(self) -> None:
        torch.cuda.empty_cache()
        fcntl.flock(self._file, fcntl.LOCK_UN)
        self._is_held = False


class _Entrant:
    """A contender, inside its process."""

    def __init__(self, setting: Setting, contender: Contender, folder: Path) -> None:
        caches = tempfile.mkdtemp(dir=folder)  # Empty, so that the first step is cold.
        os.environ.update({name: f"{caches}/{name}" for name in _CACHE_VARIABLES})
        os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # PyTorch's profiler logs each use.
        os.environ.pop("ORTMODULE_CACHE_DIR", None)
        self._workload = setting.shared or workloads.build(
            setting.name, setting.device, setting.full
        )
        self._contender = contender
        self.turn = _Turn(folder / "turn")

    def prepare(self) -> Row:
        workload = self._workload
        baseline = measure.resting_bytes(workload.device)
        start = time.perf_counter()
        module = self._module = self._contender.make(workload, self.turn.take)
        loss = workload.step(module).item()
        row = Row(self._contender.label, loss=0 if simulator.is_dry() else loss)
        row.first_step_seconds = time.perf_counter() - start - self.turn.waited
        self.turn.take()
        module.zero_grad()
        workload.step(module)  # A wrapper has now learned which outputs get gradients.
        row.step_bytes = measure.peak_above(baseline, workload, module)
        if isinstance(module, ORTModule):
            report = module.memory_report()
            row.budget_bytes, row.predicted_bytes = report.budget_bytes, report.predicted_peak_bytes
            row.fallbacks = report.fallbacks or ["no call ran natively"] * (not report.native_calls)
        else:
            row.fallbacks = [reason.partition("\n")[0] for reason in counters["graph_break"]]
        gc.collect()
        ctypes.CDLL(None).malloc_trim(0)  # Many of these processes stay alive together.
        return row

    def budgets(self, points: int) -> list[int]:
        assert isinstance(self._module, ORTModule)
        return [point.peak_bytes for point in self._module.memory_curve(points)]

    def time(self, steps: int, warm_up: bool) -> list[float]:
        self.turn.take()
        seconds = measure.step_times(self._workload, {"": self._module}, warm_up + steps)[""]
        return seconds[warm_up:]


def _serve(pipe: Any, setting: Setting, contender: Contender, folder: Path) -> None:
    os.setpgrp()  # Its compilers end with it.
    entrant = None
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            method, arguments = pipe.recv()
            try:
                entrant = entrant or _Entrant(setting, contender, folder)
                result = getattr(entrant, method)(*arguments)
                entrant.turn.give_back()
            except Exception as error:
                cause = str(error).strip().partition("\n")[0]
                result = RuntimeError(f"{type(error).__name__}: {cause}")
            pipe.send(result)


class _Worker:
    def __init__(self, setting: Setting, contender: Contender, folder: Path) -> None:
        # Forking saves each process its imports, but is not safe near CUDA.
        context: Any = multiprocessing.get_context(
            "forkserver" if setting.device == "cpu" else "spawn"
        )
        context.set_forkserver_preload(["lowtide", "transformers.modeling_utils"])
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, setting, contender, folder))
        self._process.start()
        theirs.close()

    def ask(self, patience: float, method: str, *arguments: Any) -> Any:
        """Raises RuntimeError, with the process ended, if there is no answer."""
        try:
            self._pipe.send((method, arguments))
            is_ready = self._pipe.poll(patience)
            result = self._pipe.recv() if is_ready else RuntimeError(f"over {patience:.0f} s")
        except (EOFError, OSError):
            result = RuntimeError("its process crashed")
        if isinstance(result, RuntimeError):
            self.end()
            raise result
        return result

    def end(self) -> None:
        self._pipe.close()
        self._process.join(_SECONDS_TO_EXIT)
        if self._process.is_alive():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.kill()
        self._process.join()


class Field:
    """The contenders of one workload. One that fails gets a row that says why."""

    def __init__(
        self, setting: Setting, jobs: int, patience: float, modelled: bool = False
    ) -> None:
        self._modelled = modelled
        self.rows: dict[str, Row] = {}
        self._setting, self._jobs, self._patience = setting, jobs, patience
        self._folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        self._workers: dict[str, _Worker] = {}

    def prepare(self, contenders: Mapping[str, Contender]) -> None:
        """Compiles or captures each, and measures its first step and its memory."""

        def prepare_one(name: str) -> None:
            self._workers[name] = _Worker(self._setting, contenders[name], Path(self._folder.name))
            self.rows[name] = self._ask(name, "prepare") or self.rows[name]
            print(f"  {name}: {self.rows[name].error or 'ready'}", flush=True)
            # A modelled time does not vary, and the host has no room for all the processes.
            if self._modelled and contenders[name] != Lowtide(contenders[name].label):
                self.rows[name].seconds = self._ask(name, "time", 1, True) or []
                self._workers.pop(name).end()

        self.rows |= {name: Row(contender.label) for name, contender in contenders.items()}
        pool = ThreadPoolExecutor(self._jobs)
        try:
            list(pool.map(prepare_one, contenders))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def budgets(self, name: str, points: int) -> list[int]:
        return self._ask(name, "budgets", points) or []

    def time(self, rounds: int) -> None:
        """Times and dismisses all. On a CPU they take turns, so that noise hits them alike."""
        on_gpu = self._setting.device == "cuda"  # There a turn starts with an empty allocator.
        names = list(self._workers)
        for turn in range(1 if on_gpu else rounds):
            for place in range(len(names)):
                name = names[(turn + place) % len(names)]
                steps, warm_up = rounds if on_gpu and not self._modelled else 1, turn == 0
                self.rows[name].seconds += self._ask(name, "time", steps, warm_up) or []
        self._dismiss()

    def close(self) -> None:
        self._dismiss()
        self._folder.cleanup()

    def _ask(self, name: str, method: str, *arguments: Any) -> Any:
        if self.rows[name].error is None:
            try:
                return self._workers[name].ask(self._patience, method, *arguments)
            except RuntimeError as error:
                self.rows[name].error = str(error)
        return None

    def _dismiss(self) -> None:
        while self._workers:
            self._workers.popitem()[1].end()
