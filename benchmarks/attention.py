"""How step memory at "min" grows with the length, where attention has no fused kernel or a mask."""

import itertools
import sys
from typing import Any

import torch
import transformers

import measure
import reporting
from lowtide import ORTModule
from measure import MIB
from workloads import Workload

MOST_GROWTH = 2.2  # At twice the length.

# Each is the released size of that family with the fewest weights, or near it.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "soft-cap": ("gemma2", {"attn_implementation": "eager"}),
    "alibi": ("bloom", {"hidden_size": 1024, "n_layer": 24, "n_head": 16}),
    "window": (
        "mistral",
        {
            "hidden_size": 2048,
            "num_attention_heads": 16,
            "intermediate_size": 5632,
            "num_hidden_layers": 16,
            "sliding_window": 2048,
        },
    ),
}
_SMALL = {"hidden_size": 64, "num_attention_heads": 4, "num_hidden_layers": 2, "vocab_size": 512}
_SMALL_DECODER = {
    "head_dim": 16,
    "intermediate_size": 128,
    "num_key_value_heads": 2,
    "sliding_window": 256,
}


def build(name: str, device: str, full: bool) -> Any:
    family, settings = MODELS[name]
    if not full:
        own = {k: v for k, v in settings.items() if k == "attn_implementation"}
        settings = own | _SMALL | ({} if family == "bloom" else _SMALL_DECODER)
    config = transformers.AutoConfig.for_model(family, **settings, use_cache=False)
    with torch.device(device):
        dtype = torch.bfloat16 if full else torch.float32
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    # Gradients of weights do not grow with the length, and would hide what does.
    for path, weight in model.named_parameters():
        weight.requires_grad_("norm" in path)
    return model.train()


def main() -> int:
    options = reporting.start(reporting.make_parser(__doc__), list(MODELS))
    lengths = (4096, 8192, 16384) if options.full else (1024, 2048, 4096)
    table = [["attention", *(f"{length:,} tokens, MiB" for length in lengths), "growth"]]
    verdicts, reports = reporting.Verdicts(), []
    for name in options.names:
        model, peaks = build(name, options.device, options.full), []
        for length in lengths:
            ids = torch.randint(model.config.vocab_size, (1, length), device=options.device)
            workload = Workload(model, {"input_ids": ids, "labels": ids}, "")
            wrapper = ORTModule(model, memory_budget="min", offload=False)
            peaks.append(max(measure.allocated_peak(workload, wrapper) for _ in range(2)))
            reports.append(wrapper.memory_report())
        growth = max(longer / shorter for shorter, longer in itertools.pairwise(peaks))
        table.append([name, *(f"{peak / MIB:,.1f}" for peak in peaks), f"{growth:.2f}"])
        verdicts.add(
            growth <= MOST_GROWTH, f"{name}: at most {MOST_GROWTH} times at twice the length"
        )
    reporting.print_table(table)
    verdicts.add_ran_natively(reports)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
