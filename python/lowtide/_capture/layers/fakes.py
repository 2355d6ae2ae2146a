"""What decides the ops that a layer runs: its operands' metadata, and PyTorch's switches."""

from __future__ import annotations

from typing import Any

import torch

from lowtide._capture.joint.symbols import SYMBOLIC
from lowtide._state import Precision
from lowtide._subclasses import is_wrapper
from lowtide._torch.dispatch import attention_switches, without_dispatch
from lowtide._torch.fake import FakeTensor, active_fake_mode, in_kernel_invocation_manager


def switches() -> tuple[Any, ...]:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        Precision.current(),
        attention_switches(),
    )


def _number(number: Any) -> Any:
    return number.node.expr if isinstance(number, SYMBOLIC) else number


def metadata(fake: Any) -> Any:
    if not isinstance(fake, torch.Tensor):
        return type(fake), _number(fake) if isinstance(fake, SYMBOLIC) else repr(fake)
    return (
        type(fake),
        fake.dtype,
        getattr(fake, "fake_device", None) or fake.device,  # The first is far quicker.
        *map(_number, (*fake.shape, *fake.stride(), fake.storage_offset())),
        fake.requires_grad,
        fake.is_leaf,
        fake.is_conj(),
        fake.is_neg(),
    )


def is_ordinary(fake: Any) -> bool:
    """`like` gives a tensor that no op can tell from it."""
    return (
        isinstance(fake, FakeTensor)
        and not is_wrapper(fake)
        and fake.layout == torch.strided
        and not (fake.is_conj() or fake.is_neg() or fake.is_inference())
        and fake.constant is None
        and fake.item_memo is None
    )


def storage_of(fake: torch.Tensor) -> int:
    return int(fake.untyped_storage()._cdata)


def empty(shape: Any, strides: Any, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """What `torch.empty_strided` gives under the fake mode, without the cost of its dispatch."""
    mode: Any = active_fake_mode()
    with in_kernel_invocation_manager(mode):
        plain = torch.empty_strided(shape, strides, dtype=dtype, device="meta")
    return FakeTensor(mode, plain, device)


def token() -> torch.Tensor:
    """Only its place in autograd's graph matters."""
    with without_dispatch():
        return torch.empty((), device="cpu")


def like(fake: Any) -> torch.Tensor:
    """On a storage of its own, and with no history."""
    offset = fake.storage_offset()
    if _number(offset) == 0:
        return empty(fake.shape, fake.stride(), fake.dtype, fake.fake_device)
    count = fake.untyped_storage().nbytes() // fake.element_size()
    whole = empty([count], [1], fake.dtype, fake.fake_device)
    return whole.as_strided(fake.shape, fake.stride(), offset).detach()


def like_with_history(fake: torch.Tensor) -> torch.Tensor:
    """If `fake` requires a gradient, so does this one, and it is a leaf only if `fake` is."""
    if not fake.requires_grad or fake.is_leaf:
        return like(fake).requires_grad_(fake.requires_grad)
    with torch.enable_grad():
        made: torch.Tensor = _Made.apply(token().requires_grad_(), [fake])
    return made


class _Made(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: torch.Tensor, fakes: list[torch.Tensor]) -> torch.Tensor:
        ctx.set_materialize_grads(False)
        return like(fakes[0])

    @staticmethod
    def backward(ctx: Any, _: Any) -> tuple[None, None]:
        return None, None
