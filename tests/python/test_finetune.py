"""A pretrained model, with its dropout, learns from real text as it does in eager PyTorch."""

import copy
import statistics
from pydoc_data.topics import topics

import huggingface_hub
import pytest
import torch
import transformers

from lowtide import ORTModule

pytestmark = pytest.mark.slow

MODEL = "distilbert/distilgpt2"
STEPS, ROWS, LENGTH = 50, 2, 32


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


def fine_tune(model, batches):
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)
    torch.manual_seed(0)
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def test_distilgpt2_at_level_1_has_eagers_losses(device, model_folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_folder)
    text = " ".join(topics["assignment"].split())
    tokens = torch.tensor(tokenizer(text, verbose=False).input_ids, device=device)
    windows = tokens.unfold(0, LENGTH, 1)
    torch.manual_seed(0)
    batches = windows[torch.randint(len(windows), (STEPS, ROWS))]
    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder).to(device).train()
    assert min(model.config.attn_pdrop, model.config.resid_pdrop) > 0

    expected = fine_tune(copy.deepcopy(model), batches)
    wrapper = ORTModule(model, memory_opt_level=1)
    losses = fine_tune(wrapper, batches)

    assert losses == pytest.approx(expected, abs=1e-4, rel=0)
    assert statistics.mean(losses[-10:]) < statistics.mean(losses[:10]) - 0.2
    report = wrapper.memory_report()
    assert (report.native_calls, report.captures, report.fallbacks) == (STEPS, 1, [])
    assert report.recomputed_ops > 0
