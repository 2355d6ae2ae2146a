"""Seeded random programs, trained plain and wrapped at random budgets, and compared bit for bit.

Run it for many: python tests/python/random_models.py FIRST_SEED COUNT
"""

import random
import sys

import torch
import torch.nn.functional as F
from torch import nn

from lowtide import BudgetError, ORTModule
from twins import Twins

WIDTH = 8


def assign_slice(m, a, b):
    a = a * 1.5
    a[:, 2:5] = b[:, :3]
    return a


def write_through_view(m, a, b):
    base = a + b
    view = base.t()[1:4]
    base.mul_(0.5)
    view.add_(1)
    return base + view.sum()


def moving_average(m, a, _):
    result = (a + m.average).tanh()
    m.average.mul_(0.9).add_(a.detach().mean(0), alpha=0.1)
    return result


class Squash(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        out = x.tanh() * torch.rand_like(x)
        ctx.save_for_backward(x, out)
        return out

    @staticmethod
    def backward(ctx, gradient):
        x, out = ctx.saved_tensors
        return gradient * (out - x.cos())


# Each takes the model and two earlier values of the sizes (rows, WIDTH), and gives another.
STEPS = [
    lambda m, a, _: m.layers[0](a),
    lambda m, a, _: m.layers[1](a),
    lambda m, a, _: m.layers[2](a),
    lambda m, a, _: a @ m.layers[0].weight,
    lambda m, a, _: F.gelu(a),
    lambda m, a, _: a.sigmoid(),
    lambda m, a, _: a.softmax(-1),
    lambda m, a, _: m.layer_norm(a),
    lambda m, a, _: m.batch_norm(a),
    lambda m, a, _: F.dropout(a, 0.3),
    lambda m, a, _: a + torch.randn_like(a),
    lambda m, a, _: F.rrelu(a, training=True),
    lambda m, a, _: F.selu(a - 1, inplace=True),
    lambda m, a, _: a.t().contiguous().t(),
    lambda m, a, _: a.view_as(a),
    lambda m, a, _: a[:1].expand_as(a),
    lambda m, a, _: a.flip(1).cumsum(0).tanh(),
    lambda m, a, _: a.sort(-1).values,
    lambda m, a, _: a.double().sin().float(),
    lambda m, a, _: Squash.apply(a.contiguous()),
    lambda m, a, b: a + b,
    lambda m, a, b: a * b,
    lambda m, a, b: a * b.detach(),
    lambda m, a, b: (a * 2).add_(b).relu_(),
    lambda m, a, b: torch.where(b > 0, a, b),
    lambda m, a, b: torch.cat([a.chunk(2, 1)[1], b[:, ::2]], 1),
    lambda m, a, b: (a @ b.t()).softmax(-1) @ b,
    assign_slice,
    write_through_view,
    moving_average,
]


class Program(nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        if draw.random() < 0.3:
            self.layers[1].weight = self.layers[2].weight
        self.layers[0].requires_grad_(draw.random() < 0.8)
        self.layer_norm, self.batch_norm = nn.LayerNorm(WIDTH), nn.BatchNorm1d(WIDTH)
        self.register_buffer("average", torch.zeros(WIDTH))
        count = draw.randrange(4, 16)
        self.steps = [
            (
                draw.randrange(len(STEPS)),
                max(0, n - draw.choice([0, 0, 0, 1, 2])),
                draw.randint(0, n),
            )
            for n in range(count)
        ]
        self.returned = sorted({count, *draw.choices(range(count), k=draw.randrange(3))})

    def forward(self, x):
        values = [self.layers[1](x)]
        for step, a, b in self.steps:
            values.append(STEPS[step](self, values[a], values[b]))
        return [values[index] for index in self.returned]


def check(seed, device="cpu"):
    """Returns how many ops the runtime recomputed."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = Program(draw).to(device)
    rows, wants_gradient = draw.randrange(48, 96), draw.random() < 0.5
    budget = draw.choice(
        ["min", "min", f"{draw.randrange(50, 100)}%", f"{draw.randrange(70, 100)}%"]
    )
    twins = Twins(model, memory_budget=budget, exact=True)
    for _ in range(2):
        x = torch.randn(rows, WIDTH, device=device, requires_grad=wants_gradient)
        used = [draw.random() < 0.6 for _ in model.returned[:-1]] + [True]

        def loss(outputs, used=used):
            terms = zip(outputs, used, strict=True)
            return sum((output * output).sum() for output, use in terms if use) + outputs[
                -1
            ].new_zeros((), requires_grad=True)

        try:
            twins.step(x, loss=loss)
        except BudgetError:  # It must have changed nothing, so only the plain model is ahead.
            twins.plain.load_state_dict(model.state_dict())
            twins.wrapped = ORTModule(model, memory_budget="min", exact=True)
            twins.step(x, loss=loss)
    return twins.report.recomputed_ops


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    failed, recomputing = [], 0
    for seed in range(first, first + count):
        try:
            recomputing += check(seed) > 0
        except Exception as error:
            failed.append(seed)
            print(
                f"seed {seed}: {type(error).__name__}: {' '.join(str(error).split())[:300]}",
                flush=True,
            )
    print(
        f"{count - len(failed)} of {count} models match eager; {recomputing} recomputed something"
    )
    sys.exit(bool(failed))
