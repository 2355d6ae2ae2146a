"""Equal layers are traced once, and the graph is the one that tracing each of them gives."""

import contextlib
import copy
import difflib
import gc
import re
import types
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from lowtide import ORTModule
from lowtide._capture.joint import ir
from lowtide._capture.layers import calls
from lowtide._capture.layers.stamps import Call
from lowtide._capture.layers.template import Template
from twins import EVERYTHING, Net, Twins, assert_same

DEPTH, WIDTH = 5, 8


class Settings:
    def __init__(self, scale):
        self.scale, self.special = scale, None


SHARED = Settings(1.0)


@contextlib.contextmanager
def watched():
    """Counts the calls that Dynamo does not trace and those that are stamped, and keeps texts."""
    texts, to_text = [], ir.to_text

    def keep(graph):
        texts.append(to_text(graph))
        return texts[-1]

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        spy(Template, "repeat") as repeats,
        spy(Call, "forward") as stamps,
        mock.patch.object(ir, "to_text", keep),
    ):
        yield types.SimpleNamespace(repeats=repeats, stamps=stamps, texts=texts)


def ranked(text):
    """Only the order of call numbers has a meaning, and Dynamo drops unused calls of `size`."""
    ranks = {n: i for i, n in enumerate(sorted({*map(int, re.findall(r"call=(\d+)", text))}))}
    return re.sub(r"call=(\d+)", lambda found: f"call={ranks[int(found[1])]}", text).splitlines()


def assert_same_graphs(model, run):
    """Gives what was seen of the captures that repeat layers."""
    with watched() as once:
        run(wrapper := ORTModule(model))
    with watched() as each, mock.patch.object(calls, "MIN_LAYERS", 1000):
        run(ORTModule(model))
    assert not wrapper.memory_report().fallbacks
    assert each.repeats.call_count == 0 < len(once.texts)
    for text, expected in zip(once.texts, each.texts, strict=True):
        assert not [*difflib.unified_diff(ranked(text), ranked(expected), n=0)]
    return once


class Block(nn.Module):
    def __init__(self, body, index):
        super().__init__()
        self.body, self.index, self.scale, self.is_local = body, index, 0.5, False
        self.linear, self.drop = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.1)

    def forward(self, x, *rest):
        return self.body(self, x, *rest)


def residual(block, x):
    y = block.drop(block.linear(x)).tanh() * block.scale
    return x + (y.flip(0) if block.is_local else y)


def in_turn(net, x):
    x = net.first(x)
    for layer in net.layers:
        x = layer(x)
    return x


def stack(body=residual, loop=in_turn):
    layers = nn.ModuleList(Block(body, index) for index in range(DEPTH))
    return Net(loop, first=nn.Linear(WIDTH, WIDTH), layers=layers)


def sample(rows=4):
    return torch.randn(rows, WIDTH)


def repeats_in_a_step(model, **options):
    with watched() as seen:
        Twins(model, **options).step(sample())
    return seen.repeats.call_count


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=50, num_hidden_layers=4, **sizes, **options)
    return hf.LlamaForCausalLM(config).train()


def on_text(*lengths, **more):
    def run(model):
        for length in lengths:
            ids = torch.ones(2, length, dtype=torch.long)
            model(input_ids=ids, labels=ids, **more).loss.backward()

    return run


def test_a_llama_has_the_same_graphs_at_fixed_and_symbolic_sizes():
    seen = assert_same_graphs(llama(use_cache=False), on_text(6, 9))
    assert seen.repeats.call_count == seen.stamps.call_count == 2 * 3


def test_layers_that_fill_a_cache_repeat_around_its_update():
    seen = assert_same_graphs(llama(), on_text(6, 9))
    assert (seen.repeats.call_count, seen.stamps.call_count) == (2 * 3, 2 * 6)


def with_cache(model, ids):
    output = model(input_ids=ids, labels=ids, use_cache=True)
    output.loss.backward()
    return [(layer.keys, layer.values) for layer in output.cache.layers]


def test_a_new_index_into_the_cache_is_noticed():
    twins, ids = Twins(llama()), torch.randint(50, (2, 6))
    twins.both(lambda model: with_cache(model, ids))
    for model in (twins.plain, twins.wrapped):
        model.model.layers[2].self_attn.layer_idx = 3
        model.model.layers[3].self_attn.layer_idx = 2
    twins.both(lambda model: with_cache(model, ids))
    twins.assert_native(2)


