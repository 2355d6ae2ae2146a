"""The ways in which tools of this kind have failed their users are tried in one harness."""

import torch
from torch import nn

from twins import Net, Twins

WIDTH, ROWS = 16, 256


def linear():
    return nn.Linear(WIDTH, WIDTH)


def block():
    return nn.Sequential(linear(), nn.GELU(), linear(), nn.Tanh())


def stack(count=3):
    return nn.Sequential(*[block() for _ in range(count)])


def around(body, **members):
    """A model with `body` between two blocks, so that there is always something to recompute."""
    return Net(
        lambda m, x, *a, **k: m.last(body(m, m.first(x), *a, **k)),
        first=stack(2),
        last=stack(2),
        **members,
    )


class Scenario:
    def __init__(self, budget, exact, device):
        self.budget, self.exact, self.device = budget, exact, device
        self._made = []

    def twins(self, model, whole=True):
        """Unless `whole` is off, all of the model must run as one graph."""
        twins = Twins(model.to(self.device), whole, self.exact, memory_budget=self.budget)
        self._made.append(twins)
        return twins

    def data(self, rows=ROWS, **options):
        return torch.randn(rows, WIDTH, device=self.device, **options)

    def train(self, model, whole=True, steps=3):
        twins = self.twins(model, whole)
        for _ in range(steps):
            twins.step(self.data())
        return twins

    def repeat(self, twins, action, steps=3):
        """`action(model, x)` on new data each time, from no gradients."""
        for _ in range(steps):
            x = self.data()
            twins.both(lambda model, x=x: (model.zero_grad(), action(model, x.clone()))[1])

    def check(self):
        assert self._made
        for twins in self._made:
            report = twins.report
            assert report.native_calls > 0
            assert not (twins.whole and report.fallbacks), report.fallbacks
            assert self.budget != "min" or report.recomputed_ops > 0
