"""Five stock Hugging Face models, and one under LoRA, with random weights and data.

The full size fills one 80 GB GPU. The small size is the same architecture for two CPU cores.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

Batch = dict[str, Tensor]

IGNORED_LABEL = -100
_CLASSES = 1000
_SMALL_VOCABULARY = 8192
_SMALL_ENCODER = {
    "hidden_size": 192,
    "intermediate_size": 768,
    "num_attention_heads": 6,
    "num_hidden_layers": 6,
}


@dataclass
class Workload:
    model: nn.Module
    batch: Batch
    layer_class: str  # The name of the class of the model's repeated block.
    autocast: bool = False
    skip_padding: bool = False  # What a comparison tells Lowtide.

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    def step(self, module: nn.Module) -> Tensor:
        """Runs forward and backward through the model, a copy or a wrapper; gives the loss."""
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
            loss: Tensor = module(**self.batch).loss
        loss.backward()
        return loss.detach()

    def layers(self, model: nn.Module) -> list[nn.Module]:
        layers = [layer for layer in model.modules() if type(layer).__name__ == self.layer_class]
        if not layers:
            raise ValueError(f"{type(model).__name__} has no {self.layer_class}.")
        return layers

    def checkpoint_layers(self, model: nn.Module) -> nn.Module:
        """Puts each layer of `model` under `torch.utils.checkpoint`, in place."""
        for layer in self.layers(model):
            layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return model


def _text(model: Any, rows: int, length: int) -> Batch:
    tokens = torch.randint(model.config.vocab_size, (rows, length))
    return {"input_ids": tokens, "labels": tokens.clone()}


def _pictures(count: int, side: int, layout: torch.memory_format) -> Batch:
    pixels = torch.randn(count, 3, side, side).contiguous(memory_format=layout)
    return {"pixel_values": pixels, "labels": torch.randint(_CLASSES, (count,))}


def _llama(full: bool) -> Workload:
    """Llama 3.2 1B, with bf16 weights at full size."""
    width, heads = (2048, 32) if full else (256, 8)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        max_position_embeddings=131072,
        num_attention_heads=heads,
        num_hidden_layers=16 if full else 8,
        num_key_value_heads=heads // 4,
        tie_word_embeddings=True,
        use_cache=False,
        vocab_size=128256 if full else _SMALL_VOCABULARY,
    )
    model = transformers.LlamaForCausalLM(config).to(torch.bfloat16 if full else torch.float32)
    return Workload(model, _text(model, 4, 4096 if full else 512), "LlamaDecoderLayer")


def _gpt2(full: bool) -> Workload:
    """GPT-2 124M, with its dropout."""
    config = transformers.GPT2Config(use_cache=False)
    if not full:
        config.update({"n_embd": 192, "n_head": 6, "n_layer": 6, "vocab_size": _SMALL_VOCABULARY})
        config.bos_token_id = config.eos_token_id = 0
    model = transformers.GPT2LMHeadModel(config)
    model.loss_type = "ForCausalLM"  # The default, which is otherwise chosen with a warning.
    batch = _text(model, 32, 1024) if full else _text(model, 8, 256)
    return Workload(model, batch, "GPT2Block", autocast=full)


def _bert(full: bool) -> Workload:
    """BERT base, with dropout, padded rows and a loss on 15% of the tokens."""
    sizes = {} if full else {**_SMALL_ENCODER, "vocab_size": _SMALL_VOCABULARY}
    model = transformers.BertForMaskedLM(transformers.BertConfig(**sizes))
    rows, length = (64, 512) if full else (16, 128)
    batch = _text(model, rows, length)
    is_token = torch.randint(length // 2, length + 1, (rows, 1)) > torch.arange(length)
    is_scored = is_token & (torch.rand(rows, length) <= 0.15)
    batch["attention_mask"] = is_token.long()
    batch["labels"].masked_fill_(~is_scored, IGNORED_LABEL)
    return Workload(model, batch, "BertLayer", autocast=full)


def _vit(full: bool) -> Workload:
    """ViT-B/16."""
    config = transformers.ViTConfig(num_labels=_CLASSES, **({} if full else _SMALL_ENCODER))
    model = transformers.ViTForImageClassification(config)
    batch = _pictures(256 if full else 12, 224, torch.contiguous_format)
    return Workload(model, batch, "ViTLayer", autocast=full)


def _resnet(full: bool) -> Workload:
    """ResNet-50, channels last."""
    layout = torch.channels_last
    config = transformers.ResNetConfig(num_labels=_CLASSES)
    model = transformers.ResNetForImageClassification(config).to(memory_format=layout)
    batch = _pictures(256, 224, layout) if full else _pictures(16, 128, layout)
    return Workload(model, batch, "ResNetBottleNeckLayer", autocast=full)


def _lora(full: bool) -> Workload:
    """Llama 3.1 8B, frozen, with adapters of rank 16 on every linear layer, all in bf16."""
    import peft  # It takes seconds to import.

    width, heads = (4096, 32) if full else (256, 8)
    config = transformers.LlamaConfig(
        hidden_size=width,
        intermediate_size=7 * width // 2,
        max_position_embeddings=131072,
        num_attention_heads=heads,
        num_hidden_layers=32 if full else 4,
        num_key_value_heads=heads // 4,
        use_cache=False,
        vocab_size=128256 if full else _SMALL_VOCABULARY,
    )
    dtype = torch.bfloat16 if full else torch.float32
    base = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    adapters = peft.LoraConfig(r=16, target_modules="all-linear")
    model = peft.get_peft_model(base, adapters).to(dtype)
    return Workload(model, _text(base, 1, 4096 if full else 512), "LlamaDecoderLayer")


def ragged(workload: Workload, rows: int, length: int) -> Workload:
    """A decoder's workload with a batch that is padded on the right, and 55% full.

    The lengths are evenly spaced, from a tenth of `length` to all of it.
    """
    with workload.device:
        batch = _text(workload.model, rows, length)
        lengths = torch.linspace(length / 10, length, rows).round()[torch.randperm(rows)]
        is_token = lengths[:, None] > torch.arange(length)
    batch["attention_mask"] = is_token.long()
    batch["labels"].masked_fill_(~is_token, IGNORED_LABEL)
    return replace(workload, batch=batch, skip_padding=True)


def _ragged_lora(full: bool) -> Workload:
    return ragged(_lora(full), 4, 1024 if full else 512)


_BUILDERS: dict[str, Callable[[bool], Workload]] = {
    "llama": _llama,
    "gpt2": _gpt2,
    "bert": _bert,
    "vit": _vit,
    "resnet": _resnet,
}
NAMES = tuple(_BUILDERS)
LORA = "lora"
RAGGED_LORA = "ragged-lora"
_FINE_TUNING = {LORA: _lora, RAGGED_LORA: _ragged_lora}


def build(name: str, device: str, full: bool = False) -> Workload:
    """The workload of that name, in training mode, with the same numbers at every call."""
    torch.manual_seed(0)
    with torch.device(device):
        workload = (_BUILDERS | _FINE_TUNING)[name](full)
    workload.model.train()
    return workload