def cached(body):
    def loop(net, x):
        x, cache = net.first(x), hf.DynamicCache()
        for layer in net.layers:
            x = layer(x, cache)
        return x

    return stack(body, loop)


def attend(block, x, cache):
    y = block.linear(x)[None, None]
    keys, values = cache.update(y.sin(), y.cos(), block.index)
    return x + (keys * values).sum(2)[0] / keys.size(2)


def test_an_update_that_gives_other_sizes_has_each_layer_traced():
    model = cached(attend)
    assert repeats_in_a_step(copy.deepcopy(model)) == DEPTH - 1
    model.layers[-1].index = 0
    assert_same_graphs(model, lambda model: model(sample()))


@pytest.mark.parametrize(
    "factor", [lambda block, cache: len(cache.layers), lambda block, cache: block.index + 1]
)
def test_a_layer_that_also_reads_the_cache_or_its_index_is_traced_each_time(factor):
    model = cached(lambda block, x, cache: attend(block, x, cache) * factor(block, cache))
    assert repeats_in_a_step(model) == 0


def test_adapters_repeat_from_the_first_layer_whose_input_has_a_gradient():
    model = peft.get_peft_model(llama(use_cache=False), peft.LoraConfig(r=2))
    assert assert_same_graphs(model, on_text(6)).stamps.call_count == 2


def test_gradients_of_an_operand_that_all_layers_read_add_up_in_eagers_order():
    def body(block, x, memory):
        return block.linear(memory) * x + memory.sin() * x, x.cos()

    def loop(net, x):
        x = memory = net.first(x)
        x, total = x * 2, 0
        for layer in net.layers:
            x, extra = layer(x, memory)
            total = total + extra
        return x, total, memory

    seen = assert_same_graphs(stack(body, loop), lambda model: model(sample()))
    assert seen.stamps.call_count == DEPTH - 1


@pytest.mark.parametrize("options", [{}, {"exact": False}, {"plan": EVERYTHING}])
def test_steps_match_eager(device, options):
    twins = Twins(stack().to(device), **options)
    with watched() as seen:
        for rows in (4, 6, 7):
            twins.step(sample(rows).to(device))
    assert twins.report.captures == 2
    assert seen.stamps.call_count == 2 * (DEPTH - 1)


def test_autocast_has_the_same_graph():
    def run(model):
        with torch.autocast("cpu", torch.bfloat16):
            model(sample())

    assert assert_same_graphs(stack(), run).stamps.call_count == DEPTH - 1


def hook(layer):
    layer.linear.register_forward_hook(lambda module, args, result: result * 2)


def replace_part(layer):
    layer.drop = nn.Sigmoid()


def replace_forward(layer):
    layer.linear.forward = torch.sin


def drop_bias(layer):
    layer.linear.bias = None


def transpose_weight(layer):
    layer.linear.weight.data = layer.linear.weight.data.t()


