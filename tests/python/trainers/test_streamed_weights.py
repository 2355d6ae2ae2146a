"""Trainers need no change for a model that is larger than `total_memory`."""

import pytest
import torch
import transformers

from lowtide import ORTModule
from streaming import LIMIT, VOCABULARY, assert_streamed, llama, state_of, with_lora, within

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


@pytest.mark.parametrize("adapt", [with_lora, lambda model: model], ids=["lora", "full"])
def test_trainer_trains_evaluates_saves_and_resumes(adapt, tmp_path):
    llama().save_pretrained(tmp_path / "model")

    def loaded():
        torch.manual_seed(0)
        return adapt(transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model"))

    resident = loaded()
    expected_loss, expected = trainer_for(resident, tmp_path / "resident"), state_of(resident)
    del resident
    for resume in (None, str(tmp_path / "checkpoint-1")):
        with within(LIMIT):
            wrapper = ORTModule(loaded(), total_memory=LIMIT)
            assert trainer_for(wrapper, tmp_path, resume) == pytest.approx(expected_loss, rel=1e-4)
        assert_streamed(wrapper)
        torch.testing.assert_close(state_of(wrapper), expected, rtol=0, atol=2e-5)
        del wrapper
