"""Names things as the user knows them: module paths, argument names, files and lines."""

from __future__ import annotations

import contextlib
import inspect
import re
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import fx

from lowtide._errors import CaptureError

_SITE = Path(torch.__file__).parents[1]
_FRAMEWORK = tuple(
    f"{folder}/"
    for folder in (_SITE / "torch", _SITE / "numpy", _SITE / "scipy", Path(__file__).parents[1])
)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
# Their authors test them under Dynamo: their caches are pure, and they catch no error that depends
# on a tensor's values.
_LIBRARIES = sys.stdlib_module_names | {
    "accelerate", "bitsandbytes", "diffusers", "einops", "flash_attn", "huggingface_hub",
    "kernels", "liger_kernel", "lowtide", "numpy", "packaging", "peft", "timm", "torch", "torchao",
    "torchvision", "transformers", "triton", "trl",
}  # fmt: skip


def is_library(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _LIBRARIES


def frames_of(tx: Any) -> Iterator[Any]:
    """Dynamo's translators of the calls that are under way, from the innermost to the model's."""
    while tx.parent is not None:
        yield tx
        tx = tx.parent


def is_users(tx: Any) -> bool:
    return not is_library(tx.f_globals.get("__name__"))


def is_modified(tx: Any, variable: Any) -> bool:
    return variable.mutation_type is not None and bool(tx.output.side_effects.is_modified(variable))


def position_of(tx: Any) -> tuple[tuple[str, int], ...]:
    """The file and line of each call that is under way, from the outermost."""
    return tuple((f.f_code.co_filename, f.lineno) for f in frames_of(tx))[::-1]


def refusal(tx: Any, reason: str, kind: type[CaptureError] = CaptureError) -> CaptureError:
    frames = position_of(tx.output.current_tx)
    where = user_location(frames)
    error = kind(f"{reason} ({where})" if where else reason)
    error.frames = frames
    return error


def user_location(frames: Iterable[tuple[str, Any]]) -> str:
    """The innermost file and line that is the model's own."""
    own = [f"{file}:{line}" for file, line in frames if not _is_plumbing(file)]
    return own[-1] if own else ""


def _is_plumbing(file: str) -> bool:
    is_standard = file.startswith(_STANDARD_LIBRARY) and "-packages/" not in file
    return is_standard or file.startswith((*_FRAMEWORK, "<lowtide", "<frozen"))


def _stack_of(node: fx.Node) -> tuple[tuple[str, int], ...]:
    found = re.findall(r'File "([^"]+)", line (\d+)', node.stack_trace or "")
    return tuple((file, int(line)) for file, line in found)


def frames_at(module: fx.GraphModule, message: str) -> tuple[tuple[str, int], ...]:
    """The calls that lead to the first node whose location the message ends with."""
    nodes = (node for node in module.graph.nodes if message.endswith(f"({location_of(node)})"))
    return next(map(_stack_of, nodes), ())


def location_of(node: fx.Node) -> str:
    return user_location(_stack_of(node))


def forward_code(module: torch.nn.Module) -> Any:
    return getattr(inspect.unwrap(type(module).forward), "__code__", None)


def definition_of(callee: Callable[..., Any]) -> str:
    function = type(callee).forward if isinstance(callee, torch.nn.Module) else callee
    code = getattr(inspect.unwrap(function), "__code__", None)
    return f"{code.co_filename}:{code.co_firstlineno}" if code else type(callee).__name__


class Names:
    """For one call of `module`, which stands at `prefix` in the wrapped model."""

    def __init__(
        self,
        module: torch.nn.Module,
        prefix: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        function: Callable[..., Any] | None = None,
    ) -> None:
        self.prefix = prefix
        self.root_type = type(module).__name__
        self._modules = {str(id(item)): path for path, item in module.named_modules(prefix=prefix)}
        self._inputs = {id(item): ("", name) for name, item in kwargs.items()}
        with contextlib.suppress(TypeError, ValueError):
            bound = inspect.signature(function or module.forward).bind_partial(*args).arguments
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