CHANGES = {
    "number": lambda layer: setattr(layer, "scale", 0.25),
    "flag": lambda layer: setattr(layer, "is_local", True),
    "dropout": lambda layer: setattr(layer.drop, "p", 0.5),
    "function": lambda layer: setattr(layer, "body", lambda block, x: x * block.linear(x)),
    "eval": lambda layer: layer.eval(),
    "frozen": lambda layer: layer.linear.weight.requires_grad_(False),
    **{f.__name__: f for f in (hook, replace_part, replace_forward, drop_bias, transpose_weight)},
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_later_change_to_one_layer_is_noticed(change):
    twins = Twins(stack())
    twins.step(sample())
    for model in (twins.plain, twins.wrapped):
        CHANGES[change](model.layers[2])
    with watched() as seen:
        twins.step(sample())
    assert twins.report.captures == 2
    assert seen.repeats.call_count == DEPTH - 2


def test_a_change_to_the_traced_layer_is_noticed():
    twins = Twins(stack())
    twins.step(sample())
    twins.plain.layers[0].scale = twins.wrapped.layers[0].scale = 2.0
    twins.step(sample())


def test_new_weights_and_unread_attributes_need_no_capture():
    twins = Twins(stack())
    twins.step(sample())
    weight = torch.randn(WIDTH, WIDTH)
    for model in (twins.plain, twins.wrapped):
        model.layers[3].linear.weight = nn.Parameter(weight.clone())
        model.layers[3].index = -1
    twins.step(sample())
    assert twins.report.captures == 1


@pytest.mark.parametrize("is_tied_at_first", [False, True])
def test_weights_may_be_tied_and_untied(is_tied_at_first):
    twins = Twins(stack())
    for is_tied in (is_tied_at_first, not is_tied_at_first):
        for model in (twins.plain, twins.wrapped):
            weight = model.first.weight
            for layer in model.layers[2:]:
                layer.linear.weight = weight if is_tied else nn.Parameter(weight.detach().clone())
        twins.step(sample())
    assert twins.report.captures == 2


def test_a_weight_that_is_read_after_its_layer_is_one_input():
    model = stack(loop=lambda net, x: in_turn(net, x) @ net.layers[3].linear.weight)
    assert assert_same_graphs(model, lambda model: model(sample())).repeats.call_count == DEPTH - 1


def test_a_number_that_changes_in_every_layer_becomes_symbolic_at_once():
    twins = Twins(stack())
    for scale in (0.5, 0.6, 0.7, 0.8):
        for layer in (*twins.plain.layers, *twins.wrapped.layers):
            layer.scale = scale
        twins.step(sample())
    assert twins.report.captures == 2


def test_layers_of_two_kinds_each_repeat_their_own():
    model = stack()
    for layer in model.layers[1::2]:
        layer.is_local = True
    assert repeats_in_a_step(model) == DEPTH - 2


def test_a_branch_on_the_index_keeps_layers_apart():
    def body(block, x):
        return residual(block, x) * (2 if block.index == 3 else 1)

    assert repeats_in_a_step(stack(body)) == 0


def test_closures_keep_layers_apart():
    def scaled(factor):
        return lambda block, x: residual(block, x) * factor

    model = stack()
    for layer in model.layers:
        layer.body = scaled(layer.index + 1.5)
    assert repeats_in_a_step(model) == 0


def reads_the_first(block, x):
    return residual(block, x) + block.owner[0].layers[0].linear.bias


def reads_its_argument(block, x, first):
    return residual(block, x) + first.linear.bias


def gives_the_first(net, x):
    x = net.first(x)
    for layer in net.layers:
        x = layer(x, net.layers[0])
    return x


def test_a_layer_that_reaches_the_first_through_its_owner_reads_the_first():
    model = stack(reads_the_first)
    for layer in model.layers:
        layer.owner = [model]
    assert_same_graphs(model, lambda model: model(sample()))


def test_a_layer_that_is_given_the_first_reads_the_first():
    assert_same_graphs(stack(reads_its_argument, gives_the_first), lambda model: model(sample()))


@pytest.mark.parametrize("index", [0, 3])
def test_a_layer_may_ask_whether_it_is_a_certain_one(index, monkeypatch):
    def body(block, x):
        return residual(block, x) * (2 if block is SHARED.special else 1)

    twins = Twins(stack(body))

    def action(model):
        monkeypatch.setattr(SHARED, "special", model.layers[index])
        return model(torch.ones(4, WIDTH))

    twins.both(action)
    twins.assert_native(1)


def test_an_object_that_is_also_a_global_is_no_layers_own():
    def loop(net, x):
        return in_turn(net, x * SHARED.scale)

    model = stack(lambda block, x: residual(block, x) * block.settings.scale, loop)
    for layer in model.layers:
        layer.settings = SHARED
    model.layers[3].settings = Settings(3.0)
    x, wrapper = sample(), ORTModule(model.eval(), exact=True)
    assert_same(wrapper(x), model(x))
    assert wrapper.memory_report().native_calls == 1


def sets_shared_state(net, x):
    x = net.first(x)
    for index, layer in enumerate(net.layers):
        SHARED.scale = 2.0 if index >= 3 else 1.0
        x = layer(x)
    SHARED.scale = 1.0
    return x


def sets_an_attribute(net, x):
    net.layers[3].is_local = True
    x = in_turn(net, x)
    net.layers[3].is_local = False
    return x


def fills_a_dictionary(net, x):
    x, state = net.first(x), {}
    SHARED.special = state
    for index, layer in enumerate(net.layers):
        state["sign"] = -1 if index == 3 else 1
        x = layer(x)
    SHARED.special = None
    return x


def switches_gradients(net, x):
    x = net.first(x)
    for index, layer in enumerate(net.layers):
        with torch.set_grad_enabled(index != 2):
            y = layer(x)
        x = x + y
    return x


@pytest.mark.parametrize(
    "loop", [sets_shared_state, sets_an_attribute, fills_a_dictionary, switches_gradients]
)
def test_what_the_model_changes_between_layers_is_followed(loop):
    def body(block, x):
        return residual(block, x) * SHARED.scale * (SHARED.special or {"sign": 1})["sign"]

    repeats_in_a_step(stack(body, loop))


def test_a_setting_that_each_layer_puts_back_is_no_side_effect():
    def body(block, x):
        before, SHARED.scale = SHARED.scale, 3.0
        x = residual(block, x) * SHARED.scale
        SHARED.scale = before
        return x

    assert repeats_in_a_step(stack(body)) == DEPTH - 1


def counts(block, x, log):
    block.index += 10
    return residual(block, x)


def appends(block, x, log):
    log.append(x.sum())
    return residual(block, x)


def writes_its_operand(block, x, log):
    return residual(block, x.mul_(0.5))


def writes_a_buffer(block, x, log):
    block.seen.add_(x.detach().mean())
    return residual(block, x)


def prints(block, x, log):
    print("layer")
    return residual(block, x)


@pytest.mark.parametrize("body", [counts, appends, writes_its_operand, writes_a_buffer, prints])
def test_a_layer_with_a_side_effect_is_traced_each_time(body, capsys):
    def loop(net, x):
        x, log = net.first(x), []
        for layer in net.layers:
            x = layer(x, log)
        return x, log

    model = stack(body, loop)
    for layer in model.layers:
        layer.register_buffer("seen", torch.zeros(()))
    with watched() as seen:
        (twins := Twins(model)).step(sample())
    assert seen.repeats.call_count == 0
    assert [m.index for m in twins.wrapped.layers] == [m.index for m in twins.plain.layers]
    assert capsys.readouterr().out.count("layer") == (2 * DEPTH if body is prints else 0)


def writes_between(net, x):
    x = net.first(x)
    for layer in net.layers:
        x = layer(x).mul_(0.5)
    return x


def drops_a_result(net, x):
    x = net.first(x)
    for layer in net.layers:
        x = layer(x, x.exp())[0]
    return x


def returns_what_it_reads(block, x):
    y = residual(block, x)
    return y * 2, y


def keeps_results(net, x):
    x, kept = net.first(x), []
    for layer in net.layers:
        x, y = layer(x)
        kept.append(y)
    return x, kept


@pytest.mark.parametrize(
    ("body", "loop"),
    [
        (returns_what_it_reads, keeps_results),
        (residual, writes_between),
        (lambda block, x, y: (residual(block, x), y.sin()), drops_a_result),
        (lambda block, x: residual(block, x) * torch.tensor([0.5]), in_turn),
        (lambda block, x: residual(block, x).repeat(1, 2)[:, 3 : 3 + WIDTH], in_turn),
    ],
)
def test_calls_that_are_hard_to_stamp_have_the_same_graph(body, loop):
    assert_same_graphs(stack(body, loop), lambda model: model(sample()))


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def test_each_copy_has_python_ops_of_its_own():
    model = stack(lambda block, x: x + Cube.apply(block.linear(x).tanh()))
    seen = assert_same_graphs(model, lambda model: model(sample()))
    assert seen.stamps.call_count == DEPTH - 1
    Twins(model, plan=EVERYTHING).step(sample())


def test_a_branch_on_data_after_the_layers_sees_their_result():
    def loop(net, x):
        x = in_turn(net, x)
        return x * 2 if x.sum() > 0 else x * 3

    twins = Twins(stack(loop=loop))
    for sign in (1, -1):
        twins.step(sign * 10 * torch.ones(4, WIDTH))


def test_a_second_derivative_replays_the_layers():
    def action(model):
        x = torch.ones(4, WIDTH, requires_grad=True)
        (gradient,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
        gradient.square().sum().backward()
        return x.grad

    with watched() as seen:
        (twins := Twins(stack(), exact=False)).both(action)
    assert seen.repeats.call_count == DEPTH - 1
    assert twins.report.native_calls == 1


def test_capture_keeps_no_layer_alive():
    model = stack()
    wrapper = ORTModule(model)
    wrapper(sample()).sum().backward()
    old = [weakref.ref(item) for item in (model.layers[3], model.layers[3].linear.weight)]
    model.layers[3] = copy.deepcopy(model.layers[3])
    gc.collect()
    assert [reference() for reference in old] == [None, None]
    wrapper(sample())
    assert wrapper.memory_report().captures == 1
