"""Fake tensors, which have sizes and a device but no values."""

from __future__ import annotations

from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch._subclasses.fake_tensor import (
    FakeTensor,
    FakeTensorMode,
    in_kernel_invocation_manager,
    unset_fake_temporarily,
)

__all__ = [
    "FakeTensor",
    "FakeTensorMode",
    "active_fake_mode",
    "assume_true",
    "detect_fake_mode",
    "in_kernel_invocation_manager",
    "unset_fake_temporarily",
]

assume_true = torch._check  # Of a symbolic size.


def active_fake_mode() -> Any:
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE)
