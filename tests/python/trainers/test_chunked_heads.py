"""Trainers keep a budget that the logits alone would break, and log what they always do."""

import copy

import pytest
import torch
import transformers
from test_hugging_face import SETTINGS, rows, sentences, tokenizer

from lowtide import ORTModule, profile_memory
from twins import product_bytes

pytestmark = pytest.mark.slow

LENGTH = 256


def llama(vocabulary, layers):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary, hidden_size=16, intermediate_size=64, num_hidden_layers=layers,
        num_attention_heads=2,
    )  # fmt: skip
    return transformers.LlamaForCausalLM(config)


def long_sentences(start, stop):
    return [sentence * (LENGTH // 24) for sentence in sentences(start, stop)]


def train(trainer, keys):
    """Returns what it logged, and the highest peak of a forward and backward with their metrics."""
    peaks, step = [], trainer.training_step

    def measured(*args):
        with profile_memory() as profile:
            loss = step(*args)
        peaks.append(profile.peak_bytes)
        return loss

    trainer.training_step = measured
    trainer.train()
    return [float(entry[key]) for entry in trainer.state.log_history[:2] for key in keys], max(
        peaks
    )


def compare(model, make_trainer, share, keys):
    """The budget is a share of eager's peak. Returns the wrapper's report."""
    plain = copy.deepcopy(model)
    expected, eager = train(make_trainer(plain), keys)
    budget = product_bytes(plain.device) + int(share * eager)
    wrapped = ORTModule(model, memory_budget=budget)
    logged, peak = train(make_trainer(wrapped), keys)
    assert logged == pytest.approx(expected, rel=1e-3, abs=1e-4)
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict(), rtol=1e-3, atol=1e-4)
    assert peak <= budget
    report = wrapped.memory_report()
    assert (report.native_calls, report.fallbacks) == (4, [])
    return report


def settings(device, **more):
    return SETTINGS | {"use_cpu": device == "cpu", "gradient_accumulation_steps": 2} | more


class WithAccuracy(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        labels = inputs["labels"]
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        with torch.no_grad():
            guesses = output.logits[..., :-1, :].contiguous().argmax(dim=-1)
        self.correct = getattr(self, "correct", 0) + int((guesses == labels[..., 1:]).sum())
        return loss

    def log(self, logs, *args):
        super().log(logs | {"correct": self.correct}, *args)


@pytest.mark.parametrize("more", [{}, {"label_smoothing_factor": 0.1}])
def test_trainer_with_token_accuracy(more, tmp_path, device):
    def make(model):
        arguments = transformers.TrainingArguments(tmp_path, **settings(device, **more))
        return WithAccuracy(model, arguments, train_dataset=rows(8, LENGTH))

    report = compare(llama(8000, 1), make, 0.1, ["loss", "grad_norm", "correct"])
    assert report.chunked_regions > 0


# TRL brings a tiled head of its own, which runs as a PythonOp. Whatever the vocabulary, its tile
# has 32,768 columns, which is most of a step this small. Here it is narrowed, and below it is not.
@pytest.mark.real_gpu("has no values for the Triton kernels of TRL's head")
def test_trl_supervised_fine_tuning(tmp_path, device, monkeypatch):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    monkeypatch.setattr("trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE", 128)

    def make(model):
        arguments = trl.SFTConfig(tmp_path, **settings(device, gradient_checkpointing=False))
        data = datasets.Dataset.from_dict({"text": long_sentences(0, 24)})
        return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())

    compare(llama(97, 4), make, 0.6, ["loss", "grad_norm", "mean_token_accuracy", "entropy"])


@pytest.mark.real_gpu("has no values for the Triton kernels of TRL's head")
def test_trl_preference_tuning(tmp_path, device):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model = llama(97, 4)
    reference = copy.deepcopy(model)

    def make(model):
        arguments = trl.DPOConfig(tmp_path, **settings(device, gradient_checkpointing=False))
        spans = {"prompt": (0, 8), "chosen": (8, 16), "rejected": (16, 24)}
        data = datasets.Dataset.from_dict({k: long_sentences(*span) for k, span in spans.items()})
        return trl.DPOTrainer(
            model, reference, arguments, train_dataset=data, processing_class=tokenizer()
        )

    compare(model, make, 0.98, ["loss", "grad_norm", "mean_token_accuracy"])


@pytest.mark.parametrize("name", ["GRPO", "Distillation"])
def test_trls_trainers_that_generate(name, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    model, teacher = llama(32768, 2), llama(32768, 1)

    def reward(completion_ids, **_):
        return [float(ids[0] % 7) for ids in completion_ids]

    def make(model):
        more = {"max_completion_length": 64} | ({"num_generations": 2} if name == "GRPO" else {})
        arguments = getattr(trl, f"{name}Config")(tmp_path, **settings("cpu", **more))
        data = datasets.Dataset.from_dict({"prompt": sentences(0, 8)})
        other = reward if name == "GRPO" else teacher
        trainer = getattr(trl, f"{name}Trainer")
        return trainer(
            model, other, args=arguments, train_dataset=data, processing_class=tokenizer()
        )

    compare(model, make, 0.4, ["loss", "grad_norm"])
