"""How a module's call reaches its hooks and its forward."""

from __future__ import annotations

from typing import Any

from torch import nn

MODULE_CALL = nn.Module.__call__
CALL_WITH_HOOKS = "_call_impl"
GLOBAL_HOOKS = [
    hooks for name, hooks in vars(nn.modules.module).items()
    if name.startswith("_global_") and isinstance(hooks, dict)
]  # fmt: skip


class Redirection:
    """What a module's calls go to in place of its hooks and its forward."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError


class NeverRedirected:
    """For a module that shares its dictionary with another, whose calls may be redirected."""

    __slots__ = ()

    @property
    def _compiled_call_impl(self) -> Any:
        own = vars(self).get("_compiled_call_impl")
        return None if isinstance(own, Redirection) else own


def is_redirected(module: Any) -> bool:
    return isinstance(getattr(module, "_compiled_call_impl", None), Redirection)


def has_hooks(module: nn.Module) -> bool:
    forward = module._forward_hooks, module._forward_pre_hooks
    return any((*forward, module._backward_hooks, module._backward_pre_hooks, *GLOBAL_HOOKS))


def call_with_hooks(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return module._call_impl(*args, **kwargs)


def redirect_calls(module: nn.Module, call: Redirection) -> None:
    """By the member that `Module.compile` sets, which copies and pickles leave out.

    A module that the user has compiled stays so.
    """
    if module._compiled_call_impl is None or is_redirected(module):
        vars(module)["_compiled_call_impl"] = call
