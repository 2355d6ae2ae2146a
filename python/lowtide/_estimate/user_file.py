"""Gets a model and its inputs from `function(batch, length)` in the user's own file."""

from __future__ import annotations

import contextlib
import inspect
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from lowtide._errors import LowtideError
from lowtide._estimate.hugging_face import for_model
from lowtide._estimate.subject import Inputs, Size, Subject
from lowtide._torch.pytree import tree_map_only

_CONTRACT = "must return (model, inputs), where inputs is a tensor, a tuple or a dict"


def from_file(
    path: Path, name: str, first: Size, dtype: torch.dtype | None, padded: bool
) -> Subject:
    """The function is called again for each other size, but its first model serves them all."""
    if not path.is_file():
        raise LowtideError(f"{path}: no such file")
    with _users_code(path):
        function = runpy.run_path(str(path)).get(name)
    if not callable(function):
        raise LowtideError(f"{path} has no function named {name!r}")
    accepted = inspect.signature(function).parameters.keys() & set(Size._fields)

    def call(size: Size) -> Any:
        with _users_code(path):
            return function(**{key: getattr(size, key) for key in accepted})

    made = call(first)
    if isinstance(made, nn.Module) and hasattr(made, "main_input_name"):
        return for_model(made.to(dtype) if dtype else made, padded)
    if not (isinstance(made, tuple) and len(made) == 2 and isinstance(made[0], nn.Module)):
        raise LowtideError(f"{path}:{name} {_CONTRACT}")
    if "batch" not in accepted:
        raise LowtideError(f"{path}:{name} must take a parameter named batch, and may take length")

    def inputs(size: Size) -> Inputs:
        given = (made if size == first else call(size))[1]
        given = dict(given) if isinstance(given, Mapping) else given
        if dtype:
            given = tree_map_only(torch.Tensor, _caster(dtype), given)
        if isinstance(given, dict):
            return (), given
        return tuple(given) if isinstance(given, (tuple, list)) else (given,), {}

    model = made[0].to(dtype) if dtype else made[0]
    return Subject(model.train(), inputs, has_fixed_length="length" not in accepted)


def _caster(dtype: torch.dtype) -> Callable[[torch.Tensor], torch.Tensor]:
    return lambda tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor


def _without_values(_: nn.Module, __: str, weight: nn.Parameter | None) -> Any:
    if weight is None or weight.is_meta:  # It may be tied to another.
        return weight
    return nn.Parameter(weight.detach().to("meta"), weight.requires_grad)


@contextlib.contextmanager
def _users_code(path: Path) -> Iterator[None]:
    """Each weight loses its storage as it is registered, before it would be initialized."""
    folder = str(path.resolve().parent)
    sys.path.insert(0, folder)
    try:
        with (
            register_module_parameter_registration_hook(_without_values),
            contextlib.redirect_stdout(sys.stderr),
        ):
            yield
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [f":{frame.lineno}" for frame in frames if frame.filename == str(path)]
        where = f"{path}{lines[-1] if lines else ''}"
        raise LowtideError(f"{where}: {type(error).__name__}: {error}") from error
    finally:
        sys.path.remove(folder)
