"""What an op's schema says about one call of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from lowtide._torch.dispatch import OpOverload
from lowtide._torch.pytree import tree_leaves

aten = torch.ops.aten

# These update their running statistics in training, and their schemas do not say so.
_BATCH_NORMS = {
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
    aten.miopen_batch_norm.default,
}


def bind_arguments(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, by name and in its order."""
    bound = {}
    for index, declared in enumerate(func._schema.arguments):
        if index < len(args):
            bound[declared.name] = args[index]
        else:
            bound[declared.name] = kwargs.get(declared.name, declared.default_value)
    return bound


def written_tensors(func: OpOverload, bound: dict[str, Any]) -> list[torch.Tensor]:
    names = [a.name for a in func._schema.arguments if a.alias_info and a.alias_info.is_write]
    if func in _BATCH_NORMS and bound["training"]:
        names += ["running_mean", "running_var"]
    return [item for item in tree_leaves([bound[name] for name in names]) if item is not None]
