"""Every language and vision-language family of transformers, and transformers of diffusers.

Each is shrunk from its own default configuration, and keeps the width of its attention heads.
"""

import contextlib
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import diffusers
import torch
import transformers
from transformers.models.auto import modeling_auto

Batch = dict[str, Any]
Shapes = dict[str, tuple[int, ...]]
Built = tuple[Any, Batch]

ROWS, LENGTH, VOCABULARY = 2, 384, 4096
_MOST_WEIGHTS = 50_000_000
_HEADS, _LAYERS, _EXPERTS = 2, 2, 4
_SPECIAL = 32  # Token ids below this are left to markers.

_WIDTH = r"(hidden_size|d_model|n_embd|n_embed|dim|embed_dim|emb_dim|embedding_size|hidden_dim)"
_HEAD_COUNT = r"(\w+_attention_heads|num_heads|n_heads?|attention_heads)"
_DEPTH = r"(num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|depth|num_blocks)"
_SIZES = {
    _HEAD_COUNT: _HEADS,
    r"num_(key_value|kv)_heads": _HEADS,
    r"(num_(local_)?experts|n_routed_experts|moe_num_experts)": _EXPERTS,
    r"(num_experts_per_tok|moe_k|moe_topk|top_k_experts)": 2,
    r"(n_group|topk_group|first_k_dense_replace|n_shared_experts)": 1,
    r"(moe|shared|expert)\w*_(intermediate|hidden)_size": 64,
    r"(q|kv)_lora_rank": 32,
    r"num_kv_shared_layers": 0,
    r"index_n_heads": _HEADS,
    r"\w*vocab_size\w*": VOCABULARY,
    r"(sliding_window|attention_chunk_size)": 128,
}


def _number(settings: dict[str, Any], pattern: str) -> int | None:
    found = (value for name, value in settings.items() if re.fullmatch(pattern, name))
    return next((value for value in found if type(value) is int and value > 0), None)


