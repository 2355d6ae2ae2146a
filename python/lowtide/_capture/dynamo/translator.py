"""Has Dynamo translate one call, outside its global cache and with no lasting change to it."""

from __future__ import annotations

import builtins
import contextlib
import traceback
import types
import warnings
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from unittest import mock

import torch
from torch import fx

from lowtide._capture.dynamo import messages
from lowtide._capture.dynamo.intercepts import Intercepts
from lowtide._capture.sources import definition_of, position_of, user_location
from lowtide._errors import CaptureError, LowtideError
from lowtide._integrations.transformers import is_cache_part
from lowtide._progress import progress
from lowtide._torch.autograd import pack_hooks_ignored
from lowtide._torch.dispatch import disable_current_modes, has_modes
from lowtide._torch.dynamo import (
    CleanupManager,
    Hooks,
    InstructionTranslator,
    InstructionTranslatorBase,
    TensorVariable,
    config,
    convert_frame,
    forgetting_sources,
    pgo,
)
from lowtide._torch.patches import patched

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
    "skip_fsdp_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "assume_dunder_attributes_remain_unchanged": False,
    "rewrite_assert_with_torch_assert": False,  # It would raise another error, and later.
    "reorderable_logging_functions": messages.FUNCTIONS,
    "ignore_logging_functions": set(),
}


def _call(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return module.forward(*args, **kwargs)


def _call_first(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0](*args[1:], **kwargs)


class _Identities:
    """The objects that guards know by their address, which another may take once they are gone.

    Dynamo would watch each with a finalizer, which keeps the whole capture alive as long as it.
    """

    def __init__(self) -> None:
        self.dead: list[Any] = []
        self._watched: dict[int, Any] = {}

    def add(self, _original: Any, _manager: Any, item: Any, _name: str) -> int:
        if type(item).__weakrefoffset__:
            self._watched.setdefault(id(item), weakref.ref(item, self.dead.append))
        return id(item)


@dataclass
class Translation:
    """Does what `module.forward(*args, **kwargs)` does, for any call that `accepts` allows."""

    run: Callable[[torch.nn.Module, tuple[Any, ...], dict[str, Any]], Any]
    _guards: Any
    _identities: _Identities

    def __del__(self) -> None:
        # In older releases the guards, which hold these and so the graph, are never collected.
        self.run.__globals__.clear()

    def accepts(
        self, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> bool:
        if self._identities.dead:
            return False
        with _without_modes():
            return bool(self._guards.check({"module": module, "args": args, "kwargs": kwargs}))


class Translator:
    """Remembers which sizes varied between its translations, and makes those symbolic."""

    def __init__(self) -> None:
        self._sizes = pgo.CodeState()

    def translate(
        self,
        backend: Callable[..., Any],
        intercepts: Intercepts,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        calls_first: bool,
    ) -> Translation:
        """With `calls_first`, the first argument is called with the rest, and not the module."""
        scope = {"__name__": __name__, "__builtins__": builtins}
        code = (_call_first if calls_first else _call).__code__.replace(co_filename="<lowtide>")
        frame: Any = types.SimpleNamespace(
            f_code=code,
            f_globals=scope,
            f_locals={"module": intercepts.module, "args": args, "kwargs": kwargs},
            f_builtins=vars(builtins),
            closure=(),
        )
        identities = _Identities()
        with (
            convert_frame.compile_lock,
            progress("capturing"),
            _capturing(),
            mock.patch.dict(pgo.get_code_state(), {pgo.CodeId.make(code): self._sizes}),
            patched({"guard_identity": identities.add}),
            forgetting_sources(),
            intercepts.installed(),
        ):
            try:
                convert = convert_frame.convert_frame_assert(backend, one_graph=True)
                translated = convert(frame, None, Hooks(), {}).guarded_code
            except Exception as error:
                explained = _explained(error, intercepts)
                raise explained from explained.__cause__ or error
        if translated is None:
            raise CaptureError("Dynamo declined to trace the model")
        # Dynamo would empty `scope` when the code dies, which fails noisily at exit. It is private.
        for table in (CleanupManager.instance.refs, CleanupManager.instance.values):
            table.pop(id(translated.code), None)
        intercepts.check()
        run = types.FunctionType(translated.code, scope)
        return Translation(run, translated.guard_manager, identities)


def _without_modes() -> contextlib.AbstractContextManager[Any]:
    """A dispatch mode, such as a FLOP counter, sees the runtime's ops, but not capture."""
    return disable_current_modes() if has_modes() else contextlib.nullcontext()


@contextlib.contextmanager
def _capturing() -> Iterator[None]:
    # An outer checkpoint or save_on_cpu must not see the fake tensors.
    with pack_hooks_ignored(), config.patch(_SETTINGS), _without_modes(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Dynamo (detected|does not know how to trace)")
        yield


def _explained(error: BaseException, intercepts: Intercepts) -> BaseException:
    """Lowtide's own error if there was one, and else a CaptureError with the user's line."""
    causes = list(_causes(error))
    own = intercepts.refusal or next((e for e in causes if isinstance(e, LowtideError)), None)
    frames = max(map(_user_frames, causes), key=len)
    if own is None:
        inner = getattr(error, "inner_exception", error)
        lines = [line.strip() for line in str(inner).splitlines() if line.strip()]
        reason = lines[0] if lines else type(inner).__name__
        if len(lines) > 1 and lines[1].startswith("Explanation:"):
            reason += ":" + lines[1].removeprefix("Explanation:")
        frames = (
            tuple((f.filename, f.lineno) for f in getattr(error, "real_stack", None) or ())
            or frames
        )
        own = CaptureError(
            f"{reason} ({user_location(frames) or definition_of(intercepts.module)})"
        )
    if isinstance(own, CaptureError):
        own.frames = own.frames or frames
    return own


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__


def _user_frames(error: BaseException) -> tuple[tuple[str, int], ...]:
    """Where Dynamo stood in the model's code when that was raised."""
    owners = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    translators = [owner for owner in owners if isinstance(owner, InstructionTranslatorBase)]
    return position_of(translators[-1]) if translators else ()


def cache_entries(module: fx.GraphModule) -> dict[fx.Node, int]:
    """For a backend: the results that are stored as keys or values of a Hugging Face cache.

    Each comes with its bytes in this call.
    """
    effects = InstructionTranslator.current_tx().output.side_effects
    stored = {
        value.as_proxy().node.name
        for owner, attributes in effects.store_attr_mutations.items()
        if is_cache_part(type(getattr(owner, "value", None)))
        for name, value in attributes.items()
        if name in ("keys", "values") and type(value) is TensorVariable
    }
    returned: Any = module.graph.output_node().args[0]
    fakes = {
        n: n.meta["example_value"] for n in returned if n.name in stored and n.op != "placeholder"
    }
    sizes = {node: fake.numel() * fake.element_size() for node, fake in fakes.items()}
    hints = {
        node: size if isinstance(size, int) else size.node.hint for node, size in sizes.items()
    }
    return {node: nbytes for node, nbytes in hints.items() if nbytes}
