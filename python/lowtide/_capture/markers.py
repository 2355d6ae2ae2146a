"""Calls that capture puts into Dynamo's graph, and that the tracer knows."""

from __future__ import annotations

from typing import Any

import torch

# Ops take only a concrete momentum. This one stands for a symbolic one until the op is recorded.
MOMENTUM = 0.123456789


def expect_branch(condition: Any, taken: bool) -> None:
    """Marks, in Dynamo's graph, a branch on data that capture followed one way."""


def batch_norm(*arguments: Any) -> torch.Tensor:
    """F.batch_norm with a momentum that varies, as that of a cumulative average does."""
    given: list[Any] = list(arguments)
    if isinstance(given[6], torch.SymFloat):
        given[6] = MOMENTUM
    return torch.nn.functional.batch_norm(*given)