def _shrunk(settings: dict[str, Any]) -> dict[str, Any]:
    width, heads = _number(settings, _WIDTH), _number(settings, _HEAD_COUNT)
    narrow = _HEADS * min(-(-width // heads // 16) * 16, 128) if width and heads else 128
    depth = _number(settings, _DEPTH) or 0
    kinds = settings.get("layer_types") or settings.get("layers_block_type") or []
    # A hybrid keeps a layer of each kind.
    kept = sorted({*range(_LAYERS), *map(kinds.index, kinds)}) if type(kinds) is list else []
    sizes = {
        _WIDTH: narrow,
        r"(out_hidden_size|word_embed_proj_dim|projection_dim)": narrow,
        _DEPTH: len(kept) or _LAYERS,
        **_SIZES,
        r"(\w*intermediate_size\w*|\w*ffn_dim|d_ff|n_inner|ffn_hidden_size|dff)": 4 * narrow,
    }

    unset = {"head_dim": narrow // _HEADS, "num_key_value_heads": _HEADS, "num_experts_per_tok": 2}

    def shrink(name: str, value: Any) -> Any:
        if type(value) is dict:
            return _shrunk(value) if name.endswith("config") or "model_type" in value else value
        if type(value) is list and len(value) == depth > _LAYERS:
            return [value[index] for index in kept if index < depth]
        if re.search(r"token_(id|index)$", name) and type(value) is list:
            return 2
        if value is None:
            return unset.get(name)
        if type(value) is not int:
            return value
        if name in ("max_position_embeddings", "n_positions"):
            return max(value, 2 * LENGTH)
        if re.search(r"token_(id|index)$", name):
            return value if value < _SPECIAL else 3 + value % (_SPECIAL - 3)
        own = (size for pattern, size in sizes.items() if re.fullmatch(pattern, name))
        size = next(own, value)
        return size if re.fullmatch(_WIDTH, name) else min(size, value)

    return {n: shrink(n, value) for n, value in settings.items() if n != "per_layer_config"}


def _with_picture(model: Any, batch: Batch) -> Batch:
    """Where the family takes plain pixels, and puts their features in the place of a token."""
    with contextlib.suppress(Exception), torch.no_grad():
        side = model.config.vision_config.image_size
        pixels = torch.randn(ROWS, 3, side, side)
        features = model.get_image_features(pixel_values=pixels).pooler_output
        count = sum(part[..., 0].numel() for part in features) // ROWS
        marks = torch.full((ROWS, count), model.config.image_token_id)
        ids = torch.cat([marks, batch["input_ids"]], 1)
        pictured = {"input_ids": ids, "labels": ids, "pixel_values": pixels}
        if count <= 2 * LENGTH and model(**pictured).loss is not None:
            return pictured
    return batch


def _language(auto: Any, name: str) -> Built:
    default = transformers.AutoConfig.for_model(name)
    config = type(default).from_dict(_shrunk(default.to_dict()))
    if config.is_encoder_decoder and getattr(config, "decoder_start_token_id", None) is None:
        config.decoder_start_token_id = 0
    with torch.device("meta"):
        weights = sum(weight.numel() for weight in auto.from_config(config).parameters())
    if weights > _MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    model = auto.from_config(config, dtype=torch.float32)
    ids = torch.randint(_SPECIAL, config.get_text_config(decoder=True).vocab_size, (ROWS, LENGTH))
    batch = {"input_ids": ids, "labels": ids}
    return model, _with_picture(model, batch) if hasattr(config, "vision_config") else batch


def _diffusion(name: str, settings: dict[str, Any], shapes: Shapes) -> Built:
    small = {"num_layers": 4, "num_attention_heads": _HEADS, "attention_head_dim": 32}
    batch: Batch = {key: torch.randn(shape) for key, shape in shapes.items()}
    batch["timestep"] = torch.rand(ROWS)
    batch |= (
        {"class_labels": torch.randint(1000, (ROWS,))} if name == "DiTTransformer2DModel" else {}
    )
    return getattr(diffusers, name)(**small | settings), batch


_TEXT: Shapes = {"encoder_hidden_states": (ROWS, 32, 64)}
_PICTURE: Shapes = {"hidden_states": (ROWS, 4, 48, 48)}
_VIDEO: Shapes = {"hidden_states": (ROWS, 4, 4, 24, 24)}
_POOLED: Shapes = {"pooled_projections": (ROWS, 64)}
_JOINT = {"in_channels": 4, "joint_attention_dim": 64}
_CROSS = {"in_channels": 4, "cross_attention_dim": 64, "caption_channels": 64, "sample_size": 48}
_DIFFUSION: dict[str, tuple[dict[str, Any], Shapes]] = {
    "DiTTransformer2DModel": ({"sample_size": 48}, _PICTURE),
    "PixArtTransformer2DModel": (_CROSS, _PICTURE | _TEXT),
    "SanaTransformer2DModel": (
        _CROSS | {"num_cross_attention_heads": _HEADS, "cross_attention_head_dim": 32},
        _PICTURE | _TEXT,
    ),
    "SD3Transformer2DModel": (
        _JOINT | {"caption_projection_dim": 64, "pooled_projection_dim": 64, "out_channels": 4},
        _PICTURE | _TEXT | _POOLED,
    ),
    "FluxTransformer2DModel": (
        _JOINT
        | {"num_single_layers": 2, "pooled_projection_dim": 64, "axes_dims_rope": (8, 12, 12)},
        {"hidden_states": (ROWS, 576, 4), "img_ids": (576, 3), "txt_ids": (32, 3)}
        | _TEXT
        | _POOLED,
    ),
    "WanTransformer3DModel": (
        {"in_channels": 4, "out_channels": 4, "text_dim": 64, "ffn_dim": 256},
        _VIDEO | _TEXT,
    ),
    "CogVideoXTransformer3DModel": (
        {"in_channels": 4, "out_channels": 4, "text_embed_dim": 64, "time_embed_dim": 64}
        | {"sample_width": 24, "sample_height": 24, "sample_frames": 13, "max_text_seq_length": 32},
        _VIDEO | _TEXT,
    ),
}

_KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "seq2seq": (
        transformers.AutoModelForSeq2SeqLM,
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
    "vision-language": (
        transformers.AutoModelForImageTextToText,
        modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    ),
}

FAMILIES: dict[str, Callable[[], Built]] = {
    **{
        f"{kind}/{name}": partial(_language, auto, name)
        for kind, (auto, names) in _KINDS.items()
        for name in names
    },
    **{f"diffusion/{name}": partial(_diffusion, name, *own) for name, own in _DIFFUSION.items()},
}
