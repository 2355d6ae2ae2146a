"""Stock architectures from transformers, timm and diffusers, with few and narrow layers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import timm
import torch
import transformers as hf

Batch = dict[str, Any]
Built = tuple[Any, Callable[[], Batch]]

_WORDS = 128
_WIDTHS = {
    "hidden_size": 64,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "intermediate_size": 128,
}
_TEXT = {**_WIDTHS, "vocab_size": _WORDS, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
_VISION = {**_WIDTHS, "image_size": 32, "patch_size": 4}
_PAIR = {
    "vocab_size": _WORDS, "d_model": 64, "encoder_layers": 2, "decoder_layers": 2,
    "encoder_attention_heads": 4, "decoder_attention_heads": 4, "encoder_ffn_dim": 128,
    "decoder_ffn_dim": 128, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2,
    "decoder_start_token_id": 1, "use_cache": False,
}  # fmt: skip


def _words(length: int = 64) -> torch.Tensor:
    return torch.randint(4, _WORDS, (8, length))


def _text() -> Batch:
    mask = (torch.arange(64) < 64 - torch.arange(8)[:, None]).long()
    return {"input_ids": _words(), "attention_mask": mask, "labels": _words()}


def _pictures(side: int = 32) -> torch.Tensor:
    return torch.randn(8, 3, side, side)


def _from_config(auto: Any, name: str, batch: Callable[[], Batch], **settings: Any) -> Built:
    return auto.from_config(hf.AutoConfig.for_model(name, **settings)), batch


def _decoder(name: str, **settings: Any) -> Callable[[], Built]:
    return partial(_from_config, hf.AutoModelForCausalLM, name, _text, **{**_DECODER, **settings})


def _encoder(name: str, **settings: Any) -> Callable[[], Built]:
    return partial(_from_config, hf.AutoModelForMaskedLM, name, _text, **{**_TEXT, **settings})


def _pair(name: str, **settings: Any) -> Callable[[], Built]:
    return partial(_from_config, hf.AutoModelForSeq2SeqLM, name, _text, **settings)


def _vision(name: str, **settings: Any) -> Callable[[], Built]:
    return partial(
        _from_config, hf.AutoModel, name, lambda: {"pixel_values": _pictures()}, **settings
    )


def _timm(name: str, **settings: Any) -> Callable[[], Built]:
    return lambda: (
        timm.create_model(name, num_classes=10, **settings),
        lambda: {"x": _pictures(64)},
    )


def _clip() -> Built:
    model = hf.CLIPModel(hf.CLIPConfig(text_config=_TEXT, vision_config=_VISION, projection_dim=32))
    return model, lambda: {"input_ids": _words(), "pixel_values": _pictures(), "return_loss": True}


def _llava() -> Built:
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(**{**_VISION, "patch_size": 8}),
        text_config=hf.LlamaConfig(**_DECODER),
        image_token_index=3,
    )

    def batch() -> Batch:
        text = _text()
        text["input_ids"][:, 1:17] = 3
        return {**text, "pixel_values": _pictures()}

    return hf.LlavaForConditionalGeneration(config), batch


def _whisper() -> Built:
    config = hf.WhisperConfig(**_PAIR, num_mel_bins=16, max_source_positions=64)
    model = hf.WhisperForConditionalGeneration(config)
    return model, lambda: {"input_features": torch.randn(8, 16, 128), "labels": _words(32)}


def _wav2vec2() -> Built:
    config = hf.Wav2Vec2Config(
        **_TEXT, conv_dim=(32, 32), conv_stride=(5, 4), conv_kernel=(10, 4),
        num_conv_pos_embeddings=16, layerdrop=0.0, apply_spec_augment=False,
    )  # fmt: skip
    return hf.Wav2Vec2ForCTC(config), lambda: {
        "input_values": torch.randn(8, 1600),
        "labels": _words(8),
    }


def _unet() -> Built:
    model = diffusers.UNet2DConditionModel(
        sample_size=16, block_out_channels=(32, 64), layers_per_block=1, cross_attention_dim=32,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
    )  # fmt: skip
    return model, lambda: {
        "sample": torch.randn(8, 4, 16, 16),
        "timestep": torch.randint(1000, (8,)),
        "encoder_hidden_states": torch.randn(8, 12, 32),
    }


def _dit() -> Built:
    model = diffusers.DiTTransformer2DModel(
        num_attention_heads=4, attention_head_dim=16, num_layers=3, sample_size=16
    )
    return model, lambda: {
        "hidden_states": torch.randn(8, 4, 16, 16),
        "timestep": torch.randint(1000, (8,)),
        "class_labels": torch.randint(1000, (8,)),
    }


_EXPERTS = {"num_experts_per_tok": 2, "output_router_logits": True}
_STATES = {
    "vocab_size": _WORDS,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "state_size": 8,
    "use_cache": False,
}


def _state_space(name: str, **settings: Any) -> Callable[[], Built]:
    def batch() -> Batch:
        return {"input_ids": _words(16), "labels": _words(16)}

    return partial(_from_config, hf.AutoModelForCausalLM, name, batch, **_STATES, **settings)


ARCHITECTURES: dict[str, tuple[str, Callable[[], Built]]] = {
    "Llama": ("decoder", _decoder("llama")),
    "GPT-2": ("decoder", _decoder("gpt2")),
    "Qwen3": ("decoder", _decoder("qwen3")),
    "Gemma 2": ("decoder", _decoder("gemma2", sliding_window=16)),
    "Phi-3": ("decoder", _decoder("phi3")),
    "OPT": ("decoder", _decoder("opt", ffn_dim=128, word_embed_proj_dim=64)),
    "BERT": ("encoder", _encoder("bert")),
    "DeBERTa-v2": (
        "encoder",
        _encoder("deberta-v2", relative_attention=True, pos_att_type=["p2c", "c2p"]),
    ),
    "ModernBERT": ("encoder", _encoder("modernbert", local_attention=16)),
    "T5": (
        "encoder-decoder",
        _pair(
            "t5",
            vocab_size=_WORDS,
            d_model=64,
            d_kv=16,
            d_ff=128,
            num_layers=2,
            num_heads=4,
            decoder_start_token_id=0,
            use_cache=False,
        ),
    ),
    "BART": ("encoder-decoder", _pair("bart", **_PAIR, max_position_embeddings=64)),
    "Mixtral": ("experts", _decoder("mixtral", num_local_experts=4, **_EXPERTS)),
    "Qwen3-MoE": (
        "experts",
        _decoder("qwen3_moe", num_experts=4, moe_intermediate_size=32, **_EXPERTS),
    ),
    "Mamba": ("state-space", _state_space("mamba")),
    "Mamba-2": (
        "state-space",
        _state_space("mamba2", num_heads=4, head_dim=16, n_groups=1, chunk_size=8),
    ),
    "ViT": ("vision", _vision("vit", **_VISION)),
    "Swin": (
        "vision",
        _vision(
            "swin",
            image_size=32,
            patch_size=2,
            embed_dim=16,
            depths=[2, 2],
            num_heads=[2, 4],
            window_size=4,
        ),
    ),
    "ConvNeXt (timm)": (
        "vision",
        _timm("convnext_atto", depths=(1, 1, 2, 1), dims=(16, 32, 32, 32), drop_path_rate=0.1),
    ),
    "EfficientNet (timm)": ("vision", _timm("test_efficientnet", drop_rate=0.1)),
    "CLIP": ("vision-language", _clip),
    "LLaVA": ("vision-language", _llava),
    "Whisper": ("speech", _whisper),
    "Wav2Vec2": ("speech", _wav2vec2),
    "U-Net (diffusers)": ("U-Net", _unet),
    "DiT (diffusers)": ("diffusion transformer", _dit),
}
