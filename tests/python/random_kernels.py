"""Random chains of fusable ops, on tensors of random shapes, strides and types."""

import random
import sys

import torch
from torch.nn import functional

from lowtide import ORTModule
from twins import Net

SIZES = [1, 2, 3, 8, 16, 17, 40, 64]
DTYPES = [torch.float32, torch.float32, torch.bfloat16, torch.float16, torch.float64]


def rotate(x):
    low, high = x.tensor_split([x.size(-1) // 2], -1)
    return torch.cat([-high, low], -1)


def rms_norm(m, x, y):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return m.row * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 0.1)).to(x.dtype)


def batch_norm(m, x, y):
    if x.numel() < 8 * x.size(1):
        return x
    return functional.batch_norm(x, m.mean, m.variance, m.channel, m.channel, True, eps=0.1)


def gate(m, x, y):
    a, b = torch.cat([x, y], -1).tanh().chunk(2, -1)
    return functional.silu(a) * b


# Each is smooth, or has its kinks where an input does: a gradient that rounding may flip has no
# error bound.
STEPS = [
    lambda m, x, y: x + y,
    lambda m, x, y: torch.sub(x, y, alpha=0.5),
    lambda m, x, y: x * y,
    lambda m, x, y: x / (y * y + 1),
    lambda m, x, y: x * m.row + m.row,
    lambda m, x, y: 1 - x * m.scalar,
    lambda m, x, y: x.tanh(),
    lambda m, x, y: x.sigmoid(),
    lambda m, x, y: x.sin() + x.cos(),
    lambda m, x, y: (x * x + 1).log() + (-x * x).exp() + (x * x).log1p(),
    lambda m, x, y: (x * x + 0.5).sqrt() + (x * x + 1).pow(-0.7),
    lambda m, x, y: functional.silu(x),
    lambda m, x, y: functional.gelu(x),
    lambda m, x, y: functional.gelu(x, approximate="tanh"),
    lambda m, x, y: x * y.relu() + y.clamp(-0.5, 0.5) + y.abs(),
    lambda m, x, y: torch.where(y > 0, x, 0.25 * x).masked_fill(y < -1, 2),
    lambda m, x, y: (x * 2).add_(y).mul_(0.5),
    lambda m, x, y: x.softmax(-1),
    lambda m, x, y: x.softmax(1) * y,
    lambda m, x, y: x.log_softmax(-1) / 4,
    lambda m, x, y: x - x.mean(0, keepdim=True) + y.amax(-1, keepdim=True),
    lambda m, x, y: x + (x * y).sum((0, *range(2, x.dim())), keepdim=True) / x[:, 0].numel(),
    lambda m, x, y: functional.layer_norm(x, x.shape[-1:], m.row, m.row, eps=0.1),
    lambda m, x, y: x * y + rotate(x) * m.row,
    lambda m, x, y: (x * 0.5).transpose(0, -1).contiguous().tanh().transpose(0, -1),
    lambda m, x, y: (x + 1).reshape(-1, x.size(-1)).sigmoid().view(x.shape),
    lambda m, x, y: x + (x * y)[..., :1] + (x * y).select(0, -1),
    rms_norm,
    batch_norm,
    gate,
]


def strided(rng, shape, dtype, device):
    """Values that every type holds exactly, in a random layout."""
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    step, margin = rng.choice([(1, 0), (1, 0), (1, 1), (2, 0)])
    padded = [shape[d] for d in order]
    padded[-1] = padded[-1] * step + margin
    base = torch.randn(padded, device=device).bfloat16().to(dtype)[..., margin::step]
    return base.permute([list(order).index(d) for d in range(len(shape))])


def build(seed, dtype, device):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(2, 4))]
    if rng.random() < 0.2:  # Longer than a tile, or than a row that stays resident.
        shape = [rng.choice([2, 9]), rng.choice([1500, 4104, 9001])]
    while torch.Size(shape).numel() > 100_000:
        shape[shape.index(max(shape))] //= 4
    steps = rng.choices(STEPS, k=rng.randint(2, 5))
    labelled = rng.random() < 0.25
    labels = torch.randint(-1, shape[-1], [torch.Size(shape[:-1]).numel()], device=device)

    def body(m, x, y):
        for step in steps:
            x = step(m, x, y)
        if labelled:
            flat = x.reshape(-1, shape[-1])
            return functional.cross_entropy(flat, labels, ignore_index=-1, reduction="none")
        return x

    def weight(*size):
        return torch.nn.Parameter(torch.randn(size).bfloat16().float())

    statistics = {"mean": torch.zeros(shape[1]), "variance": torch.ones(shape[1])}
    model = Net(
        body, row=weight(shape[-1]), channel=weight(shape[1]), scalar=weight(), **statistics
    )
    inputs = [strided(rng, shape, dtype, device).requires_grad_() for _ in range(2)]
    return model.to(device, dtype), inputs


def run(seed, dtype, device, wrap=lambda model: model):
    model, inputs = build(seed, dtype, device)
    wrapped = wrap(model)
    output = wrapped(*inputs)
    output.backward(torch.randn(output.shape).bfloat16().to(output))
    gradients = [tensor.grad for tensor in (*inputs, *model.parameters())]
    return [output, *gradients, *model.buffers()], wrapped


def assert_within_bound(actual, eager, exact, what):
    """At most 1.5 times eager's error, plus 4 units of rounding times the norm."""
    for index, (a, b, truth) in enumerate(zip(actual, eager, exact, strict=True)):
        assert (a is None) == (b is None), f"{what}: tensor {index}"
        if a is None:
            continue
        assert (a.dtype, a.shape) == (b.dtype, b.shape), f"{what}: tensor {index}"
        if not a.is_floating_point():
            assert torch.equal(a, b), f"{what}: tensor {index}"
            continue
        error, own = ((t.double() - truth).norm().item() for t in (a, b))
        if a.dtype == torch.float64:  # Eager is the reference itself.
            assert error <= 1e-11 * (1 + truth.norm()), f"{what}: tensor {index}"
            continue
        bound = 1.5 * own + 4 * torch.finfo(a.dtype).eps * truth.norm().item()
        assert error <= bound, f"{what}: tensor {index} is off by {error}, past {bound}"


def check(seed, device="cpu"):
    """Returns the number of fused kernels."""
    dtype = random.Random(seed).choice(DTYPES)
    exact, _ = run(seed, torch.float64, device)
    eager, _ = run(seed, dtype, device)
    actual, wrapped = run(seed, dtype, device, ORTModule)
    report = wrapped.memory_report()
    assert report.native_calls == 1 and not report.fallbacks, (seed, report.fallbacks)
    assert_within_bound(actual, eager, exact, f"seed {seed}")
    return report.fused_kernels


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:3])
    failures = 0
    for seed in range(first, first + count):
        try:
            check(seed, "cuda" if torch.cuda.is_available() else "cpu")
        except AssertionError as error:
            failures += 1
            print(error, flush=True)
    print(f"{count - failures} of {count} keep the bound")
    sys.exit(bool(failures))
