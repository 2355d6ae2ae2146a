"""How a module's call reaches its hooks and its forward."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)  # type: ignore[no-untyped-call]


def redirect_calls(module: nn.Module, call: Callable[..., Any]) -> None:
    """By the member that `Module.compile` sets, which copies and pickles leave out.

    A module that the user has compiled stays so.
    """
    before = module._compiled_call_impl
    if before is None or type(before) is type(call):
        vars(module)["_compiled_call_impl"] = call
