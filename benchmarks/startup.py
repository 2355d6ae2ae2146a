"""What the first steps cost the host, in CPU seconds. It needs a GPU, real or simulated.

"depth" captures Llamas of 8 and of 200 layers. "lora" trains adapters on an 8B Llama on a card of
23.5 GiB, with 25 random lengths. "ragged" takes 20 steps of random lengths through a 2B model in
8 GiB, and the same steps under `torch.utils.checkpoint`.
"""

import contextlib
import gc
import random
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import transformers

import cards
import reporting
import workloads
from lowtide import ORTModule
from lowtide._capture.dynamo.translator import Translator
from workloads import Workload

GIB = 1 << 30
DEPTHS, DEPTH_RATIO = (8, 200), 3
LORA_CARD, LORA_STEPS = int(23.5 * GIB), 25
RAGGED_BUDGET, RAGGED_STEPS, RAGGED_RATIO = 8 * GIB, 20, 2


class Cost(NamedTuple):
    capture: float
    total: float


@contextlib.contextmanager
def timed_captures() -> Iterator[list[float]]:
    """The CPU time of each capture, which includes the passes that make a session of it."""
    seconds: list[float] = []
    translate = Translator.translate

    def timed(*args: Any, **kwargs: Any) -> Any:
        began = time.process_time()
        try:
            return translate(*args, **kwargs)
        finally:
            seconds.append(time.process_time() - began)

    with mock.patch.object(Translator, "translate", timed):
        yield seconds


def train(workload: Workload, module: torch.nn.Module, steps: int) -> Cost:
    dice = random.Random(0)
    gc.collect()
    with timed_captures() as captures:
        began = time.process_time()
        for _ in range(steps):
            cards.shortened(workload, dice).step(module)
            module.zero_grad()
        return Cost(sum(captures), time.process_time() - began)


def llama(layers: int, width: int, vocabulary: int, rows: int, length: int) -> Workload:
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=3 * width,
        max_position_embeddings=length,
        num_attention_heads=width // 128,
        num_hidden_layers=layers,
        num_key_value_heads=width // 256,
        use_cache=False,
        vocab_size=vocabulary,
    )
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        tokens = torch.randint(vocabulary, (rows, length))
    return Workload(model.train(), {"input_ids": tokens, "labels": tokens}, "LlamaDecoderLayer")


def row(name: str, wrapper: ORTModule, cost: Cost) -> list[str]:
    report = wrapper.memory_report()
    seconds = cost.capture, report.planning_seconds, cost.total
    return [name, str(report.captures), *(f"{part:.1f}" for part in seconds)]


def depth(table: list[list[str]], verdicts: reporting.Verdicts) -> list[ORTModule]:
    costs, wrappers = [], []
    for layers in (1, *DEPTHS):  # The first one pays for Dynamo's imports.
        workload = llama(layers, 256, 1024, 2, 256)
        wrappers.append(ORTModule(workload.model))
        costs.append(train(workload, wrappers[-1], 1))
        if layers in DEPTHS:
            table.append(row(f"{layers} layers, one step", wrappers[-1], costs[-1]))
    ratio = costs[2].capture / costs[1].capture
    verdicts.add(
        ratio < DEPTH_RATIO,
        f"capturing {DEPTHS[1]} layers takes under {DEPTH_RATIO} times as long as {DEPTHS[0]}"
        f" ({ratio:.1f})",
    )
    return wrappers


def lora(table: list[list[str]], _: reporting.Verdicts) -> list[ORTModule]:
    workload = workloads.build(workloads.LORA, "cuda", full=True)
    with cards.card(workload, LORA_CARD - torch.cuda.memory_allocated()):
        wrapper = ORTModule(workload.model)
        table.append(
            row(f"LoRA, {LORA_STEPS} steps", wrapper, train(workload, wrapper, LORA_STEPS))
        )
    return [wrapper]


def ragged(table: list[list[str]], verdicts: reporting.Verdicts) -> list[ORTModule]:
    workload = llama(28, 2048, 151936, 4, 2048)
    wrapper = ORTModule(workload.model, memory_budget=RAGGED_BUDGET)
    ours = train(workload, wrapper, RAGGED_STEPS)
    table.append(row(f"2B, {RAGGED_STEPS} steps", wrapper, ours))
    theirs = train(workload, workload.checkpoint_layers(workload.model), RAGGED_STEPS)
    table.append(["the same with checkpointing", "", "", "", f"{theirs.total:.1f}"])
    ratio = ours.total / theirs.total
    verdicts.add(
        ratio <= RAGGED_RATIO,
        f"ragged steps take at most {RAGGED_RATIO} times checkpointing's host time ({ratio:.1f})",
    )
    return [wrapper]


TRIALS = {"depth": depth, "lora": lora, "ragged": ragged}


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.set_defaults(full=True)
    options = reporting.start(parser, tuple(TRIALS))
    verdicts, reports = reporting.Verdicts(), []
    for name in options.names:
        table = [[name, "captures", "capture CPU s", "planning s", "all CPU s"]]
        reports += [wrapper.memory_report() for wrapper in TRIALS[name](table, verdicts)]
        reporting.print_table(table)
        gc.collect()
        torch.cuda.empty_cache()
    verdicts.add_ran_natively(reports)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
