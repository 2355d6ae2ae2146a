"""A byte-level Llama whose attention is flash-attn's Functions, and text to train it on."""

import itertools
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any, cast

import torch
import transformers
from torch import Tensor, nn

from flash_functions import (
    IndexFirstAxis,
    IndexPutFirstAxis,
    flash_attn_func,
    flash_attn_varlen_func,
)
from workloads import IGNORED_LABEL, Batch


def _dense_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    q, k, v = (tensor.transpose(1, 2) for tensor in (query, key, value))
    return flash_attn_func(q, k, v, dropout, scaling, causal=True), None


def _padded_attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor,
    dropout: float,
    scaling: float,
    **_: Any,
) -> tuple[Tensor, None]:
    """Drops the padding, attends and pads again, in each layer as transformers does."""
    rows, length = attention_mask.shape
    lengths = attention_mask.sum(-1, dtype=torch.int32)
    indices = attention_mask.flatten().nonzero().flatten()
    longest = cast(int, lengths.max().item())
    offsets = nn.functional.pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))
    q, k, v = (
        IndexFirstAxis.apply(tensor.transpose(1, 2).flatten(0, 1), indices)
        for tensor in (query, key, value)
    )
    out = flash_attn_varlen_func(
        q, k, v, offsets, offsets, longest, longest, dropout, scaling, True
    )
    return IndexPutFirstAxis.apply(out, indices, rows * length).unflatten(0, (rows, length)), None


def _padding_mask(attention_mask: Tensor, **_: Any) -> Tensor:
    return attention_mask


# transformers looks for the flash-attn package if a name has "flash" in it.
_IMPLEMENTATIONS = {
    "dense": "blockwise",  # FlashAttnFunc
    "padded": "blockwise_varlen",  # IndexFirstAxis, FlashAttnVarlenFunc, IndexPutFirstAxis
    "sdpa": "sdpa",  # The kernel that PyTorch chooses
    "unfused": "eager",  # Matrix products, softmax and dropout
}
transformers.AttentionInterface.register(_IMPLEMENTATIONS["dense"], _dense_attention)
transformers.AttentionInterface.register(_IMPLEMENTATIONS["padded"], _padded_attention)
transformers.AttentionMaskInterface.register(_IMPLEMENTATIONS["padded"], _padding_mask)


def make_llama(attention: str, layers: int = 16, width: int = 128, heads: int = 4) -> nn.Module:
    """`attention` is "dense", "padded", "sdpa" or "unfused". The weights are the same for all.

    The vocabulary is so small that the step's memory is the layers'.
    """
    config = transformers.LlamaConfig(
        attention_dropout=0.1,
        attn_implementation=_IMPLEMENTATIONS[attention],
        hidden_size=width,
        intermediate_size=4 * width,
        num_attention_heads=heads,
        num_hidden_layers=layers,
        num_key_value_heads=heads // 2,
        use_cache=False,
        vocab_size=256,
    )
    torch.manual_seed(0)
    model: nn.Module = transformers.LlamaForCausalLM(config)
    return model.train()


def text_batches(rows: int, length: int, device: str, padded: bool = False) -> Iterator[Batch]:
    """Endless batches of Python's reference manual, the same ones at every call.

    Padded rows keep at least half their length. The number of tokens and the longest row differ
    from each batch to the next.
    """
    text = torch.tensor(list("".join(topics.values()).encode()))
    rng = torch.Generator().manual_seed(0)
    positions = torch.arange(length)
    for step in itertools.count():
        tokens = text[torch.randint(len(text) - length, (rows, 1), generator=rng) + positions]
        batch = {"input_ids": tokens, "labels": tokens.clone()}
        if padded:
            shortfalls = torch.arange(rows)[:, None] * length // (4 * rows) + step % (length // 4)
            is_token = positions < length - shortfalls
            batch["attention_mask"] = is_token.long()
            batch["labels"].masked_fill_(~is_token, IGNORED_LABEL)
        yield {name: tensor.to(device) for name, tensor in batch.items()}
