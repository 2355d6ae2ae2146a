"""A pretrained model, with its dropout, learns from real text as it does in eager PyTorch."""

import copy
import statistics
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers

from lowtide import ORTModule
from twins import product_bytes

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def model_folder():
    try:
        return huggingface_hub.snapshot_download(
            MODEL,
            allow_patterns=[
                "config.json",
                "model.safetensors",
                "tokenizer*",
                "vocab.*",
                "merges.*",
            ],
        )
    except huggingface_hub.errors.LocalEntryNotFoundError as error:
        pytest.skip(f"{MODEL} is not cached, and the hub cannot be reached: {error}")


def pretrained(folder, device, steps, rows, length):
    """The model, and batches of windows into a page of Python's own documentation."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = " ".join(topics["assignment"].split())
    windows = torch.tensor(tokenizer(text, verbose=False).input_ids).unfold(0, length, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (steps, rows))].to(device)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder).to(device).train()
    assert min(model.config.attn_pdrop, model.config.resid_pdrop) > 0
    return model, batches


def fine_tune(model, batches, autocast=False):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    torch.manual_seed(0)
    losses = []
    for tokens in batches:
        with torch.autocast(tokens.device.type, torch.bfloat16, enabled=autocast):
            loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not autocast)
        losses.append(loss.item())
    return losses


def test_distilgpt2_at_level_1_has_eagers_losses(model_folder):
    model, batches = pretrained(model_folder, "cpu", steps=50, rows=2, length=32)
    expected = fine_tune(copy.deepcopy(model), batches)
    wrapper = ORTModule(model, memory_opt_level=1)
    losses = fine_tune(wrapper, batches)

    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert statistics.mean(losses[-10:]) < statistics.mean(losses[:10]) - 0.2
    report = wrapper.memory_report()
    assert (report.native_calls, report.captures, report.fallbacks) == (len(batches), 1, [])
    assert report.recomputed_ops > 0


@pytest.mark.cuda
def test_distilgpt2_in_bf16_under_a_tight_budget_has_eagers_losses(model_folder):
    """Activations set the peak of a small batch only with frozen embeddings and kept gradients."""
    model, batches = pretrained(model_folder, "cuda", steps=20, rows=4, length=96)
    model.lm_head.requires_grad_(False)
    expected = fine_tune(copy.deepcopy(model), batches, autocast=True)
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    # In a step this short, no copy would be chosen for its speed.
    plan = {"version": 1, "rules": [{"action": "offload", "module": "transformer.h.0.mlp*"}]}
    wrapper = ORTModule(model, memory_budget=(113 << 20) + product_bytes("cuda"), plan=plan)
    losses = fine_tune(wrapper, batches, autocast=True)

    # The logits are near -100, where bfloat16 has steps of 0.5. Two roundings of them differ by
    # about 0.2, and so by 0.01 in the mean of 380 tokens.
    assert losses == pytest.approx(expected, abs=0.03)
    assert statistics.mean(losses) == pytest.approx(statistics.mean(expected), abs=0.01)
    assert statistics.mean(losses[-5:]) < statistics.mean(losses[:5]) - 0.2
    report = wrapper.memory_report()
    assert (report.native_calls, report.fallbacks) == (len(batches), [])
    assert report.fused_kernels and report.chunked_regions
    assert report.recomputed_ops and report.offloaded_bytes
