"""A decoder returns the cache that it returns unwrapped, and an unused one costs little."""

import pytest
import torch
import transformers

import tiny_models
from heads import peak_of
from lowtide import HierarchicalORTModule, LowtideError, ORTModule
from twins import Twins

KINDS = pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
CACHE = (
    "cache" if hasattr(transformers.utils.generic, "_rename_kwargs_for_bc") else "past_key_values"
)


def twins_of(kind, budget="min", device="cpu"):
    twins = Twins(tiny_models.build("llama", device), exact=False)
    twins.wrapped = kind(twins.wrapped, memory_budget=budget)
    return twins, tiny_models.batch("llama", device, rows=4, length=16)["input_ids"]


@pytest.mark.parametrize("budget", ["auto", "min"])
def test_a_tuple_has_the_cache_in_its_place(budget):
    twins, ids = twins_of(ORTModule, budget)

    def step(model):
        loss, logits, cache = model(ids, labels=ids, return_dict=False)
        loss.backward()
        return (
            logits + 0,
            cache.get_seq_length(),
            [(x.keys + 0, x.values + 0) for x in cache.layers],
        )

    twins.both(step)
    twins.assert_native(1)


@KINDS
def test_a_continuation_trains_through_its_prompt(kind, device):
    twins, ids = twins_of(kind, device=device)

    def step(model):
        model.zero_grad()
        loss = model(ids.flip(1), labels=ids, **{CACHE: model(ids)[1]}).loss
        loss.backward()
        return loss

    for _ in range(2):
        twins.both(step)
    assert twins.report.native_calls == 4
    assert all("a backward pass ran" in reason for reason in twins.report.fallbacks)


@KINDS
def test_an_unused_cache_takes_no_memory(kind):
    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=6,
        num_attention_heads=2,
    )  # fmt: skip
    model, ids = transformers.LlamaForCausalLM(config), torch.randint(64, (8, 256))

    def peak(**options):
        def step(wrapper):
            output = wrapper(ids, labels=ids, **options)
            output.loss.backward()

        wrapper = kind(model, memory_budget="min")
        return [peak_of(wrapper, step) for _ in range(2)][-1]

    cache_bytes = 6 * 2 * ids.numel() * 32 * 4
    assert peak() - peak(use_cache=False) < cache_bytes / 10


def test_a_cache_that_is_read_after_the_optimizers_step():
    twins, ids = twins_of(ORTModule)

    def step(model):
        model.zero_grad()
        output = model(ids, labels=ids)
        output.loss.backward()
        torch.optim.SGD(model.parameters(), lr=0.1, fused=True).step()
        return output[2].layers[-1].keys.detach()

    for _ in range(3):
        twins.both(step)


def test_a_cache_whose_weights_are_gone_says_so_and_is_kept_from_then_on():
    twins, ids = twins_of(ORTModule)

    def keys_after_an_update():
        cache = twins.wrapped(ids)[1]
        twins.wrapped.model.embed_tokens.weight.data.mul_(2)
        return cache.layers[0].keys + 0

    with pytest.raises(LowtideError, match=r"embed_tokens\.weight has been modified"):
        keys_after_an_update()
    assert keys_after_an_update().shape[2] == ids.shape[1]
