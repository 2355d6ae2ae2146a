"""Real architectures train in one graph, on eager's path."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import flash_llama
import tiny_models
from lowtide import ORTModule
from twins import Twins


@pytest.mark.parametrize("level", [0, 1, 2])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "vit", "resnet"])
def test_gradients_are_eagers(name, level, device):
    twins = Twins(tiny_models.build(name, device), memory_opt_level=level)
    for _ in range(2):
        twins.step(**tiny_models.batch(name, device, padded=True))
    report = twins.report
    assert report.captures == 1
    assert (report.recomputed_ops > 0) == (level > 0)
    assert (report.predicted_peak_bytes < report.unoptimized_peak_bytes) == (level > 0)


class AttentionCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if "scaled_dot_product" in str(func) and "backward" not in str(func):
            given = [*enumerate(args), *(kwargs or {}).items()]
            self.calls.append([str(func), *((k, getattr(v, "shape", v)) for k, v in given)])
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["llama", "vit"])
@pytest.mark.cuda_slice
def test_attention_is_called_as_eager_calls_it(name, device):
    model = tiny_models.build(name, device).to(torch.bfloat16)
    wrapped = ORTModule(model)
    for padded in (False, True, False, True):
        batch = tiny_models.batch(name, device, padded=padded)
        with AttentionCalls() as eager:
            model(**batch)
        with AttentionCalls() as ours:
            wrapped(**batch)
        assert ours.calls == eager.calls != []
    report = wrapped.memory_report()
    assert (report.native_calls, report.captures) == (4, 2 if name == "llama" else 1)


@pytest.mark.cuda_slice
def test_pytorchs_attention_kernel_is_recomputed(device):
    twins = Twins(tiny_models.build("llama", device).to(torch.bfloat16), memory_opt_level=1)
    twins.step(**tiny_models.batch("llama", device))
    assert sum("scaled_dot_product" in op for _, op, _ in twins.report.recomputed) == 2


def test_one_symbolic_graph_serves_other_sizes(device):
    twins = Twins(tiny_models.build("llama", device), memory_opt_level=1)
    for rows, length in ((2, 32), (3, 9), (4, 32), (2, 17)):
        twins.step(**tiny_models.batch("llama", device, rows, length))
    assert twins.report.captures == 2
    assert any("input_ids_dim1" in row.saved_symbolic for row in twins.report.plan_table)


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert"])
def test_one_symbolic_graph_serves_every_length_at_one_batch_size(name, device):
    twins = Twins(tiny_models.build(name, device), memory_budget="min")
    for length in (32, 9, 23, 17):
        twins.step(**tiny_models.batch(name, device, length=length))
    assert twins.report.captures == 2


@pytest.mark.parametrize(("form", "per_layer"), [("dense", 1), ("padded", 5)])
@pytest.mark.cuda_slice
def test_flash_attention_functions_are_recomputed_in_one_graph(form, per_layer, device):
    twins = Twins(flash_llama.make_llama(form, layers=2, width=32).to(device), memory_opt_level=1)
    batches = flash_llama.text_batches(3, 24, device, padded=form == "padded")
    for batch in itertools.islice(batches, 4):
        twins.step(**batch)
    assert (twins.report.captures, twins.report.recomputed_python_ops) == (1, 2 * per_layer)


@pytest.mark.slow
def test_the_flash_attn_folder_does_not_pass_for_the_package():
    script = (
        "import sys; sys.path.append('tests/python'); import lowtide, tiny_models as t\n"
        "model = lowtide.ORTModule(t.build('llama')); model(**t.batch('llama')).loss.backward()\n"
        "assert model.memory_report().native_calls == 1"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)
