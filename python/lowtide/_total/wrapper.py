"""What a wrapper does differently under `total_memory`, so that trainers need not know of it."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from lowtide._engine import Engine
from lowtide._total.residency import Residency

_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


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

    @property
    def generate(self) -> Callable[..., Any]:
        generate = self._lowtide_model.generate

        @functools.wraps(generate)
        def with_weights_at_home(*args: Any, **kwargs: Any) -> Any:
            with self._lowtide_engine.in_eager((args, kwargs)):
                return generate(*args, **kwargs)

        return with_weights_at_home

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

        return super()._apply(in_place, *args, **kwargs)  # type: ignore[misc]
