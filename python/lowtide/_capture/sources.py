"""Names things as the user knows them: module paths, argument names, files and lines."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import fx

_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]))


def user_location(frames: Iterable[tuple[str, Any]]) -> str:
    """The innermost file and line that is neither PyTorch's nor Lowtide's."""
    own = [
        f"{file}:{line}" for file, line in frames if not file.startswith((*_LIBRARIES, "<lowtide"))
    ]
    return own[-1] if own else ""


def location_of(node: fx.Node) -> str:
    return user_location(re.findall(r'File "([^"]+)", line (\d+)', node.stack_trace or ""))


def definition_of(module: torch.nn.Module) -> str:
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(module).__name__


class Names:
    """For one call of `module`, which stands at `prefix` in the wrapped model."""

    def __init__(
        self, module: torch.nn.Module, prefix: str, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        self.prefix = prefix
        self.root_type = type(module).__name__
        self._modules = {str(id(item)): path for path, item in module.named_modules(prefix=prefix)}
        self._inputs = {id(item): ("", name) for name, item in kwargs.items()}
        with contextlib.suppress(TypeError, ValueError):
            bound = inspect.signature(module.forward).bind_partial(*args).arguments
            self._inputs |= {id(item): ("", name) for name, item in bound.items()}
        for kind, named in (
            ("buffer", module.named_buffers),
            ("parameter", module.named_parameters),
        ):
            self._inputs |= {id(item): (kind, path) for path, item in named(prefix=prefix)}

    def of_module(self, key: str) -> str | None:
        """Dynamo's key for a module call is the module's id, and "@n" from the second call on."""
        return self._modules.get(key.partition("@")[0])

    def of_input(self, real: Any, node: fx.Node) -> tuple[str, str]:
        """The input's kind and label."""
        if isinstance(real, torch.Tensor):
            kind = "parameter" if isinstance(real, torch.nn.Parameter) else ""
            return self._inputs.get(id(real), (kind, node.name))
        return "", ""
