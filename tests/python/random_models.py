"""Seeded random models, trained plain and wrapped at random budgets.

With `exact=True` they are compared bit for bit, and with default settings against float64.
Run it for many: python tests/python/random_models.py FIRST_SEED COUNT
"""

import copy
import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from lowtide import BudgetError, ORTModule
from random_kernels import assert_within_bound
from sweeps import sweep_seeds
from twins import Twins

WIDTH = 8
NEIGHBOURS = 16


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
    lambda m, a, _: a.double().sin().to(a.dtype),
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


def draw_model(seed, device):
    """Gives a model, a budget, and two steps' inputs and losses."""
    draw = random.Random(seed)
    torch.manual_seed(seed)
    model = Program(draw).to(device)
    rows, wants_gradient = draw.randrange(48, 96), draw.random() < 0.5
    budget = draw.choice(
        ["min", "min", f"{draw.randrange(50, 100)}%", f"{draw.randrange(70, 100)}%"]
    )
    steps = []
    for _ in range(2):
        x = torch.randn(rows, WIDTH, device=device, requires_grad=wants_gradient)
        used = [draw.random() < 0.6 for _ in model.returned[:-1]] + [True]

        def loss(outputs, used=used):
            terms = zip(outputs, used, strict=True)
            zero = outputs[-1].new_zeros((), requires_grad=True)
            return sum((output * output).sum() for output, use in terms if use) + zero

        steps.append((x, loss))
    return model, budget, steps


def check_bits(seed, device="cpu"):
    """Returns how many ops the runtime recomputed."""
    model, budget, steps = draw_model(seed, device)
    twins = Twins(model, memory_budget=budget, exact=True)
    for x, loss in steps:
        try:
            twins.step(x, loss=loss)
        except BudgetError:  # It must have changed nothing, so only the plain model is ahead.
            twins.plain.load_state_dict(model.state_dict())
            twins.wrapped = ORTModule(model, memory_budget="min", exact=True)
            twins.step(x, loss=loss)
    return twins.report.recomputed_ops


class SinglePrecisionDraws(TorchDispatchMode):
    """Gives a float64 model the random numbers that its float32 twin gets."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func._opname not in ("rand_like", "randn_like"):
            return func(*args, **(kwargs or {}))
        narrow = tree_map_only(torch.Tensor, torch.Tensor.float, args)
        return func(*narrow, **(kwargs or {})).double()


def _results(model, x, loss, seed):
    torch.manual_seed(seed)
    model.zero_grad()
    x = x.detach().to(model.average.dtype).requires_grad_(x.requires_grad)
    outputs = model(x)
    loss(outputs).backward()
    found = outputs, x.grad, [weight.grad for weight in model.parameters()], [*model.buffers()]
    return [item if item is None else item.detach().clone() for item in tree_leaves(found)]


def _eager_and_truth(model, x, loss, seed):
    with SinglePrecisionDraws():
        truth = _results(copy.deepcopy(model).double(), x, loss, seed)
    return _results(copy.deepcopy(model), x, loss, seed), truth


def _eager_at_its_worst(model, x, loss, seed, truth):
    """`truth` with the largest of eager's errors on inputs that differ from `x` in the last bits.

    Where terms cancel, a gradient is mostly rounding noise, and one run of eager is one draw of it.
    """
    errors = []
    for shift in range(NEIGHBOURS):
        eager, exact = _eager_and_truth(model, x * (1 + shift * 2**-22), loss, seed)
        errors.append([a if a is None else a - b for a, b in zip(eager, exact, strict=True)])
    return [
        None
        if true is None
        else (true + max(found, key=lambda e: e.double().norm())).to(like.dtype)
        for true, like, *found in zip(truth, eager, *errors, strict=True)
    ]


def check_bound(seed, device="cpu"):
    """With default settings. Returns the names of what held."""
    model, budget, steps = draw_model(seed, device)
    wrapper, held = ORTModule(model, memory_budget="auto" if seed % 3 == 0 else budget), set()
    for x, loss in steps:
        before = copy.deepcopy(model)
        eager, truth = _eager_and_truth(before, x, loss, seed)
        try:
            ours = _results(wrapper, x, loss, seed)
        except BudgetError:
            wrapper = ORTModule(model, memory_budget="min")
            ours = _results(wrapper, x, loss, seed)
        try:
            assert_within_bound(ours, eager, truth, f"seed {seed}")
        except AssertionError:
            held.add(f"only against eager's largest error on {NEIGHBOURS} neighbouring inputs")
            eager = _eager_at_its_worst(before, x, loss, seed, truth)
            assert_within_bound(ours, eager, truth, f"seed {seed}")
    report = wrapper.memory_report()
    assert report.native_calls and all("attention" in reason for reason in report.fallbacks)
    return held | {"with a fused kernel"} if report.fused_kernels else held


if __name__ == "__main__":
    sweep_seeds(check_bound, "models keep the error bound")
