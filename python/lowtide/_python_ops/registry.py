"""The user's word on which Functions may be recomputed."""

from __future__ import annotations

import torch

from lowtide._native import C

_verdicts: dict[str, bool] = {}


def set_recomputable(function: type[torch.autograd.Function] | str, allowed: bool | None) -> None:
    """Allows or forbids the recomputation of an `autograd.Function`.

    `function` is the class, its name, or its qualified name. `None` gives the decision back to
    Lowtide, which allows flash-attn's Functions and those that it has seen to repeat themselves.
    Wrapped models follow the change from their next call.
    """
    if isinstance(function, type) and issubclass(function, torch.autograd.Function):
        function = qualified_name(function)
    if not isinstance(function, str) or not function.strip():
        raise TypeError(f"expected an autograd.Function class or its name, not {function!r}")
    if allowed is None:
        _verdicts.pop(function.strip(), None)
    elif isinstance(allowed, bool):
        _verdicts[function.strip()] = allowed
    else:
        raise TypeError(f"`allowed` must be True, False or None, not {allowed!r}")


def qualified_name(function: type) -> str:
    return f"{function.__module__}.{function.__qualname__}"


def verdict(name: str) -> bool | None:
    """The word on a qualified name, where the longest spelling wins. None if a run must show."""
    spellings = [given for given in _verdicts if f".{name}".endswith(f".{given}")]
    if spellings:
        return _verdicts[max(spellings, key=len)]
    return True if C.is_flash_attn_function(name) else None
