"""What a wrapper does differently under `total_memory`, so that trainers need not know of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide._engine import Engine
from lowtide._total.residency import Residency

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}
_STATEFUL = ("past_key_values", "streamer")  # A failed `generate` has already written to these.


def _with_weights_at_home(name: str, may_repeat: bool = False) -> property:
    """For a method of the model that computes with its weights, if it has one of that name."""

    def bound(wrapper: KeepsHomes) -> Callable[..., Any]:
        method = getattr(wrapper._lowtide_model, name)

        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            def attempt() -> Any:
                with wrapper._lowtide_engine.in_eager((args, kwargs)):
                    return method(*args, **kwargs)

            is_stateless = may_repeat and all(kwargs.get(key) is None for key in _STATEFUL)
            return wrapper._lowtide_residency.making_room(attempt, is_stateless)

        return call

    return property(bound)


class KeepsHomes:
    """It comes before the wrapper's own class."""

    __slots__ = ()
    _lowtide_engine: Engine
    _lowtide_model: Any

    @property
    def _lowtide_residency(self) -> Residency:
        assert self._lowtide_engine.residency is not None
        return self._lowtide_engine.residency

    @property
    def device(self) -> Any:
        """Where the inputs belong. The model's own is that of its first weight."""
        own = self._lowtide_model.device
        return (self._lowtide_residency.home or own) if isinstance(own, torch.device) else own

    generate = _with_weights_at_home("generate", may_repeat=True)
    merge_adapter = _with_weights_at_home("merge_adapter")
    unmerge_adapter = _with_weights_at_home("unmerge_adapter")
    merge_and_unload = _with_weights_at_home("merge_and_unload")

    @property
    def _ddp_params_and_buffers_to_ignore(self) -> list[str]:
        """DistributedDataParallel reads this before it looks where the weights are."""
        own = getattr(self._lowtide_model, "_ddp_params_and_buffers_to_ignore", ())
        if not (torch.distributed.is_initialized() and torch.cuda.is_available()):
            return [*own]
        return [*own, *self._lowtide_residency.prepare_for_ddp()]

    def _apply(self, convert: Callable[[Any], Any], *args: Any, **kwargs: Any) -> Any:
        """A move to a GPU only names the home. Dtypes and memory formats change as usual."""

        def in_place(tensor: Any) -> Any:
            probe = convert(torch.empty((2,) * min(tensor.dim(), 5), dtype=tensor.dtype))
            if not probe.is_cuda:
                return convert(tensor)
            self._lowtide_residency.home = probe.device
            if tensor.is_cuda and tensor.device != probe.device:
                tensor = tensor.cpu()
            if not probe.is_contiguous():
                tensor = tensor.contiguous(memory_format=_FORMATS[tensor.dim()])
            return tensor if tensor.dtype == probe.dtype else tensor.to(probe.dtype)

        home = self._lowtide_residency.home
        if home is not None and convert(torch.empty(0, device=home)).is_cpu:
            self._lowtide_residency.leave_gpu()
        return super()._apply(in_place, *args, **kwargs)  # type: ignore[misc]
