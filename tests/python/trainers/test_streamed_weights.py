"""Trainers need no change for a model that is larger than `total_memory`."""

import pytest
import torch
import transformers
from test_hugging_face import SETTINGS, sentences, tokenizer

import tiny_models
from lowtide import ORTModule
from streaming import (
    LIMIT,
    MIB,
    VOCABULARY,
    assert_like_resident,
    assert_streamed,
    llama,
    state_of,
    with_lora,
    within,
)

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


def supervised(trl, model, settings, **given):
    return trl.SFTTrainer(model, trl.SFTConfig(**settings), **given)


def preference(trl, model, settings, **given):
    return trl.DPOTrainer(model, None, trl.DPOConfig(**settings), **given)


def group_relative(trl, model, settings, **given):
    def reward(completions, **_):
        return [float(sum(map(ord, text)) % 7) for text in completions]

    config = trl.GRPOConfig(num_generations=2, max_completion_length=3, **settings)
    return trl.GRPOTrainer(model, reward, config, **given)


@pytest.mark.usefixtures("trl_kernels")
@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (supervised, ["text"]),
        (preference, ["prompt", "chosen", "rejected"]),
        (group_relative, ["prompt"]),
    ],
)
def test_trl(make, columns, tmp_path):
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    texts = {name: sentences(4 * i, 4 * i + 6) for i, name in enumerate(columns)}
    settings = SETTINGS | {"output_dir": tmp_path, "gradient_accumulation_steps": 1}

    def run(model):
        data = datasets.Dataset.from_dict(texts)
        make(trl, model, settings, train_dataset=data, processing_class=tokenizer()).train()

    model = with_lora(llama(layers=10, vocab_size=tiny_models.VOCABULARY))
    # TRL's head takes a tile for a large vocabulary, whatever the model's is.
    assert_like_resident(model, run, limit=LIMIT + 128 * MIB, tolerance=1e-4)
