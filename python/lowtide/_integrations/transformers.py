"""Hugging Face Transformers."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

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
SUBSTITUTES = {
    **dict.fromkeys(_TRACING_TESTS, Substitute(_OWN, lambda *_: False, _EAGER_PATHS)),
    # It installs the hooks that collect hidden states on first use, under a lock.
    "maybe_install_capturing_hooks": Substitute(_OWN, lambda install, arg: install(arg(0))),
    # This hook exists so that reentrant checkpoints reach adapters behind a frozen embedding.
    "make_inputs_require_grads": Substitute((*_OWN, "peft", "trl"), lambda *_: None),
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


def is_cache_part(kind: type) -> bool:
    """A cache of keys and values, or one of its layers."""
    return kind.__module__ == "transformers.cache_utils"


def is_dynamic_cache(kind: type) -> bool:
    return is_cache_part(kind) and kind.__name__ == "DynamicCache"
