"""At long context, row-wise stretches run in chunks, and attention in groups of heads."""

import copy
import json

import peft
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from heads import assert_close_gradients, peak_of
from lowtide import ORTModule
from twins import Net, Twins, product_bytes

LONG, WIDTH = 4200, 128


def records(wrapper, folder, action):
    wrapper.save_plan(folder / "plan.json")
    schedule = json.loads((folder / "plan.json").read_text())["schedule"]
    return [record for record in schedule.get("records", []) if record["action"] == action]


def assert_error_near_eagers(model, step):
    """Returns the wrapper."""

    def gradients(m):
        step(m).backward()
        return [weight.grad.double() for weight in m.parameters() if weight.requires_grad]

    exact = gradients(copy.deepcopy(model).double())
    eager = gradients(copy.deepcopy(model))
    wrapper = ORTModule(model, memory_budget="min", offload=False)
    for ours, theirs, true in zip(gradients(wrapper), eager, exact, strict=True):
        assert (ours - true).norm() <= 1.5 * (theirs - true).norm()
    assert wrapper.memory_report().native_calls == 1
    return wrapper


def decoder(family="llama", dtype=torch.float32, adapters=True, dropout=0.0, **settings):
    sizes = {
        "vocab_size": 512,
        "hidden_size": WIDTH,
        "intermediate_size": 7 * WIDTH // 2,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,  # Narrow, so that the stretches set the peak.
        "max_position_embeddings": 2 * LONG,
        "pad_token_id": None,
        "eos_token_id": None,
    }
    config = transformers.AutoConfig.for_model(family, **sizes | settings, use_cache=False)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    if not adapters:
        return model.train()
    # A random mask of the MLP's width would set the peak, with or without stretches.
    targets = ["q_proj", "k_proj", "v_proj", "o_proj"] if dropout else "all-linear"
    lora = peft.LoraConfig(
        r=4, target_modules=targets, init_lora_weights=False, lora_dropout=dropout
    )
    return peft.get_peft_model(model, lora).train()


def smallest(model, **options):
    return Twins(model, exact=False, memory_budget="min", offload=False, **options)


def train(twins, rows=1, length=LONG, device="cpu", **arguments):
    ids, calls = torch.randint(256, (rows, length), device=device), twins.report.native_calls

    def step(model):
        model.zero_grad()
        output = model(input_ids=ids, labels=ids, **arguments)
        states = output.hidden_states or ()
        (output.loss + sum(state.square().mean() for state in states)).backward()
        return output.loss

    twins.both(step)
    twins.assert_native(calls + 1)


@pytest.mark.parametrize("adapters", [True, False])
def test_each_layer_has_three_stretches(adapters, device, tmp_path):
    twins = smallest(decoder(adapters=adapters, num_attention_heads=1).to(device))
    train(twins, device=device)
    assert_close_gradients(twins, 1e-4)
    assert twins.report.unchunked == []
    assert len(records(twins.wrapped, tmp_path, "chunk")) == 1 + 2 * 3


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "phi3", "gemma", "olmo2"])
def test_other_families_with_two_sequences(family, tmp_path):
    twins = smallest(decoder(family))
    train(twins, rows=2)
    assert_close_gradients(twins, 1e-4)
    assert len(records(twins.wrapped, tmp_path, "chunk")) == 1 + 2 * 3


def test_only_the_long_ones_among_several_lengths_have_stretches(tmp_path):
    twins = smallest(decoder(num_hidden_layers=1))
    for length, chunks in ((600, 2), (700, 2), (LONG + 1, 4), (LONG + 77, 4)):
        train(twins, length=length)
        assert_close_gradients(twins, 1e-4)
        assert len(records(twins.wrapped, tmp_path, "chunk")) == chunks


def test_hidden_states_get_their_gradients(tmp_path):
    twins = smallest(decoder())
    train(twins, output_hidden_states=True)
    assert_close_gradients(twins, 1e-4)
    assert len(records(twins.wrapped, tmp_path, "chunk")) == 1 + 2 * 3


def test_dropout_in_the_adapters_draws_eagers_numbers(tmp_path):
    twins = smallest(decoder(dropout=0.1))
    train(twins)
    assert_close_gradients(twins, 1e-4)
    assert len(records(twins.wrapped, tmp_path, "chunk")) > 1 + 2


def test_float32_adapters_on_16_bits_keep_the_error_bound(tmp_path):
    ids = torch.randint(256, (1, LONG))
    model = decoder(dtype=torch.bfloat16)
    wrapper = assert_error_near_eagers(model, lambda m: m(input_ids=ids, labels=ids).loss)
    assert len(records(wrapper, tmp_path, "chunk")) == 1 + 2 * 3


def test_autocast_casts_the_weights_outside_the_loops(tmp_path):
    twins = smallest(decoder(adapters=False, num_hidden_layers=1))
    with torch.autocast("cpu", torch.bfloat16):
        train(twins)
    assert len(records(twins.wrapped, tmp_path, "chunk")) == 1 + 2  # A lone product is none.


def test_a_gradient_that_nothing_reaches_stays_none():
    def body(m, x):
        normed = x * x.square().mean(-1, keepdim=True).rsqrt()
        return [layer(normed).tanh().cumsum(1).mean() for layer in m.layers]

    twins = smallest(Net(body, layers=nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))))
    twins.step(torch.randn(1, LONG, WIDTH), loss=lambda losses: losses[0])
    assert twins.wrapped.layers[1].weight.grad is None


