"""Hugging Face decoders return every layer's keys and values unless they are told not to."""

from __future__ import annotations

import inspect
from typing import Any

import torch

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
CACHE_NOTICE = (
    "use_cache is off in training, since a cache holds every layer's keys and values. "
    "Pass use_cache=True to get one."
)


def returns_unwanted_cache(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """In training, only the model's configuration asks for a cache, and the call can decline it."""
    config = getattr(module, "config", None)
    settings = (config, getattr(config, "text_config", None), getattr(config, "decoder", None))
    if not module.training or not any(getattr(s, "use_cache", None) is True for s in settings):
        return False
    parameters = inspect.signature(module.forward).parameters
    positional = dict(zip(parameters, args, strict=False))
    given = positional | kwargs
    if "use_cache" in positional or any(
        given.get(name) is not None for name in ("use_cache", *_CACHE_NAMES)
    ):
        return False
    # A model that is not Hugging Face's own may have a config and know nothing of the keyword.
    is_theirs = hasattr(config, "model_type")
    return "use_cache" in parameters or (
        is_theirs and any(item.kind is item.VAR_KEYWORD for item in parameters.values())
    )


def could_hold_cache(output: Any) -> bool:
    fields = getattr(output, "__dataclass_fields__", None)
    return fields is None or any(name in fields for name in _CACHE_NAMES)
