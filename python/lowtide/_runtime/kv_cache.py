"""Hugging Face decoders return every layer's keys and values unless they are told not to.

Training seldom reads them. So where they would take a real share of the budget and the call has not
asked for them, the graph leaves them out, and they are computed if they are ever used.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from lowtide._capture.replay import Replay
from lowtide._integrations.transformers import is_cache_part
from lowtide._lazy.deferred import Deferral, settle
from lowtide._native import C
from lowtide._options import Options

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")


class UnusedCache:
    """For one wrapper."""

    def __init__(self, options: Options, budget: C.Budget) -> None:
        self._budget = budget
        has_goal = options.budget or options.level or options.plan.to_json() != C.Plan().to_json()
        # A cache that is computed afterwards adds its gradients in another order.
        self._is_allowed = bool(has_goal) and not options.exact
        self._deferral = Deferral()
        self._is_large = False  # It stays so, or each change of length could need another graph.
        self.is_unasked = False  # In this call.
        self._elements = 1  # Of the call's largest argument, which the cache grows with.
        self.graphs = 1  # That each hold a part of it.

    def begin_call(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        given = (*args, *kwargs.values())
        if self._deferral.has_deferred:
            for layer in (layer for item in given for layer in _layers_of(item)):
                settle(vars(layer))
        self.is_unasked = self._is_allowed and returns_unwanted_cache(module, args, kwargs)
        if self.is_unasked:
            self._elements = max([1, *(item.numel() for item in given if torch.is_tensor(item))])

    def choose(self, entries: dict[Any, int]) -> tuple[Collection[Any], Callable[[], bool]]:
        """Those of a new graph's cache entries to defer, and a test that this is still right."""
        if not entries:
            return (), lambda: True
        per_element = sum(entries.values()) / self._elements
        decision = self._defers(per_element)
        return entries if decision else (), lambda: self._defers(per_element) == decision

    def defer(self, replay: Replay, sizes: dict[int, torch.Tensor]) -> dict[int, torch.Tensor]:
        return self._deferral.stand_ins(replay, sizes)

    def _defers(self, per_element: float) -> bool:
        if not self.is_unasked or self._deferral.is_used:
            return False
        nbytes = int(per_element * self._elements * self.graphs)
        self._is_large |= not self._budget.is_negligible(nbytes)
        return self._is_large


def _layers_of(item: Any) -> list[Any]:
    if not is_cache_part(type(item)):
        return []
    parts = [layer for part in vars(item).values() for layer in _layers_of(part)]
    return [*parts, *getattr(item, "layers", ())]


def is_generating(kwargs: dict[str, Any]) -> bool:
    keeps_last = type(kept := kwargs.get("logits_to_keep")) is int and kept == 1
    has_cache = any(kwargs.get(name) is not None for name in _CACHE_NAMES)
    return keeps_last or has_cache or kwargs.get("use_cache") is True


def returns_unwanted_cache(
    module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> bool:
    """In training and evaluation, only the model's configuration asks for a cache."""
    config = getattr(module, "config", None)
    settings = (config, getattr(config, "text_config", None), getattr(config, "decoder", None))
    is_scoring = module.training or kwargs.get("labels") is not None
    if not is_scoring or not any(getattr(s, "use_cache", None) is True for s in settings):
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