def test_a_saved_plan_has_the_same_chunks(tmp_path):
    first = smallest(decoder(num_hidden_layers=1))
    train(first)
    first.wrapped.save_plan(tmp_path / "plan.json")
    twins = Twins(decoder(num_hidden_layers=1), exact=False, plan=tmp_path / "plan.json")
    train(twins)
    assert twins.report.chunked_regions == first.report.chunked_regions


@pytest.mark.cuda
@pytest.mark.simulated
@pytest.mark.parametrize("backend", [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION])
def test_a_full_size_layer_takes_under_eight_activations(backend, simulate):
    simulate(is_dry=True)
    length, width = 131072, 4096
    with torch.device("cuda"):
        model = decoder(
            dtype=torch.bfloat16,
            hidden_size=width,
            intermediate_size=14336,
            num_attention_heads=32,
            num_key_value_heads=8,
            head_dim=128,
            vocab_size=32000,
        )
        ids = torch.randint(256, (1, length))
    wrapper = ORTModule(model, memory_budget="min", offload=False)
    with sdpa_kernel(backend):
        peak = peak_of(wrapper, lambda m: m(input_ids=ids, labels=ids).loss.backward())
    assert wrapper.memory_report().native_calls == 1
    assert peak < 8 * length * width * 2 + product_bytes("cuda")


def attention(heads, shared, hides=False, dropout=0.0, interleaved=True):
    """Many queries look at few keys, and no product's workspace hides what the groups save."""

    def body(m, x, memory):
        q, k, v = x * m.queries, memory * m.keys, memory * m.values
        q, k, v = (t.transpose(1, 2) for t in (q, k, v))
        if not interleaved:
            q, k, v = (t.contiguous() for t in (q, k, v))
        mask = (memory[:, None, None, :, 0, 0] > -1) if hides else None
        output = functional.scaled_dot_product_attention(
            q, k, v, mask, dropout, enable_gqa=heads != shared
        )
        return (output.transpose(1, 2) * m.outputs).square().sum(-1).mean()

    counts = {"queries": heads, "keys": shared, "values": shared, "outputs": heads}
    return Net(body, **{name: nn.Parameter(torch.randn(n, 16)) for name, n in counts.items()})


def attention_inputs(heads, shared, rows=1, length=LONG, **options):
    return [torch.randn(rows, *sizes, 16, **options) for sizes in ((length, heads), (24, shared))]


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize(("heads", "shared", "rows"), [(16, 8, 1), (17, 17, 2), (12, 1, 1)])
def test_groups_of_heads_give_eagers_gradients(heads, shared, rows, interleaved, tmp_path):
    twins = smallest(attention(heads, shared, interleaved=interleaved))
    for length in (LONG, LONG + 31):
        twins.step(*attention_inputs(heads, shared, rows, length))
        assert_close_gradients(twins, 1e-4)
        assert len(records(twins.wrapped, tmp_path, "chunk_heads")) == 1


@pytest.mark.cuda
@pytest.mark.parametrize(
    ("backend", "shared", "hides"),
    [
        (SDPBackend.FLASH_ATTENTION, 8, False),
        (SDPBackend.FLASH_ATTENTION, 1, False),
        (SDPBackend.CUDNN_ATTENTION, 8, False),
        (SDPBackend.CUDNN_ATTENTION, 16, True),
        (SDPBackend.EFFICIENT_ATTENTION, 16, False),
        (SDPBackend.EFFICIENT_ATTENTION, 16, True),
    ],
)
def test_each_cuda_kernel_runs_in_groups(backend, shared, hides, tmp_path):
    twins = smallest(attention(16, shared, hides).to("cuda", torch.bfloat16))
    with sdpa_kernel(backend):
        twins.step(*attention_inputs(16, shared, 2, device="cuda", dtype=torch.bfloat16))
    assert len(records(twins.wrapped, tmp_path, "chunk_heads")) == 1


def test_a_mask_of_the_keys_serves_every_group(tmp_path):
    twins = smallest(attention(16, 16, hides=True))
    twins.step(*attention_inputs(16, 16, 2))
    assert_close_gradients(twins, 1e-4)
    assert len(records(twins.wrapped, tmp_path, "chunk_heads")) == 1


def test_the_loop_overwrites_nothing_that_a_second_backward_needs(tmp_path):
    twins, inputs = smallest(attention(16, 8)), attention_inputs(16, 8)

    def twice(model):
        loss = model(*inputs)
        loss.backward(retain_graph=True)
        loss.backward()

    twins.both(twice)
    assert_close_gradients(twins, 1e-4)
    assert len(records(twins.wrapped, tmp_path, "chunk_heads")) == 1


@pytest.mark.cuda
def test_a_kernel_with_dropout_stays_whole(tmp_path):
    twins = smallest(attention(16, 16, dropout=0.2).to("cuda", torch.bfloat16))
    twins.step(*attention_inputs(16, 16, device="cuda", dtype=torch.bfloat16))
    assert records(twins.wrapped, tmp_path, "chunk_heads") == []
