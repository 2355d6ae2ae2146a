"""Each function of PyTorch's that Lowtide replaces is still the one that PyTorch calls."""

import contextlib
import functools
import logging

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowtide import ORTModule
from lowtide._torch import patches

LOGGER = logging.getLogger(__name__)
TABLE = {"scale": 2.0}


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return 2 * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient


@functools.cache
def cached_scale():
    return 3.0


def halve(x):
    return x / 2


def remember(model, x):
    model.seen = 2
    return x * model.seen


def keep_generator(model, x):
    model.rest = (x * n for n in (1, 2))
    return x


def func_grad(model, x):
    torch._dynamo.graph_break()
    return x * eval("torch.func.grad(torch.sum)(x.detach())")


def plain(model, x):
    return x


CODE = {
    "build_variable": plain,
    "wrap_value": plain,
    "make_fake": plain,
    "create_node": plain,
    "note_size": plain,
    "guard_identity": plain,
    "create_guard": plain,
    "call_module": plain,
    "load_name": plain,
    "change_object": remember,
    "store_attribute": remember,
    "load_attribute": remember,
    "return_generator": keep_generator,
    "read_set": lambda model, x: x * sum(n for n in {1, x.size(0)}),
    "look_up_key": lambda model, x: x * TABLE["scale"],
    "call_function": lambda model, x: halve(x),
    "call_method": lambda model, x: model.negate(x),
    "call_torch": lambda model, x: torch.sin(x),
    "call_builtin": lambda model, x: x * len(range(3)),
    "call_cached": lambda model, x: x * cached_scale(),
    "call_logger": lambda model, x: LOGGER.debug("running") or x,
    "call_print": lambda model, x: print("running") or x,
    "call_checkpoint": lambda model, x: checkpoint(halve, x, use_reentrant=False),
    "apply_autograd_function": lambda model, x: Double.apply(x),
    "branch": lambda model, x: x if x.sum() > 0 else -x,
    "disable_pack_hooks": func_grad,
    "apply_function": plain,
}


class Model(nn.Module):
    def __init__(self, code):
        super().__init__()
        self.linear, self.code = nn.Linear(4, 4), code

    def negate(self, x):
        return -x

    def forward(self, x):
        return self.code(self, self.linear(x)).sum()


@pytest.mark.parametrize("name", [*patches.FUNCTIONS, *patches.INSTRUCTIONS])
def test_pytorch_calls_the_replacement(name, monkeypatch):
    if len(patches.FUNCTIONS.get(name, (None, None))) == 1:
        pytest.skip("this release needs no such patch")
    reached = []
    install = patches.patched

    def counting(replacement):
        return lambda *args, **kwargs: reached.append(name) or replacement(*args, **kwargs)

    @contextlib.contextmanager
    def watched(replacements):
        with install({k: counting(r) if k == name else r for k, r in replacements.items()}):
            yield

    users = "_capture.dynamo.intercepts", "_capture.dynamo.translator", "_segments.tape"
    for user in (*users, "_python_ops.row_chunks.chunker"):
        monkeypatch.setattr(f"lowtide.{user}.patched", watched)
    wrapper = ORTModule(Model(CODE[name]), memory_budget="min")
    forward = wrapper.forward
    wrapper.forward = lambda x: Double.apply(forward(x))
    wrapper(torch.randn(2, 4)).backward()
    assert reached


def test_the_originals_are_back_after_a_capture():
    def members():
        return [
            getattr(owner, name) for owner, *names in patches.FUNCTIONS.values() for name in names
        ]

    before = members()
    wrapper = ORTModule(Model(plain))
    wrapper(torch.randn(2, 4)).backward()
    assert wrapper.memory_report().native_calls == 1
    assert members() == before
