"""Has Dynamo translate one call, outside its global cache and with no lasting change to it."""

from __future__ import annotations

import builtins
import contextlib
import itertools
import types
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dynamo import config, convert_frame
from torch._dynamo.hooks import Hooks
from torch._dynamo.utils import CleanupManager
from torch.utils._python_dispatch import _disable_current_modes

from lowtide._capture.intercepts import Intercepts
from lowtide._capture.sources import definition_of, user_location
from lowtide._errors import CaptureError, LowtideError
from lowtide._progress import progress
from lowtide._python_ops.record import RaisedByFunction

_SETTINGS = {
    "capture_scalar_outputs": True,
    "capture_dynamic_output_shape_ops": True,
    "allow_empty_graphs": True,
    "allow_rnn": True,
    "use_numpy_random_stream": True,  # Else NumPy's draws would come from PyTorch's generator.
    "suppress_errors": False,
    "enable_dynamo_decompositions": False,  # They round add_, addcmul and others differently.
    "allow_unspec_int_on_nn_module": True,  # A step counter must not need a graph per step.
    # By default these leave hooks, and changes to a weight's dtype or flag, unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "reorderable_logging_functions": {print, warnings.warn},
}
_numbers = itertools.count()


def _call(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


@dataclass
class Translation:
    """Does what `module.forward(*args, **kwargs)` does, for any call that `accepts` allows."""

    run: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
    _guards: Any

    def accepts(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        with _without_modes():
            return bool(self._guards.check({"module": module, "args": args, "kwargs": kwargs}))


class Translator:
    """Remembers which sizes varied between its translations, and makes those symbolic."""

    def __init__(self) -> None:
        # Dynamo files that memory under the code's name.
        self._code = _call.__code__.replace(co_filename=f"<lowtide {next(_numbers)}>")

    def translate(
        self,
        backend: Callable[..., Any],
        intercepts: Intercepts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Translation:
        scope = {"__name__": __name__, "__builtins__": builtins}
        frame: Any = types.SimpleNamespace(
            f_code=self._code,
            f_globals=scope,
            f_locals={"module": intercepts.module, "args": args, "kwargs": kwargs},
            f_builtins=vars(builtins),
            closure=(),
        )
        with (
            convert_frame.compile_lock,
            progress("capturing"),
            _capturing(),
            intercepts.installed(),
        ):
            try:
                convert = convert_frame.convert_frame_assert(backend, one_graph=True)
                translated = convert(frame, None, Hooks(), {}).guarded_code
            except Exception as error:
                raise _explained(error, intercepts.module) from error
        if translated is None:
            raise CaptureError("Dynamo declined to trace the model")
        # Dynamo would empty `scope` when the code dies, which fails noisily at exit. It is private.
        for table in (CleanupManager.instance.refs, CleanupManager.instance.values):
            table.pop(id(translated.code), None)
        intercepts.emit_messages()
        return Translation(types.FunctionType(translated.code, scope), translated.guard_manager)


def _without_modes() -> contextlib.AbstractContextManager[Any]:
    """A dispatch mode, such as a FLOP counter, sees the runtime's ops, but not capture."""
    is_active = torch._C._len_torch_dispatch_stack() > 0
    return _disable_current_modes() if is_active else contextlib.nullcontext()


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    # An outer checkpoint or save_on_cpu must not see the fake tensors.
    hooks_were_off = torch._C._autograd._saved_tensors_hooks_set_tracing(True)
    try:
        with config.patch(_SETTINGS), _without_modes(), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Dynamo detected a call to a `functools.lru_cache`")
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(hooks_were_off)


def _explained(error: BaseException, module: torch.nn.Module) -> BaseException:
    """Lowtide's own error if Dynamo wrapped one, and else a CaptureError with the user's line."""
    cause: BaseException | None = error
    while cause is not None:
        if isinstance(cause, RaisedByFunction):
            return cause.error
        if isinstance(cause, LowtideError):
            return cause
        cause = getattr(cause, "inner_exception", None) or cause.__cause__ or cause.__context__
    inner = getattr(error, "inner_exception", error)
    lines = [line.strip() for line in str(inner).splitlines() if line.strip()]
    reason = lines[0] if lines else type(inner).__name__
    if len(lines) > 1 and lines[1].startswith("Explanation:"):
        reason += ":" + lines[1].removeprefix("Explanation:")
    where = user_location((f.filename, f.lineno) for f in getattr(error, "real_stack", None) or ())
    return CaptureError(f"{reason} ({where or definition_of(module)})")
