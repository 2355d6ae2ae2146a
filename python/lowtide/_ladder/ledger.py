"""Keeps the budget where no graph shows the whole step, from the peaks that steps have had.

A call is a sequence of pieces, each of which either keeps its activations or drops them. Keeping
can raise the peak by no more than the bytes kept. So the first call of some sizes drops everything
and is measured, and each later one keeps as many more bytes as the last one left unused.
"""

from __future__ import annotations

import gc
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from lowtide._capture.hooks import is_in_backward
from lowtide._errors import BudgetError
from lowtide._native import C
from lowtide._options import LogLevel
from lowtide._report import format_bytes
from lowtide._sessions import Sessions

_MAX_HISTORY = 64
_MARGIN = 0.02  # Of the budget, for what varies with the data.
_FIRST_SHARE_OF_FREE = 0.25  # What "auto" keeps before it has seen a step.
_UNLIMITED = 1 << 62
_CPU = torch.device("cpu")


@dataclass
class Account:
    """One call."""

    sizes: tuple[int, ...]
    accumulating: bool
    device: torch.device = _CPU
    failures_before: int = 0  # Of the device's allocator, when backward began.
    allowance: int = 0  # Bytes that its pieces may keep.
    budget: int | None = None
    hard_limit: int = _UNLIMITED
    is_known: bool = False  # A call at least as large has been measured.
    is_roomy: bool = False  # That one kept everything, and fitted.
    kept: int = 0
    dropped: int = 0
    peak: int = 0
    recomputed: list[Any] = field(default_factory=list)  # Sessions, and lists of eager ops.

    def may_keep(self, saving: int) -> bool:
        """After one refusal all pieces are refused, so a larger allowance keeps a superset."""
        if saving <= 0 or (not self.dropped and self.kept + saving <= self.allowance):
            self.kept += max(saving, 0)
            return True
        self.dropped += saving
        return False

    def covers(self, other: Account) -> bool:
        return (
            len(self.sizes) == len(other.sizes)
            and all(a >= b for a, b in zip(self.sizes, other.sizes, strict=True))
            and (other.accumulating or not self.accumulating)
        )


class _Measurement:
    """Of what the caller does between forward and backward, only what it still holds counts."""

    def __init__(self, account: Account, device: str) -> None:
        self.account, self._device = account, device
        self._recording = C.MemoryRecording(device)
        self._forward_peak: int | None = None
        self._held: int | None = None  # When backward began.

    def end_forward(self) -> None:
        self._forward_peak = self._recording.read().peak

    def begin_backward(self) -> None:
        if self._held is None:
            before, self._recording = self._recording, C.MemoryRecording(self._device)
            self._held = before.read().net
            before.stop()

    def peak(self) -> int:
        return max(self._forward_peak or 0, (self._held or 0) + self._recording.read().peak)

    def stop(self) -> None:
        self._recording.stop()


