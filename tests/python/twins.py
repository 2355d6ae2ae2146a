"""Trains a model plain and wrapped, side by side, and compares everything that training leaves."""

import copy
import re

import torch
from _lowtide_testing import graph_text as _graph_text
from torch.utils._pytree import tree_leaves

import simulator
from lowtide import ORTModule
from lowtide._runtime.cublas import prepare_workspaces

# Recomputes whatever can be recomputed.
EVERYTHING = {"version": 1, "rules": [{"action": "recompute", "module": "*"}]}
# On a real GPU these kernels add in no fixed order, so that eager does not repeat its own bits.
_UNORDERED = re.compile(
    r"(attention|convolution|pool|upsample|embedding|sampler|pad\dd)\w*_backward|nll_loss2d"
    r"|index_add|index_put|scatter_(add|reduce)|cumsum|lowtide\.python"
)
# Of a 16-bit tensor's error, as a share of its norm. bfloat16 rounds each element by up to 0.4%.
_RELATIVE_16_BIT = 2e-2


def graph_text(wrapper):
    """The graph that its latest call ran."""
    return _graph_text(wrapper._lowtide_engine._root.whole.latest)


def product_bytes(device):
    """The workspace that each matrix product takes, which dwarfs the tensors of a small test."""
    return prepare_workspaces([torch.empty(0, device=device)]).passing


def assert_same(actual, expected, what="", exact=True):
    """Bit for bit, if `exact`."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), what
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == b if b is not None else a is None, f"{what} {index}"
            continue
        assert isinstance(a, torch.Tensor), f"{what} {index} is {a}"
        assert a.requires_grad == b.requires_grad, f"{what} {index}"
        rounds = not exact and b.is_floating_point()
        if rounds and (b.element_size() < 4 or torch.is_autocast_enabled(b.device.type)):
            _assert_near(a.detach(), b.detach(), f"{what} {index}")
            continue
        tolerance = 1e-4 if rounds else 0
        torch.testing.assert_close(
            a,
            b,
            rtol=tolerance,
            atol=max(tolerance, _rounding_of_largest(b)) if rounds else 0,
            equal_nan=True,
            msg=lambda m, i=index: f"{what} {i}: {m}",
        )


def largest_finite(tensor):
    sizes = tensor.detach().to_dense().abs().nan_to_num(0, 0, 0)
    return sizes.max().item() if sizes.numel() else 0


def _rounding_of_largest(tensor):
    """A small element may be a sum of terms of the largest one's size, and has their error."""
    return 4 * torch.finfo(tensor.dtype).eps * largest_finite(tensor)


def _assert_near(actual, expected, what):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    finite = expected.isfinite()
    torch.testing.assert_close(actual[~finite], expected[~finite], equal_nan=True, msg=what)
    actual, expected = actual[finite].double(), expected[finite].double()
    error, norm = (actual - expected).norm().item(), expected.norm().item()
    assert error <= _RELATIVE_16_BIT * norm, f"{what}: an error of {error} in a norm of {norm}"


def total_loss(output):
    if hasattr(output, "loss"):
        return output.loss
    tensors = [t for t in tree_leaves(output) if isinstance(t, torch.Tensor) and t.requires_grad]
    return sum((t.float() * t.float()).mean() for t in tensors)


class Twins:
    def __init__(self, model, whole=True, exact=True, **options):
        self.whole = whole  # All of the model must run as one graph.
        self.exact = exact
        self.plain = copy.deepcopy(model)
        self.wrapped = ORTModule(model, exact=exact, **options)
        self._seed = 0

    def both(self, action):
        """Runs `action(model)` on each from one random state, and compares all that it left."""
        self._seed += 1
        states = []
        for model in (self.plain, self.wrapped):
            torch.manual_seed(self._seed)
            result = action(model)
            device = next(model.parameters()).device
            states.append(
                {
                    "result": result,
                    "next random numbers": [torch.rand(2), torch.rand(2, device=device)],
                    **{f"gradient of {n}": p.grad for n, p in model.named_parameters()},
                    **dict(model.state_dict()),
                }
            )
        assert states[0].keys() == states[1].keys()
        exact = self.exact and self._eager_repeats(device)
        for name, expected in states[0].items():
            assert_same(states[1][name], expected, name, exact)
        return states[1]["result"]

    def _eager_repeats(self, device):
        if device.type == "cpu" or simulator.IS_ACTIVE:
            return True
        is_one_graph = self.wrapped._lowtide_engine._root.whole.latest and not self.report.fallbacks
        return is_one_graph and not _UNORDERED.search(graph_text(self.wrapped))

    def step(self, *args, loss=total_loss, **kwargs):
        """One forward and backward from no gradients, which the runtime must run."""

        def action(model):
            model.zero_grad()
            inputs = copy.deepcopy((args, kwargs))
            output = model(*inputs[0], **inputs[1])
            loss(output).backward()
            given = [t for t in tree_leaves(inputs) if isinstance(t, torch.Tensor)]
            return output, given, [t.grad for t in given]

        before = self.report.native_calls
        output = self.both(action)[0]
        self.assert_native(before + 1)
        return output

    @property
    def report(self):
        return self.wrapped.memory_report()

    def assert_native(self, calls):
        report = self.report
        assert not (self.whole and report.fallbacks), report.fallbacks
        assert report.native_calls == calls


class Net(torch.nn.Module):
    """A model from a function of (self, inputs...) and its layers."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if isinstance(member, torch.Tensor) and not isinstance(member, torch.nn.Parameter):
                self.register_buffer(name, member)
            else:
                setattr(self, name, member)

    def forward(self, *args, **kwargs):
        return self.body(self, *args, **kwargs)


def mlp(layers=3, width=16, dropout=0.1):
    nn = torch.nn
    blocks = [
        nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Dropout(dropout),
            nn.Linear(2 * width, width),
        )
        for _ in range(layers)
    ]
    return nn.Sequential(*blocks)
