"""The totals alone: the peak and the net bytes of each device that may be in use."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lowtide._native import C


class Meter:
    def __init__(self, recordings: dict[torch.device, C.MemoryRecording]) -> None:
        self._recordings = recordings

    @property
    def devices(self) -> list[torch.device]:
        return list(self._recordings)

    @property
    def device(self) -> torch.device:
        """The GPU with the highest peak, else the CPU."""

        def rank(device: torch.device) -> tuple[bool, bool, int]:
            reading = self._recordings[device].read()
            is_cpu = device.type == "cpu"
            return bool(reading.phase_peaks) and not is_cpu, is_cpu, reading.peak

        return max(self._recordings, key=rank)

    @property
    def peak_bytes(self) -> int:
        return self.read().peak

    @property
    def net_bytes(self) -> int:
        return self.read().net

    def read(self) -> C.MemoryReading:
        return self._recordings[self.device].read()


@contextmanager
def measure_memory(device: torch.device | str | None = None) -> Iterator[Meter]:
    with ExitStack() as stack:
        recordings = {}
        for watched in _devices_to_watch(device):
            recordings[watched] = C.MemoryRecording(str(watched))
            stack.callback(recordings[watched].stop)
        yield Meter(recordings)


def _devices_to_watch(wanted: torch.device | str | None) -> list[torch.device]:
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    present = [torch.device("cpu"), *gpus]
    if wanted is None:
        return present
    device = torch.device(wanted)
    if device.type == "cpu":
        return present[:1]
    if gpus and device == torch.device("cuda"):
        return [gpus[torch.cuda.current_device()]]
    if device not in gpus:
        choices = ", ".join(map(str, present))
        raise ValueError(f"Cannot profile the memory of '{device}'. The devices are: {choices}.")
    return [device]
