"""Hugging Face Transformers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

from torch import nn

# Transformers takes other paths when it believes that it is being traced, such as a full attention
# mask, since it cannot then look at data. Under Lowtide it can, and so these take eager's.
_EAGER_PATHS = ("transformers.masking_utils", "transformers.models.")
_TRACING_TESTS = ("is_tracing", "is_torchdynamo_compiling", "is_torchdynamo_exporting")


@dataclass(frozen=True)
class Substitute:
    """What capture does in place of tracing a function. Its result is a constant."""

    homes: tuple[str, ...]  # The packages that may define the function.
    # Takes the function, and a reader of its arguments' values by position.
    run: Callable[[Callable[..., Any], Callable[[int], Any]], Any]
    # Among installed modules, only calls from these are replaced.
    callers: tuple[str, ...] = ("",)


_OWN = ("transformers",)
_REQUIRING_GRADIENTS = "make_inputs_require_grads"
SUBSTITUTES = {
    **dict.fromkeys(_TRACING_TESTS, Substitute(_OWN, lambda *_: False, _EAGER_PATHS)),
    # It installs the hooks that collect hidden states on first use, under a lock.
    "maybe_install_capturing_hooks": Substitute(_OWN, lambda install, arg: install(arg(0))),
    # This hook exists so that reentrant checkpoints reach adapters behind a frozen embedding.
    _REQUIRING_GRADIENTS: Substitute((*_OWN, "peft", "trl"), lambda *_: None),
}


@contextlib.contextmanager
def on_eager_paths() -> Iterator[None]:
    """For Python that runs on fake tensors, which Transformers takes for a trace."""
    with contextlib.ExitStack() as stack:
        for name, module in list(sys.modules.items()):
            if name.startswith(_EAGER_PATHS):
                for test in vars(module).keys() & _TRACING_TESTS:
                    stack.enter_context(mock.patch.object(module, test, lambda *_: False))
        yield


def drop_repeated_hooks(embedding: nn.Module) -> None:
    """Each time that checkpointing is switched on, which TRL does in every step, the embedding gets
    one more hook that makes its output require a gradient. Each would call for another graph."""
    hooks = embedding._forward_hooks
    keys = [key for key, hook in hooks.items() if _is_transformers(hook, _REQUIRING_GRADIENTS)]
    for key in keys[1:]:
        del hooks[key]


def _is_transformers(function: Any, name: str) -> bool:
    home = getattr(function, "__module__", None) or ""
    return getattr(function, "__name__", "") == name and home.startswith("transformers.")


def is_cache_part(kind: type) -> bool:
    """A cache of keys and values, or one of its layers."""
    return kind.__module__ == "transformers.cache_utils"


def is_dynamic_cache(kind: type) -> bool:
    return is_cache_part(kind) and kind.__name__ == "DynamicCache"
