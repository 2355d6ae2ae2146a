"""Trainers need no change for a model that is larger than `total_memory`."""

import pytest
import torch
import transformers

from lowtide import ORTModule
from test_hugging_face import sentences, tokenizer
from streaming import LIMIT, MIB, VOCABULARY, assert_streamed, llama, state_of, with_lora, within

pytestmark = [pytest.mark.slow, pytest.mark.cuda]


def trainer_for(model, folder, resume=None):
    ids = torch.randint(VOCABULARY, (12, 12), generator=torch.Generator().manual_seed(0)).tolist()
    rows = [{"input_ids": row, "labels": row} for row in ids]
    arguments = transformers.TrainingArguments(
        folder, per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=2,
        learning_rate=1e-2, adam_epsilon=1e-3, max_grad_norm=0.5, save_steps=1, logging_steps=1,
        report_to=[], disable_tqdm=True,
    )  # fmt: skip
    trainer = transformers.Trainer(model, arguments, train_dataset=rows, eval_dataset=rows[:2])
    trainer.train(resume_from_checkpoint=resume)
    return trainer.evaluate()["eval_loss"]


def assert_resumes_like_resident(loaded, folder, **options):
    """`loaded(device)` gives the model."""
    resident = loaded("cuda")
    expected_loss, expected = trainer_for(resident, folder / "resident"), state_of(resident)
    del resident
    for resume in (None, str(folder / "checkpoint-1")):
        with within(LIMIT):
            wrapper = ORTModule(loaded("cpu"), total_memory=LIMIT, **options)
            assert trainer_for(wrapper, folder, resume) == pytest.approx(expected_loss, rel=1e-4)
        assert_streamed(wrapper)
        torch.testing.assert_close(state_of(wrapper), expected, rtol=0, atol=2e-5)
        del wrapper


def loader(model, folder, adapt, **options):
    model.save_pretrained(folder / "model")

    def loaded(device):
        torch.manual_seed(0)
        base = transformers.AutoModelForCausalLM.from_pretrained(
            folder / "model", device_map=device, **options
        )
        with torch.device("cpu"):
            return adapt(base)

    return loaded


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_trainer_trains_evaluates_saves_and_resumes(adapt, tmp_path):
    assert_resumes_like_resident(loader(llama(), tmp_path, adapt), tmp_path)


@pytest.mark.usefixtures("four_bit_kernels")
def test_qlora(tmp_path):
    """A model this small would fit, so a plan says which weights to stream."""
    four_bits = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = llama(layers=3, hidden_size=192, intermediate_size=512)
    loaded = loader(model, tmp_path, with_lora, quantization_config=four_bits)
    packed = [name for name, w in loaded("cpu").named_parameters() if w.dtype == torch.uint8]
    assert_resumes_like_resident(loaded, tmp_path, plan={"version": 3, "streamed": packed})


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["sft", "dpo", "grpo"])
def test_trl_keeps_the_limit(name, tmp_path, simulate):
    """A dry run, since the simulator has no values for the Triton kernels of TRL's head."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    simulate(is_dry=True)
    texts, settings = sentences(0, 12), {"output_dir": tmp_path, "max_steps": 2, "report_to": []}
    settings |= {"per_device_train_batch_size": 2, "save_strategy": "no", "disable_tqdm": True}
    make, columns = {
        "sft": (lambda m, **k: trl.SFTTrainer(m, trl.SFTConfig(**settings), **k), ["text"]),
        "dpo": (
            lambda m, **k: trl.DPOTrainer(m, None, trl.DPOConfig(**settings), **k),
            ["prompt", "chosen", "rejected"],
        ),
        "grpo": (
            lambda m, **k: trl.GRPOTrainer(
                m,
                lambda completions, **_: [float(len(text)) for text in completions],
                trl.GRPOConfig(num_generations=2, max_completion_length=3, **settings),
                **k,
            ),
            ["prompt"],
        ),
    }[name]
    data = datasets.Dataset.from_dict(dict.fromkeys(columns, texts))
    limit = LIMIT + 256 * MIB  # Triton tunes each kernel in a buffer of that size.
    with within(limit):
        wrapper = ORTModule(with_lora(llama(layers=16)), total_memory=limit)
        make(wrapper, train_dataset=data, processing_class=tokenizer()).train()
    assert_streamed(wrapper)
