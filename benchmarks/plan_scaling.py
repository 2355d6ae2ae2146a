"""Times the budget planner on synthetic traces of about 5,000 and 50,000 nodes."""

import argparse
import itertools
import random
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

from plan_trace import Trace, plan
from reporting import Verdicts, print_table

UNIT = 8 << 20  # The bytes of one tensor of the model's width.
LIMITS = {5_000: 1.0, 50_000: 10.0}  # Seconds, by nodes.


class Recorder:
    """Records forward ops, and derives their backward as autograd would."""

    def __init__(self) -> None:
        self._random = random.Random(0)
        self._sizes: list[int] = []
        self._nodes: list[dict[str, Any]] = []
        self._tape: list[tuple[int, Sequence[int], Sequence[int], float, str]] = []
        self._backward = False

    def _node(self, reads: Sequence[int], size: int, us: float) -> int:
        self._sizes.append(size)
        result = len(self._sizes) - 1
        us *= self._random.uniform(0.95, 1.05)
        node = {"reads": list(reads), "writes": [result], "us": us, "scratch": 0}
        self._nodes.append({**node, "backward": self._backward, "random": False})
        return result

    def op(
        self, *reads: int, width: int = 1, us: float = 5, saves: bool = True, weight: str = ""
    ) -> int:
        result = self._node(reads, width * UNIT, us)
        self._tape.append((result, reads, reads if saves else (), us, weight))
        return result

    def finish(self, output: int) -> Trace:
        loss = self._node([output], 4, 5)
        self._backward = True
        gradients: dict[int | str, int] = {output: self._node([loss], self._sizes[output], 5)}

        def accumulate(key: int | str, part: int) -> None:
            if key in gradients:
                part = self._node([gradients[key], part], self._sizes[part], 5)
            gradients[key] = part

        for result, reads, saved, us, weight in reversed(self._tape):
            gradient = gradients.pop(result)
            if weight:
                accumulate(weight, self._node([gradient, *saved], UNIT // 64, us))
            for read in reads:
                needs = [gradient] if weight else [gradient, *saved]
                accumulate(read, self._node(needs, self._sizes[read], us) if saved else gradient)
        values = [{"bytes": size} for size in self._sizes]
        outputs = [loss, *gradients.values()]
        return {"values": values, "inputs": [], "outputs": outputs, "nodes": self._nodes}


def mlp(r: Recorder, x: int, name: str) -> int:
    up = r.op(r.op(x, us=8), width=4, us=80, weight=f"{name}.up")
    return r.op(x, r.op(r.op(up, width=4, us=20), us=80, weight=f"{name}.down"), saves=False)


def attention(r: Recorder, x: int, name: str, memory: int | None = None) -> int:
    normed = r.op(x, us=8)
    source = normed if memory is None else memory
    q = r.op(normed, us=20, weight=f"{name}.q")
    k, v = (r.op(source, us=20, weight=f"{name}.{part}") for part in "kv")
    return r.op(x, r.op(r.op(q, k, v, us=60), us=20, weight=f"{name}.out"), saves=False)


def encode(r: Recorder, x: int, layers: int) -> int:
    for i in range(layers):
        x = mlp(r, attention(r, x, f"encoder.{i}"), f"encoder.{i}")
    return x


def residual_mlp(layers: int) -> Trace:
    r = Recorder()
    x = r.op()
    for i in range(layers):
        x = mlp(r, x, str(i))
    return r.finish(x)


def encoder_decoder(layers: int) -> Trace:
    r = Recorder()
    memory = encode(r, r.op(), layers)
    x = r.op()
    for i in range(layers):
        x = attention(r, attention(r, x, f"decoder.{i}"), f"cross.{i}", memory)
        x = mlp(r, x, f"decoder.{i}")
    return r.finish(x)


def blocks_twice(layers: int) -> Trace:
    r = Recorder()
    return r.finish(encode(r, encode(r, r.op(), layers), layers))


MODELS: list[Callable[[int], Trace]] = [residual_mlp, encoder_decoder, blocks_twice]


def main() -> int:
    argparse.ArgumentParser(description=__doc__).parse_args()
    rows = [["model", "nodes", "half the peak", "min", "1.2 x min", "min: peak", "min: time"]]
    slowest = dict.fromkeys(LIMITS, 0.0)
    for nodes, model in itertools.product(LIMITS, MODELS):
        per_layer = len(model(2)["nodes"]) - len(model(1)["nodes"])
        trace = model(-(-nodes // per_layer))

        def timed(budget: int | None, trace: Trace = trace) -> tuple[dict[str, Any], float]:
            start = time.process_time()
            return plan(trace, budget), time.process_time() - start

        peak = plan(trace, 2**62)["peak"]
        smallest, at_min = timed(None)
        cells = [timed(peak // 2)[1], at_min, timed(smallest["peak"] * 6 // 5)[1]]
        slowest[nodes] = max(slowest[nodes], *cells)
        us = [node["us"] for node in trace["nodes"]]
        rows.append(
            [
                model.__name__.replace("_", " "),
                f"{len(us):,}",
                *(f"{seconds:.2f} s" for seconds in cells),
                f"{smallest['peak'] / peak:.1%}",
                f"{sum(us[n] for n in smallest['schedule']) / sum(us):.2f}",
            ]
        )
    print_table(rows)
    verdicts = Verdicts()
    for nodes, limit in LIMITS.items():
        verdicts.add(slowest[nodes] < limit, f"{nodes:,} nodes take under {limit:g} s of CPU time")
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
