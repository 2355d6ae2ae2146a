"""Models whose weights exceed a small limit, and runs of them to compare with resident ones."""

import contextlib
import copy
import functools
import gc

import torch
import transformers
from torch import nn

from lowtide import ORTModule
from twins import Net

MIB = 1 << 20
# PyTorch 2.11 keeps two workspaces of cuBLAS for good, where later releases borrow one.
LIMIT = (112 if torch.__version__ >= "2.12" else 148) * MIB
VOCABULARY = 1024


def llama(layers=6, **settings):
    """150 MiB of weights, on the CPU."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 768, "intermediate_size": 2048, "vocab_size": VOCABULARY}
    config = transformers.LlamaConfig(
        num_hidden_layers=layers, num_attention_heads=12, num_key_value_heads=4, **sizes | settings
    )
    return transformers.LlamaForCausalLM(config).train()


def with_lora(model):
    import peft

    settings = peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    return peft.get_peft_model(model, settings)


def tokens(seed, length=16, rows=2):
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(VOCABULARY, (rows, length), generator=generator).cuda()
    return {"input_ids": ids, "labels": ids}


def language_loss(model, seed):
    return model(**tokens(seed)).loss


def train(model, loss_of=language_loss, steps=2, accumulation=2, **settings):
    """AdamW with accumulation, clipping and a schedule. Gives the losses."""
    torch.manual_seed(1)
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    # With a large epsilon, the rounding of a gradient near zero does not change its weight's step.
    optimizer = torch.optim.AdamW(weights, lr=1e-2, eps=1e-3, **settings)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer)
    losses = []
    for step in range(steps):
        for part in range(accumulation):
            loss = loss_of(model, step * accumulation + part)
            loss.backward()
            losses.append(loss.item())
        torch.nn.utils.clip_grad_norm_(weights, 0.5)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    return losses


def wide(layers=10):
    """160 MiB of weights, which capture follows in a moment."""
    torch.manual_seed(0)
    blocks = [nn.Sequential(nn.Linear(2048, 2048), nn.Tanh()) for _ in range(layers)]
    return Net(lambda self, x: self.blocks(x).square().mean(), blocks=nn.Sequential(*blocks))


def rows(seed, count=8):
    return torch.randn(count, 2048, generator=torch.Generator().manual_seed(seed)).cuda()


def wide_loss(model, seed):
    return 100 * model(rows(seed))


train_wide = functools.partial(train, loss_of=wide_loss)


def state_of(model):
    state = model.state_dict().items()
    return {name: t.detach().cpu().clone() for name, t in state if type(t) is torch.Tensor}


def resident_run(model, run=train):
    """In eager PyTorch, on a copy that is gone afterwards."""
    twin = copy.deepcopy(model).cuda()
    return run(twin), state_of(twin)


@contextlib.contextmanager
def within(limit):
    """The allocator reserves no more than this meanwhile, beyond what other tests have left."""
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    left = max(torch.cuda.memory_reserved() - (0 if torch.__version__ >= "2.12" else 68 * MIB), 0)
    yield
    assert torch.cuda.max_memory_reserved() <= limit + left


def assert_streamed(wrapper):
    report = wrapper.memory_report()
    assert report.native_calls > 0 and not report.fallbacks, report.fallbacks
    assert report.streamed and report.streamed_bytes > 0
    return report


def assert_like_resident(model, run=train, limit=LIMIT, tolerance=2e-5, **options):
    expected_results, expected_state = resident_run(model, run)
    with within(limit):
        wrapper = ORTModule(model, total_memory=limit, **options)
        results = run(wrapper)
    assert_streamed(wrapper)
    torch.testing.assert_close(results, expected_results, rtol=10 * tolerance, atol=tolerance)
    torch.testing.assert_close(state_of(wrapper), expected_state, rtol=0, atol=tolerance)
    return wrapper
