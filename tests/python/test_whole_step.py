"""The budget covers what a job does around the model: its loss, other calls and evaluation."""

import copy
import gc
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from heads import VOCABULARY, assert_close_gradients, language_model, logits_bytes, peak_of, tokens
from lowtide import BudgetError, HierarchicalORTModule, ORTModule
from twins import Net, Twins, assert_same, mlp


def llama(**options):
    config = transformers.LlamaConfig(
        vocab_size=4 * VOCABULARY,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=3,
        num_attention_heads=2,
        **options,
    )
    return transformers.LlamaForCausalLM(config).train()


def loss_of(logits, labels):
    return functional.cross_entropy(logits.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize("copies", [0.4, 1.2, 2.5, 3.5, 4.5, 6])
@pytest.mark.parametrize("autocasts", [False, True])
def test_the_callers_loss_is_within_the_budget(copies, autocasts):
    ids, labels = tokens(4, 256)
    budget = int(copies * logits_bytes(ids))
    model = ORTModule(language_model(), memory_budget=budget)

    def step(m):
        with torch.autocast("cpu", enabled=autocasts):
            logits = m(ids)
            loss = loss_of(logits[:, :-1], labels[:, 1:])
        loss.backward()

    assert max(peak_of(model, step) for _ in range(3)) <= budget


def test_what_the_caller_allocates_is_planned_for_from_the_second_step():
    x = torch.randn(4096, 16)
    whole = peak_of(mlp(6), lambda m: m(x).sum().backward())
    model = ORTModule(Net(lambda m, x: m.layers(x).sum(), layers=mlp(6)), memory_budget=whole)

    def step(m):
        (m(x) + torch.ones(whole // 8).sum()).backward()

    peaks = [peak_of(model, step) for _ in range(3)]
    assert max(peaks[1:]) <= whole


@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
@pytest.mark.parametrize("calls", [2, 3])
def test_several_forwards_before_one_backward_share_the_budget(calls, kind):
    plain, inputs = mlp(8), [torch.randn(2048, 16) for _ in range(calls)]

    def step(m):
        torch.manual_seed(0)
        m.zero_grad()
        sum(m(x).square().mean() for x in inputs).backward()

    budget = peak_of(plain, step) // 2
    model = kind(copy.deepcopy(plain), memory_budget=budget)
    assert max(peak_of(model, step) for _ in range(3)) <= budget
    assert_same(*([w.grad for w in m.parameters()] for m in (model, plain)), exact=False)


def test_a_size_that_depends_on_data_is_planned_for_when_it_is_known():
    model = Net(lambda m, x, k: m.layers(x.repeat_interleave(k, 0)).square().mean(), layers=mlp(6))
    x, budget = torch.randn(256, 16), 4 << 20
    twins = Twins(model, exact=False, memory_budget=budget)
    for count in (1, 16, 2, 20):
        repeats = torch.full((256,), count)
        assert peak_of(twins.wrapped, lambda m: m(x, repeats).backward()) <= budget  # noqa: B023
        twins.step(x, repeats)


def through_parts(ids):
    def step(m):
        m.zero_grad()
        loss_of(m.lm_head(m.model(ids).last_hidden_state), ids).backward()

    return step


@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_calls_of_the_backbone_and_the_head_keep_the_budget(kind):
    plain, step = llama(), through_parts(tokens(4, 256)[0])
    budget = peak_of(plain, step) // 8
    model = kind(copy.deepcopy(plain), memory_budget=budget)
    assert max(peak_of(model, step) for _ in range(3)) <= budget
    assert model.memory_report().native_calls == 6
    assert_same(*([w.grad for w in m.parameters()] for m in (model, plain)), exact=False)


def test_the_first_call_of_a_backbone_leaves_room_for_an_unknown_head():
    ids = tokens(8, 256)[0]
    budget = peak_of(llama(), lambda m: m.model(ids)[0].sum().backward())

    def step(m):
        (m.model(ids)[0].sum() + torch.ones(budget // 10).sum()).backward()

    model = ORTModule(llama(), memory_budget=budget)
    assert max(peak_of(model, step) for _ in range(3)) <= budget


def test_an_impossible_budget_is_refused_in_a_call_of_the_backbone():
    model = ORTModule(llama(), memory_budget="1KiB")
    with pytest.raises(BudgetError, match=r"model\.layers"):
        model.model(tokens()[0])


def test_a_part_keeps_its_hooks_and_runs_plain_for_anyone_else():
    model, ids, seen = llama(), tokens()[0], []
    wrapper = ORTModule(model, memory_budget="min")
    with model.model.register_forward_hook(lambda *_: seen.append(1)):
        wrapper.model(ids)
        assert (wrapper.memory_report().native_calls, seen) == (1, [1])
    model(ids), model.forward(ids)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin.model(ids)
    checkpoint(lambda: model.model(ids)[0], use_reentrant=False).sum().backward()
    assert wrapper.memory_report().native_calls == 1
    del wrapper
    gc.collect()
    assert type(model.lm_head(torch.randn(512, 32))) is torch.Tensor


@pytest.mark.parametrize("is_inner_first", [True, False])
def test_a_part_with_a_wrapper_of_its_own_runs_in_that(is_inner_first):
    model = llama()
    outer = None if is_inner_first else ORTModule(model)
    model.model = inner = ORTModule(model.model)
    outer = outer or ORTModule(model)
    outer.model(tokens()[0])
    assert (inner.memory_report().native_calls, outer.memory_report().native_calls) == (1, 0)


def test_the_plain_model_still_compiles_as_one_graph():
    model = Net(lambda m, x: m.layers(x), layers=mlp(3, dropout=0))
    model.layers.register_forward_hook(lambda module, args, output: 2 * output)
    wrapper, x = ORTModule(model), torch.randn(4, 16)
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), wrapper(x), exact=False)
    assert (wrapper.memory_report().native_calls, wrapper.memory_report().fallbacks) == (1, [])


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("has_break", [False, True])
def test_evaluation_keeps_the_budget(has_break, mode):
    plain, ids = llama().eval(), tokens(4, 256)[0]
    if has_break:
        plain.model.norm.register_forward_pre_hook(lambda *_: torch._dynamo.graph_break())
    budget, found = logits_bytes(ids), []
    model = ORTModule(copy.deepcopy(plain), memory_budget=budget)

    @mode()
    def evaluate(m):
        output = m(input_ids=ids.clone(), labels=ids)
        found.append((output.loss, output.logits.amax(-1)))

    assert max(peak_of(model, evaluate) for _ in range(2)) <= budget < peak_of(plain, evaluate) / 4
    assert_same(found[0], found[-1], exact=False)
    assert model.memory_report().native_calls == 2


def test_evaluation_that_fits_and_generation_run_in_eager():
    plain, ids = llama().eval(), tokens(4, 256)[0]
    roomy, tight = (ORTModule(copy.deepcopy(plain), memory_budget=b) for b in ("200MiB", "min"))
    with torch.no_grad():
        assert_same(roomy(ids).logits, plain(ids).logits)
    options = {"max_new_tokens": 3, "do_sample": False, "attention_mask": torch.ones_like(ids)}
    assert_same(tight.generate(ids, **options), plain.generate(ids, **options))
    assert roomy.memory_report().native_calls == tight.memory_report().captures == 0


def test_a_reference_pass_between_forward_and_backward_is_within_the_budget():
    ids, labels = tokens(4, 256, ignored=0)
    model = language_model()
    model.trunk = nn.Sequential(*mlp(6))
    budget = logits_bytes(ids)
    twins = Twins(model, exact=False, memory_budget=budget)

    def step(m):
        m.zero_grad()
        policy = m(ids).log_softmax(-1).gather(-1, labels[..., None])
        with torch.no_grad():
            reference = m(ids).log_softmax(-1).gather(-1, labels[..., None])
        (policy - reference).exp().mean().backward()

    assert max(peak_of(twins.wrapped, step) for _ in range(3)) <= budget
    twins.both(step)
    assert_close_gradients(twins, 1e-4)
