"""Measures the bandwidth of fused kernels, as a share of that of a copy.

A pass is credited only with the large tensors that any kernel for it must read and write.
"""

import statistics
import sys
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

import measure
import reporting
from lowtide import ORTModule

WIDTH = 4096
MIN_GPU_SHARE = 0.8
# In a row. A GPU's queue hides the host's time in all but the first.
CALLS = {"cpu": 4, "cuda": 32}


# Kernels recompute from activations, but not from arguments or weights, which the caller may change
# before backward. This op passes those off as activations, and moves no bytes.
torch.library.define("bandwidth::activation", "(Tensor x) -> Tensor")
torch.library.impl("bandwidth::activation", "default", lambda x: x.detach())
torch.library.register_fake("bandwidth::activation", lambda x: torch.empty_like(x))
torch.library.register_autograd("bandwidth::activation", lambda _, gradient: gradient)


class Case(NamedTuple):
    body: Callable[[Tensor, Tensor, Tensor], Tensor]  # Of two large tensors, and a weight.
    forward_tensors: int
    backward_tensors: int
    width: int = WIDTH


def rms_norm(x: Tensor, _: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def cross_entropy(x: Tensor, *_: Tensor) -> Tensor:
    labels = torch.arange(len(x), device=x.device)
    return functional.cross_entropy(x.float(), labels)


CASES = {
    "RMS norm": Case(rms_norm, 2, 3),
    "layer norm, ReLU": Case(lambda x, _, w: functional.layer_norm(x, [WIDTH], w).relu(), 2, 4),
    "SwiGLU": Case(lambda x, y, _: functional.silu(x) * y, 3, 5),
    "bias, GELU": Case(lambda x, _, w: functional.gelu(x + w, approximate="tanh"), 2, 3),
    "scale, softmax": Case(lambda x, *_: (x * 0.125).softmax(-1), 2, 3),
    "cross-entropy, 50,257": Case(cross_entropy, 1, 2, width=50257),
    "cross-entropy, 128,256": Case(cross_entropy, 1, 2, width=128256),
}


class Layer(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.body = case.body
        self.weight = nn.Parameter(torch.ones(WIDTH))

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        return self.body(*(torch.ops.bandwidth.activation(t) for t in (x, y, self.weight)))


def seconds_of(work: Callable[[], object], device: torch.device) -> float:
    def calls() -> None:
        for _ in range(CALLS[device.type]):
            work()

    return measure.timed(device, calls)


def share_of_copy(work: Callable[[], object], tensors: int, like: Tensor, rounds: int) -> float:
    work()
    return statistics.median(
        tensors / 2 * seconds_of(like.detach().clone, like.device) / seconds_of(work, like.device)
        for _ in range(rounds)
    )


def main() -> int:
    options = reporting.start(reporting.make_parser(__doc__))
    elements, dtype = (1 << 28, torch.bfloat16) if options.full else (1 << 24, torch.float32)
    table = [[f"{elements * dtype.itemsize // measure.MIB} MiB tensors", "forward", "backward"]]
    shares, reports = [], []
    for name, case in CASES.items():
        shape = (elements // case.width, case.width)
        x, y = (
            torch.randn(shape, dtype=dtype, device=options.device, requires_grad=True)
            for _ in range(2)
        )
        layer = ORTModule(Layer(case).to(x))
        forward = partial(layer, x, y)
        output = forward()
        backward = partial(
            torch.autograd.grad,
            output,
            [x, y, layer.weight],
            torch.randn_like(output),
            retain_graph=True,
            allow_unused=True,
        )
        passes = [(forward, case.forward_tensors), (backward, case.backward_tensors)]
        shares += [share_of_copy(work, count, x, options.rounds) for work, count in passes]
        table.append([name, *(f"{share:.2f}" for share in shares[-2:])])
        reports.append(layer.memory_report())
    reporting.print_table(table)
    verdicts = reporting.Verdicts()
    verdicts.add_ran_natively(reports)
    verdicts.add(all(report.fused_kernels >= 2 for report in reports), "both passes are fused")
    if options.full:
        verdicts.add(min(shares) >= MIN_GPU_SHARE, f"each reaches {MIN_GPU_SHARE:.0%} of a copy")
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
