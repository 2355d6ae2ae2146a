"""`profile_memory()`: the measured peak of any PyTorch code, overall and by phase."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from lowtide._native import C


class MemoryProfile:
    """What a `profile_memory()` block has allocated, relative to the level at its start.

    It can be read inside the block, and stays as it is once the block has ended.
    """

    def __init__(self, recordings: dict[torch.device, C.MemoryRecording]) -> None:
        self._recordings = recordings

    @property
    def device(self) -> torch.device:
        """The device that the figures describe: the GPU with the highest peak, else the CPU."""

        def rank(device: torch.device) -> tuple[bool, bool, int]:
            reading = self._recordings[device].read()
            is_cpu = device.type == "cpu"
            return bool(reading.phase_peaks) and not is_cpu, is_cpu, reading.peak

        return max(self._recordings, key=rank)

    @property
    def peak_bytes(self) -> int:
        """The highest level."""
        return self._read().peak

    @property
    def net_bytes(self) -> int:
        """The last level: negative if more was freed than allocated."""
        return self._read().net

    @property
    def phase_peak_bytes(self) -> dict[str, int]:
        """The highest level in each of forward, recompute, backward and optimizer.

        A phase that allocated nothing is left out.
        """
        return self._read().phase_peaks

    def __str__(self) -> str:
        reading = self._read()
        rows = {**reading.phase_peaks, "overall": reading.peak}
        lines = [f"{'Peak on ' + str(self.device):<16}{'MiB':>12}"]
        lines += [f"  {name:<14}{peak / 2**20:>12,.2f}" for name, peak in rows.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"MemoryProfile(device='{self.device}', peak_bytes={self.peak_bytes})"

    def _read(self) -> C.MemoryReading:
        return self._recordings[self.device].read()


@contextmanager
def profile_memory(device: torch.device | str | None = None) -> Iterator[MemoryProfile]:
    """Measures the tensor memory that the block allocates, on any thread.

    With no `device`, the profile describes the GPU that the block used most, else the CPU.
    Blocks may nest, and leave `torch.cuda`'s statistics and `torch.profiler` undisturbed.
    """
    with ExitStack() as stack:
        recordings = {}
        for watched in _devices_to_watch(device):
            recordings[watched] = C.MemoryRecording(str(watched))
            stack.callback(recordings[watched].stop)
        yield MemoryProfile(recordings)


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
