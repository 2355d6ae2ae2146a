"""Lets a function's first capture have symbols for the sizes that the model's calls vary in.

Dynamo makes a size symbolic only once it has seen two values of it, which takes two captures.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch

from lowtide._torch.dynamo import pgo


class VaryingSizes:
    """For one wrapper."""

    def __init__(self) -> None:
        self._first: list[int] | None = None
        self._varying: set[int] = set()  # Their values in the present call.

    def note_call(self, arguments: Iterable[Any]) -> None:
        tensors = [item for item in arguments if torch.is_tensor(item) and not item.is_nested]
        sizes = [size for tensor in tensors for size in tensor.shape]
        if self._first is None or len(self._first) != len(sizes):
            self._first = sizes
        self._varying = {now for now, then in zip(sizes, self._first, strict=True) if now != then}

    def note_size(self, original: Any, tx: Any, name: str, entry: Any, **kwargs: Any) -> Any:
        """Stands in for Dynamo's note of a number's value, or of a tensor's sizes."""
        if not kwargs.get("is_unspecialized_nn_module"):
            if isinstance(entry.size, tuple):
                entry = dataclasses.replace(entry, size=tuple(map(self._marked, entry.size)))
            elif type(entry.scalar) is int:
                entry = dataclasses.replace(entry, scalar=self._marked(entry.scalar))
        return original(tx, name, entry, **kwargs)

    def _marked(self, size: Any) -> Any:
        return pgo.auto_dynamic if type(size) is int and size in self._varying else size