class Ledger:
    def __init__(self, sessions: Sessions) -> None:
        self._sessions = sessions
        self._history: dict[Any, Account] = {}
        self._measuring: _Measurement | None = None
        self._in_backward: Account | None = None

    def open(self, arguments: Any, weights: list[torch.Tensor]) -> Account:
        """Raises BudgetError if a call no larger than this was over budget at its leanest."""
        self._notice_failed_backward()
        self.abandon()
        tensors = [item for item in tree_leaves(arguments) if isinstance(item, torch.Tensor)]
        trained = [weight for weight in weights if weight.requires_grad and weight.is_leaf]
        account = Account(
            sizes=tuple(size for tensor in tensors for size in tensor.shape),
            accumulating=all(weight.grad is not None for weight in trained),
            device=next((item.device for item in (*weights, *tensors) if item.is_cuda), _CPU),
        )
        options = self._sessions.options
        if options.budget is None:
            account.allowance, account.is_roomy = _UNLIMITED, True
        else:
            self._sessions.read_free_memory([*weights, *tensors])
            self._allow(account)
        if options.is_layerwise:
            account.allowance, account.is_roomy = 0, False
        if not account.is_roomy or not account.is_known:
            if not self._history and options.budget is not None:
                gc.collect()  # Older garbage that is freed during the step would hide its peak.
            self._measuring = _Measurement(account, str(account.device))
        return account

    def peak_so_far(self) -> int:
        return self._measuring.peak() if self._measuring else 0

    def end_forward(self, account: Account) -> None:
        account.peak = max(account.peak, self.peak_so_far())
        if self._measuring is not None:
            self._measuring.end_forward()

    def begin_backward(self, account: Account) -> None:
        if self._in_backward is not account:
            self._in_backward = account
            account.failures_before = _allocator_failures(account.device)
        if self._measuring is not None and self._measuring.account is account:
            self._measuring.begin_backward()

    def close(self, account: Account) -> None:
        """Backward has ended."""
        self._in_backward = None
        if self._measuring is None or self._measuring.account is not account:
            return
        account.peak = self.peak_so_far()
        self.abandon()
        self._history.pop((account.sizes, account.accumulating), None)
        self._history[account.sizes, account.accumulating] = account
        if len(self._history) > _MAX_HISTORY:
            del self._history[min(self._history, key=lambda key: self._history[key].peak)]
        if account.peak > account.hard_limit:
            excess = format_bytes(account.peak - account.hard_limit)
            self._sessions.log.say(LogLevel.WARNING, f"a step took {excess} more than its budget")

    def abandon(self) -> None:
        if self._measuring is not None:
            self._measuring.stop()
        self._measuring = None

    def note_out_of_memory(self, account: Account) -> None:
        if not account.budget:  # A level, or "min".
            return
        peak = max(account.peak, self.peak_so_far())
        self._sessions.budget.note_out_of_memory(peak)
        self._sessions.log.say(
            LogLevel.WARNING,
            f"memory ran out in a step of about {format_bytes(peak)}; later ones keep less",
        )

    def _notice_failed_backward(self) -> None:
        """Autograd shows its errors to no hook, and only a GPU's allocator counts its failures."""
        failed, self._in_backward = self._in_backward, None
        if failed is None or is_in_backward():
            return
        is_likely = failed.device == _CPU and self._sessions.budget.is_auto
        if is_likely or _allocator_failures(failed.device) > failed.failures_before:
            self.note_out_of_memory(failed)

    def _allow(self, account: Account) -> None:
        history = self._history.values()
        unoptimized = max((past.peak + past.dropped for past in history), default=0)
        budget, hard = self._sessions.budget.limit(unoptimized)
        is_unknown_share = not history and self._sessions.options.is_share
        account.budget, account.hard_limit = budget, _UNLIMITED if is_unknown_share else hard
        for past in history:
            if account.covers(past) and not past.kept and past.peak > account.hard_limit:
                del self._history[past.sizes, past.accumulating]  # The next call measures anew.
                raise over_budget(account, past.peak)
        larger = [past for past in history if past.covers(account)]
        account.is_known = bool(larger)
        if not larger:
            account.allowance = int(budget * _FIRST_SHARE_OF_FREE) * self._sessions.budget.is_auto
            return
        nearest = min(
            larger, key=lambda past: (past.sizes != account.sizes, past.peak + past.dropped)
        )
        unused = int(budget * (1 - _MARGIN)) - nearest.peak
        is_settled = -budget * _MARGIN <= unused < 0
        account.allowance = nearest.kept + (0 if is_settled else unused)
        account.peak = nearest.peak + max(min(unused, nearest.dropped), 0)
        account.is_roomy = unused >= 0 and not nearest.dropped


def _allocator_failures(device: torch.device) -> int:
    if device == _CPU:
        return 0
    return int(torch.cuda.memory_stats_as_nested_dict(device).get("num_ooms", 0))


def over_budget(account: Account, peak: int) -> BudgetError:
    minimum = int(peak * (1 + _MARGIN))
    return BudgetError(
        f"the budget of {account.hard_limit} bytes cannot be met: with every layer recomputed, a "
        f"step needs {minimum} bytes. The model is not one graph, so its layers' inputs, one "
        "layer's activations and the gradients set that floor.",
        minimum,
    )
