"""The benchmark's five architectures, at a size for tests."""

import torch
import transformers as hf

VOCABULARY = 97
_ENCODER = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 64,
}


def build(name, device="cpu"):
    if name == "llama":
        model = hf.LlamaForCausalLM(
            hf.LlamaConfig(vocab_size=VOCABULARY, num_key_value_heads=2, **_ENCODER)
        )
    elif name == "gpt2":
        config = hf.GPT2Config(
            vocab_size=VOCABULARY, n_embd=32, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0
        )
        model = hf.GPT2LMHeadModel(config)
    elif name == "bert":
        model = hf.BertForMaskedLM(hf.BertConfig(vocab_size=VOCABULARY, **_ENCODER))
    elif name == "vit":
        model = hf.ViTForImageClassification(hf.ViTConfig(image_size=32, patch_size=8, **_ENCODER))
    else:
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
        model = hf.ResNetForImageClassification(config)
    if name in ("vit", "resnet"):  # Else the first call sets it, and the second is captured anew.
        model.config.problem_type = "single_label_classification"
    return model.to(device).train()


def batch(name, device="cpu", rows=3, length=12, padded=False):
    if name in ("vit", "resnet"):
        labels = torch.randint(2, (rows,), device=device)
        return {"pixel_values": torch.randn(rows, 3, 32, 32, device=device), "labels": labels}
    ids = torch.randint(1, VOCABULARY, (rows, length), device=device)
    mask = torch.ones_like(ids)
    mask[0, length // 2 :] = not padded
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone(), "use_cache": False}
