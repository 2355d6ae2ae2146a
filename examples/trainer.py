"""Fine-tunes distilgpt2 with LoRA in Hugging Face's Trainer, within a memory budget."""

import tempfile
from pydoc_data.topics import topics

import peft
import transformers

from lowtide import ORTModule

NAME = "distilbert/distilgpt2"
tokens = transformers.AutoTokenizer.from_pretrained(NAME)(topics["assignment"])["input_ids"]
rows = [tokens[start : start + 64] for start in range(0, len(tokens) - 64, 64)]
model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))

model = ORTModule(model, memory_budget="120MiB")

with tempfile.TemporaryDirectory() as folder:
    arguments = transformers.TrainingArguments(folder, max_steps=4, per_device_train_batch_size=2)
    data = [{"input_ids": row, "labels": row} for row in rows]
    transformers.Trainer(model, arguments, train_dataset=data).train()
print(model.memory_report())
