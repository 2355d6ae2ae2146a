"""Follows the model's Python as it runs, and tells the recorder which call each op is part of."""

from __future__ import annotations

import contextlib
import functools
import sys
import traceback
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from lowtide._capture.joint.ir import Site
from lowtide._capture.joint.recorder import Recorder
from lowtide._capture.sources import user_location
from lowtide._capture.weightless import cuda_kernels
from lowtide._integrations.transformers import on_eager_paths
from lowtide._torch.autograd import next_sequence_number
from lowtide._torch.dispatch import enable_python_dispatcher

_ATTENTION = functional.scaled_dot_product_attention
# Dynamo's names for operators, which plans may use.
_OPERATORS = {"div": "truediv", "add_": "iadd", "mul_": "imul", "sub_": "isub", "get": "getattr"}


class Calls(TorchFunctionMode):
    def __init__(self, recorder: Recorder, on_cuda: bool, shape_env: Any) -> None:
        super().__init__()
        self._recorder, self._on_cuda, self._shape_env = recorder, on_cuda, shape_env
        self._scopes: list[int] = []  # Of the modules that are running.
        self._count = 0

    @contextlib.contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for path, module in model.named_modules():
                enter = functools.partial(self._enter, path)
                stack.enter_context(module.register_forward_pre_hook(enter, prepend=True))
                stack.enter_context(module.register_forward_hook(self._leave))
            stack.enter_context(on_eager_paths())
            if self._on_cuda:
                stack.enter_context(cuda_kernels.as_an_h100())
            with self:
                yield

    def dispatcher(self) -> contextlib.AbstractContextManager[Any]:
        """Once a size depends on data, only the composite ops that are in Python will do."""
        is_symbolic = bool(self._shape_env.var_to_range)
        return enable_python_dispatcher() if is_symbolic else contextlib.nullcontext()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._count += 1
        name = getattr(func, "__name__", "")
        name = name.strip("_") if name.endswith("__") else name
        site = Site(
            self._scopes[-1] if self._scopes else 0,
            _OPERATORS.get(name, name),
            self._count,
            _location(),
        )
        self._recorder.site = site
        first = next_sequence_number()
        with self.dispatcher():
            result = self._call(func, args, kwargs or {})
        for number in range(first, next_sequence_number()):
            self._recorder.backward_sites.setdefault(number, site)
        return result

    def _call(self, func: Any, args: Any, kwargs: Any) -> Any:
        if self._on_cuda and func is _ATTENTION:
            return cuda_kernels.attention(*args, **kwargs)
        if self._on_cuda and func is functional.multi_head_attention_forward:
            with mock.patch.object(functional, _ATTENTION.__name__, cuda_kernels.attention):
                return func(*args, **kwargs)
        return func(*args, **kwargs)

    def _enter(self, path: str, module: torch.nn.Module, _: Any) -> None:
        scopes = self._recorder.graph.scopes
        if self._scopes:
            scopes.append((path, type(module).__name__, self._scopes[-1]))
        self._scopes.append(len(scopes) - 1)

    def _leave(self, *_: Any) -> None:
        self._scopes.pop()


def _location() -> str:
    frames = traceback.walk_stack(sys._getframe())
    places = (user_location([(frame.f_code.co_filename, line)]) for frame, line in frames)
    return next(filter(None, places), "")
