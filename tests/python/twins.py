"""Trains a model plain and wrapped, side by side, and compares everything that training leaves."""

import copy

import torch
from torch.utils._pytree import tree_leaves

from lowtide import ORTModule

# Recomputes whatever can be recomputed.
EVERYTHING = {"version": 1, "rules": [{"action": "recompute", "module": "*"}]}


def assert_same(actual, expected, what="", exact=True):
    """Bit for bit on a CPU, if `exact`. On a GPU, eager does not always repeat its own bits."""
    actual, expected = tree_leaves(actual), tree_leaves(expected)
    assert len(actual) == len(expected), what
    for index, (a, b) in enumerate(zip(actual, expected, strict=True)):
        if not isinstance(b, torch.Tensor):
            assert a == b if b is not None else a is None, f"{what} {index}"
            continue
        assert isinstance(a, torch.Tensor), f"{what} {index} is {a}"
        assert a.requires_grad == b.requires_grad, f"{what} {index}"
        low = b.element_size() < 4 or torch.is_autocast_enabled("cuda")
        rounds = (b.is_cuda or not exact) and b.is_floating_point()
        tolerance = (2e-2 if low else 1e-4) if rounds else 0
        torch.testing.assert_close(
            a,
            b,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda m, i=index: f"{what} {i}: {m}",
        )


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
        for name, expected in states[0].items():
            assert_same(states[1][name], expected, name, self.exact)
        return states[1]["result"]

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
