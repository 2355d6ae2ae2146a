"""The controls of the simulated GPU, for benchmarks and tests that may be running on it."""

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator
from typing import Any

_read_settings = getattr(ctypes.CDLL(None), "simgpu_settings", None)
IS_ACTIVE = _read_settings is not None


class _Settings(ctypes.Structure):
    """As in tests/simgpu/device/device.h."""

    _fields_ = (
        ("capacity", ctypes.c_int64),
        ("pinnable", ctypes.c_int64),
        ("link_bytes_per_second", ctypes.c_double),
        ("is_dry", ctypes.c_bool),
        ("checks_with_nvrtc", ctypes.c_bool),
        ("refuses_capture", ctypes.c_bool),
        ("drops_last_graph_node", ctypes.c_bool),
    )


class Counts(ctypes.Structure):
    """As in tests/simgpu/device/device.h."""

    _fields_ = (("launches", ctypes.c_int64), ("waits", ctypes.c_int64))
    launches: int
    waits: int


def counted(work: Callable[[], object]) -> Counts:
    """The launches that `work` makes, and how often it has the host wait for the device."""
    read = ctypes.CDLL(None).simgpu_counts
    read.restype = ctypes.POINTER(Counts)
    totals = read().contents
    launches, waits = totals.launches, totals.waits
    work()
    return Counts(totals.launches - launches, totals.waits - waits)


def _settings() -> Any:
    """A real GPU has none, so changes then go to a dummy."""
    if _read_settings is None:
        return _Settings()
    _read_settings.restype = ctypes.POINTER(_Settings)
    return _read_settings().contents


@contextlib.contextmanager
def changed(**values: float) -> Iterator[None]:
    settings = _settings()
    before = {name: getattr(settings, name) for name in values}
    for name, value in values.items():
        setattr(settings, name, value)
    try:
        yield
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


def run_dry() -> None:
    """From now on large tensors get no values, in this process and in those that it starts."""
    _settings().is_dry = True
    os.environ["SIMGPU_DRY"] = "1"


def is_dry() -> bool:
    return bool(_settings().is_dry)
