"""Optimizer in backward: each weight is stepped as soon as its gradient is finished."""

from __future__ import annotations

import collections
import copy
import functools
import weakref
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, distributed, optim
from torch.utils.hooks import RemovableHandle

from lowtide._errors import LowtideError
from lowtide._profiler import measure_memory

Group = dict[str, Any]

# Each updates a weight from that weight's gradient and state alone.
_INDEPENDENT = (
    *(optim.Adadelta, optim.Adafactor, optim.Adagrad, optim.Adam, optim.Adamax, optim.AdamW),
    *(optim.ASGD, optim.Muon, optim.NAdam, optim.RAdam, optim.RMSprop, optim.Rprop, optim.SGD),
)
_PROBE_SHAPE = (128, 128)


class _SpentGradient(Tensor):
    """Stands as `.grad` until `optimizer.step()`, where None would be passed over in silence."""

    @staticmethod
    def __new__(cls, weight: Tensor) -> _SpentGradient:
        return Tensor._make_wrapper_subclass(
            cls, weight.shape, dtype=weight.dtype, device=weight.device
        )

    def __repr__(self) -> str:  # type: ignore[override]
        return "<a gradient that step_in_backward() has applied and freed>"

    @classmethod
    def __torch_dispatch__(cls, op: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise LowtideError(
            f"{op} needs a gradient that step_in_backward() has already applied and freed. "
            "Global-norm clipping, GradScaler, gradient accumulation and a second backward cannot "
            "work with it. The weights have taken this step without them."
        )


def _stand_in(optimizer: optim.Optimizer) -> optim.Optimizer:
    """The same optimizer without its own hooks, or the `step` that a scheduler has put on it."""
    twin = copy.copy(optimizer)
    for name, value in vars(optimizer).items():
        if name != "step":
            vars(twin).setdefault(name, value)
    return twin


def _step_one(twin: optim.Optimizer, group: Group, weight: Tensor) -> None:
    twin.param_groups = [{**group, "params": [weight]}]
    twin.step()


def probe_step(
    optimizer: optim.Optimizer, group: Group, dtype: torch.dtype, device: torch.device
) -> tuple[optim.Optimizer, Tensor]:
    """A stand-in that has taken a step on a small weight of its own, and that weight."""
    twin = _stand_in(optimizer)
    twin.state = collections.defaultdict(dict)
    weight = torch.ones(_PROBE_SHAPE, dtype=dtype, device=device, requires_grad=True)
    weight.grad = torch.ones_like(weight)
    if isinstance(twin, optim.Adagrad):  # It makes its state when it is constructed.
        twin.state = optim.Adagrad([{**group, "params": [weight], "param_names": ["probe"]}]).state
    _step_one(twin, group, weight)
    return twin, weight


def _measure_workspace(optimizer: optim.Optimizer, group: Group, like: Tensor) -> float:
    """What stepping one weight takes beside its state, as a multiple of the weight's size."""
    twin, weight = probe_step(optimizer, group, like.dtype, like.device)
    with measure_memory(like.device) as profile:
        _step_one(twin, group, weight)
    return profile.peak_bytes / weight.nbytes


def _check_optimizer(optimizer: optim.Optimizer, assume_independent: bool) -> None:
    name = type(optimizer).__name__
    if not isinstance(optimizer, optim.Optimizer):
        raise TypeError(f"step_in_backward() takes a torch.optim.Optimizer, not {name}")
    if isinstance(optimizer, optim.LBFGS):
        raise LowtideError("LBFGS cannot step in backward: it needs all gradients at once")
    if type(optimizer) not in _INDEPENDENT and not assume_independent:
        raise LowtideError(
            f"{name} may need all gradients at once. If it updates each weight from that weight's "
            "gradient and state alone, pass assume_independent=True."
        )
    if any(group.get("differentiable") for group in optimizer.param_groups):
        raise LowtideError("an optimizer with differentiable=True cannot step in backward")


def _check_single_process() -> None:
    if (
        distributed.is_available()
        and distributed.is_initialized()
        and distributed.get_world_size() > 1
    ):
        raise LowtideError(
            "step_in_backward() cannot run in a distributed job: it would apply each rank's "
            "gradients before they are averaged"
        )


def _remove_all(handles: dict[int, RemovableHandle]) -> None:
    while handles:
        handles.popitem()[1].remove()


class BackwardStepper:
    """What `step_in_backward()` returns. `remove()` goes back to ordinary steps."""

    def __init__(
        self,
        module: torch.nn.Module,
        optimizers: Sequence[optim.Optimizer],
        assume_independent: bool,
    ) -> None:
        if not optimizers:
            raise TypeError("step_in_backward() needs at least one optimizer")
        for optimizer in optimizers:
            _check_optimizer(optimizer, assume_independent)
        _check_single_process()
        self._module = module
        self._twins = {optimizer: _stand_in(optimizer) for optimizer in optimizers}
        self._owners: dict[int, tuple[Tensor, optim.Optimizer, Group]] = {}  # By the weight's id.
        self._workspaces: dict[Any, float] = {}
        self._hooks: dict[int, RemovableHandle] = {}  # By the id of a weight or an optimizer.
        # The hooks hold this weakly, so they end with the wrapper.
        self._unhook = weakref.finalize(self, _remove_all, self._hooks)
        owners = self._find_owners()
        if not owners:
            raise LowtideError("the optimizer has none of the model's trainable weights")
        self._adopt(owners)
        before_step = functools.partial(BackwardStepper._before_step, weakref.proxy(self))
        for optimizer in self._twins:
            self._hooks[id(optimizer)] = optimizer.register_step_pre_hook(before_step)

    def remove(self) -> None:
        self._unhook()
        self._clear_marks()
        self._owners = {}

    @property
    def _is_active(self) -> bool:
        return self._unhook.alive

    def _begin_call(self) -> None:
        """Follows changes to the optimizers and the model, and refuses before anything has run."""
        if not self._is_active:
            return
        _check_single_process()
        self._adopt(self._find_owners())
        weights = [weight for weight, _, _ in self._owners.values()]
        if any(weight.grad is not None for weight in weights):
            raise LowtideError(
                "step_in_backward() cannot accumulate gradients, and the model has some from an "
                "earlier backward. Call optimizer.step() or zero_grad() after every backward."
            )
        for kind in {weight.device.type for weight in weights}:
            if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16:
                raise LowtideError(
                    "step_in_backward() cannot run under float16 autocast: GradScaler must see all "
                    "gradients before any step. Use bfloat16."
                )

    def _stepping(self, inputs: Sequence[Any]) -> tuple[list[bool], float]:
        """For the planner: which inputs are stepped, and the workspace for each byte of them."""
        stepped = [id(item) in self._owners for item in inputs]
        return (stepped, max(self._workspaces.values())) if any(stepped) else ([], 0.0)

    def _find_owners(self) -> dict[int, tuple[Tensor, optim.Optimizer, Group]]:
        trained = {id(w): name for name, w in self._module.named_parameters() if w.requires_grad}
        owners: dict[int, tuple[Tensor, optim.Optimizer, Group]] = {}
        for optimizer in self._twins:
            for index, group in enumerate(optimizer.param_groups):
                for weight in (w for w in group["params"] if id(w) in trained):
                    if id(weight) in owners:
                        raise LowtideError(f"{trained[id(weight)]} would be stepped twice")
                    owners[id(weight)] = weight, optimizer, group
                    kind = optimizer, index, weight.dtype, weight.device
                    if kind not in self._workspaces:
                        self._workspaces[kind] = _measure_workspace(optimizer, group, weight)
        return owners

    def _adopt(self, owners: dict[int, tuple[Tensor, optim.Optimizer, Group]]) -> None:
        step = functools.partial(BackwardStepper._step, weakref.proxy(self))
        for key in self._owners.keys() - owners.keys():
            self._hooks.pop(key).remove()
        for key in owners.keys() - self._owners.keys():
            weight: Any = owners[key][0]
            self._hooks[key] = weight.register_post_accumulate_grad_hook(step)
        self._owners = owners

    def _step(self, weight: Tensor) -> None:
        if weight.grad is None or isinstance(weight.grad, _SpentGradient):
            return  # Autograd runs the hook for an absent gradient too.
        _, optimizer, group = self._owners[id(weight)]
        twin = self._twins[optimizer]
        twin.state = optimizer.state  # load_state_dict() replaces it.
        _step_one(twin, group, weight)
        # Fused optimizers leave the version alone, and a reader of the old values must know.
        torch.autograd.graph.increment_version(weight)
        weight.grad = _SpentGradient(weight)

    def _clear_marks(self) -> None:
        for weight, _, _ in self._owners.values():
            if isinstance(weight.grad, _SpentGradient):
                weight.grad = None

    def _before_step(
        self, optimizer: optim.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
        self._clear_marks()
        closure = args[1] if len(args) > 1 else kwargs.get("closure")
        if closure is None:
            return None

        def closure_then_clear() -> Any:
            loss = closure()
            self._clear_marks()
            return loss

        if len(args) > 1:
            return (optimizer, closure_then_clear, *args[2:]), kwargs
        return args, {**kwargs, "closure": closure_then_clear}
