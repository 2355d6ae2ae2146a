"""Trains small models of many architectures at "auto" and "min", and compares them with eager."""

import copy
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import architecture_zoo
import reporting
from lowtide import ORTModule

MIN_WHOLE_GRAPHS = 22
STEPS = 2


def loss_of(output: Any) -> Tensor:
    loss = getattr(output, "loss", None)
    if isinstance(loss, Tensor):
        return loss
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first.square().mean()


def train(module: nn.Module, batch: Callable[[], dict[str, Any]]) -> list[Tensor | None]:
    """What the steps leave behind: gradients, buffers and the random stream."""
    for step in range(STEPS):
        torch.manual_seed(step)
        module.zero_grad()
        loss_of(module(**batch())).backward()
    return [*(weight.grad for weight in module.parameters()), *module.buffers(), torch.rand(1)]


def largest_difference(actual: list[Tensor | None], expected: list[Tensor | None]) -> float:
    """Relative to the largest element of each tensor."""
    largest = 0.0
    for a, b in zip(actual, expected, strict=True):
        if a is None or b is None:
            largest = largest if a is b else torch.inf
        elif b.numel() and not torch.equal(a, b):
            gap = (a.double() - b.double()).abs().max() / b.abs().max().clamp(min=1e-4)
            largest = max(largest, float(gap.nan_to_num(torch.inf)))
    return largest


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.add_argument("--exact", action="store_true", help="demand eager's bits on a CPU")
    options = reporting.start(parser, list(architecture_zoo.ARCHITECTURES))
    table = [["architecture", "kind", "runs as", 'peak at "min"', "difference from eager"]]
    differences, whole = [], 0
    for name in options.names:
        kind, build = architecture_zoo.ARCHITECTURES[name]
        torch.manual_seed(0)
        with torch.device(options.device):
            model, make_batch = build()

        def batch(make_batch: Any = make_batch) -> Any:
            with torch.device(options.device):
                return make_batch()

        expected = train(copy.deepcopy(model.train()), batch)
        wrappers = [
            ORTModule(copy.deepcopy(model), memory_budget=b, exact=options.exact)
            for b in ("auto", "min")
        ]
        differences.append(max(largest_difference(train(w, batch), expected) for w in wrappers))
        auto, tight = (wrapper.memory_report() for wrapper in wrappers)
        is_whole = all(not r.fallbacks and r.native_calls == STEPS for r in (auto, tight))
        whole += is_whole
        form = "one graph" if is_whole else "segments" if tight.native_calls else "Python"
        share = f"{tight.predicted_peak_bytes / auto.predicted_peak_bytes:.0%}"
        table.append(
            [name, kind, form, share, f"{differences[-1]:.0e}" if differences[-1] else "0"]
        )
        print(*table[-1], sep="; ", file=sys.stderr, flush=True)
    reporting.print_table(table)
    verdicts = reporting.Verdicts()
    tolerance = 0 if options.exact and options.device == "cpu" else 1e-3
    verdicts.add(max(differences) <= tolerance, "gradients, buffers and random numbers are eager's")
    spare = len(architecture_zoo.ARCHITECTURES) - MIN_WHOLE_GRAPHS
    verdicts.add(
        whole >= len(options.names) - spare, f"{whole} of {len(options.names)} are one graph"
    )
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
