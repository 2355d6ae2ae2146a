import gc
import os
import random
import threading
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from lowtide import HierarchicalORTModule, ORTModule, profile_memory
from profiled_models import NARROW, ROWS, WIDE, WIDTH, Block, Net, batch, profiled_step
from twins import product_bytes

TOO_MUCH = 2**60  # More than any address space, so asking for it takes no memory.


@pytest.fixture(autouse=True)
def _no_garbage():
    """An earlier test's tensors would count as older ones, were they freed in a profile."""
    gc.disable()
    yield
    gc.enable()


def find(blocks, **wanted):
    return [b for b in blocks if all(getattr(b, name) == value for name, value in wanted.items())]


def weight_bytes(model):
    return sum(parameter.nbytes for parameter in model.parameters())


def test_an_allocation_has_its_module_op_shape_phase_and_line(device):
    profile = profiled_step(Net().to(device), batch(device))
    (hidden,) = find(profile.live(), module="Net.blocks.1.up", category="activations")
    assert (hidden.op, hidden.phase, hidden.bytes) == ("aten::linear", "forward", WIDE)
    assert (hidden.dtype, hidden.shape) == ("float32", (ROWS, 4 * WIDTH))
    assert hidden.source.endswith(f"profiled_models.py:{Block.forward.__code__.co_firstlineno + 1}")
    assert 0 < hidden.allocated_at < hidden.freed_at


def test_backward_is_charged_to_the_module_of_its_forward(device):
    profile = profiled_step(Net().to(device), batch(device))
    made = find(profile.allocations(), op="aten::gelu_backward")
    assert [block.module for block in made] == [f"Net.blocks.{i}" for i in (2, 1, 0)]
    assert {(block.phase, block.category) for block in made} == {("backward", "temporaries")}


def test_categories_of_a_whole_step():
    model = Net()
    profile = profiled_step(model, batch(), torch.optim.AdamW(model.parameters()))
    categories = profile.category_bytes
    assert categories["weights"] == weight_bytes(model)
    assert categories["optimizer state"] == 2 * weight_bytes(model) + 12 * 4  # And 12 step counts.
    assert categories["activations"] >= 3 * 2 * WIDE
    assert categories["other"] == 4  # The gradient that starts backward.
    older = categories["weights"] + categories["optimizer state"]
    assert sum(categories.values()) == profile.total_peak_bytes == older + profile.peak_bytes
    assert sum(profile.module_bytes.values()) == profile.total_peak_bytes
    gradients = find(profile.allocations(), category="gradients")
    assert sum(block.bytes for block in gradients) == weight_bytes(model)
    assert find(gradients, module="Net.blocks.0.down", name="weight.grad", shape=(WIDTH, 4 * WIDTH))
    assert find(profile.live(), module="Net.blocks.0.up", name="bias.exp_avg", allocated_at=None)


def test_a_model_that_is_made_and_dies_inside_the_block():
    def train():
        model = Net(1)
        optimizer = torch.optim.SGD(model.parameters(), momentum=0.9)
        data = torch.randn(8 * ROWS, WIDTH)
        for rows in data.chunk(2):
            model(rows).backward()
            optimizer.step()
        return weight_bytes(model), weakref.ref(model)

    with profile_memory() as profile:
        weights, model = train()
        assert model() is None
    categories = profile.category_bytes
    assert categories["weights"] == categories["optimizer state"] == weights
    assert categories["other"] == 8 * NARROW + 4


def test_older_gradients_are_not_counted_after_they_are_freed():
    model, x = Net(1), batch()
    model(x).backward()
    with profile_memory() as profile:
        loss = model(x)
        model.zero_grad()
        loss.backward()
    gradients = find(profile.live(1e9), category="gradients")
    assert sum(block.bytes for block in gradients) == weight_bytes(model)
    assert profile.net_bytes == loss.nbytes


def test_a_forward_alone_has_activations_and_inference_has_few():
    model, x = Net(), batch()
    with profile_memory() as training:
        model(x)
    with profile_memory() as inference, torch.inference_mode():
        model(x)
    assert training.category_bytes["activations"] >= 3 * 2 * WIDE
    assert inference.category_bytes["activations"] <= NARROW


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_is_recomputation(reentrant):
    model, x = Net(2), batch().requires_grad_()
    with profile_memory() as profile:
        checkpoint(model, x, use_reentrant=reentrant).backward()
    hidden = find(profile.allocations(), module="Net.blocks.1.up", op="aten::linear")
    assert [(block.phase, block.category) for block in hidden] == [
        ("forward", "temporaries"),
        ("recompute", "activations"),
    ]
    assert find(profile.allocations(), op="aten::gelu_backward")[0].module == "Net.blocks.1"


def test_backward_of_an_autograd_function_has_its_module():
    class Twice(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: 2 * x)
        backward = staticmethod(lambda ctx, grad: grad + grad)

    class Doubler(nn.Module):
        def forward(self, x):
            return Twice.apply(x)

    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), Doubler(), nn.Tanh())
    with profile_memory() as profile:
        model(batch()).sum().backward()
    (block,) = find(profile.allocations(), phase="backward", op="aten::add")
    assert block.module == "Sequential.1"


def test_names_of_two_models_and_of_a_module_made_on_the_spot():
    class Lossy(nn.Module):
        def forward(self, x):
            return nn.Tanh()(x)

    first, second, x = Lossy(), Lossy(), batch()
    with profile_memory() as profile:
        for model in (first, second, first):
            model(x)
    modules = [block.module for block in profile.allocations()]
    assert modules == ["Lossy.Tanh", "Lossy#2.Tanh", "Lossy.Tanh"]


def test_threads_and_nested_profiles_keep_their_own_modules():
    models, x = [Net(1), nn.Sequential(Block())], batch()
    with profile_memory() as outer:
        models[0](x)
        with profile_memory() as inner:
            threads = [threading.Thread(target=model, args=(x,)) for model in models]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
    for profile, count in ((outer, 2), (inner, 1)):
        gelus = sorted(block.module for block in find(profile.allocations(), op="aten::gelu"))
        assert gelus == ["Net.blocks.0"] * count + ["Sequential.0"]
        assert profile.category_bytes["weights"] == 2 * weight_bytes(models[0])


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_go_on():
    with profile_memory() as profile:
        child = os.fork()
        if child == 0:
            os._exit(int(torch.ones(3).sum()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        torch.empty(100)
    assert profile.peak_bytes == 400


@pytest.mark.parametrize("wrapper", [ORTModule, HierarchicalORTModule])
def test_a_wrapped_model_has_decisions_and_is_not_captured_again(device, wrapper):
    model, x = wrapper(Net().to(device), memory_budget="70%", exact=True), batch(device)
    model(x).backward()
    captures = model.memory_report().captures
    model.zero_grad()
    profile = profiled_step(model, x)
    report = model.memory_report()
    assert (report.captures, report.native_calls, report.fallbacks) == (captures, 3, [])

    blocks = profile.allocations()
    recomputed = find(blocks, decision="recomputed")
    assert {block.phase for block in recomputed} == {"recompute"}
    dropped = {(block.module, block.op) for block in find(blocks, decision="dropped")}
    assert dropped and dropped <= {(block.module, block.op) for block in recomputed}
    assert {block.category for block in find(blocks, decision="kept")} == {"activations"}
    assert find(blocks, module="Net.blocks.1.up", phase="forward", shape=(ROWS, 4 * WIDTH))
    assert find(blocks, module="Net.blocks.1.up", phase="backward", category="temporaries")
    assert find(blocks, module="Net.blocks.1.up", name="weight.grad")
    assert profile.plan.measured_peak_bytes == profile.peak_bytes
    assert profile.plan.predicted_peak_bytes == report.predicted_peak_bytes


@pytest.mark.cuda
@pytest.mark.cuda_slice
def test_an_offloaded_tensor_leaves_and_comes_back_as_an_activation(device="cuda"):
    rule = {"action": "offload", "module": "blocks.0.up"}
    model = ORTModule(Net().to(device), plan={"version": 1, "rules": [rule]}, exact=True)
    blocks = profiled_step(model, batch(device)).allocations()
    moved = find(blocks, decision="offloaded") + find(blocks, decision="fetched")
    assert [(block.module, block.category, block.shape, block.phase) for block in moved] == [
        ("Net.blocks.0.up", "activations", (ROWS, 4 * WIDTH), phase)
        for phase in ("forward", "backward")
    ]
    assert moved[0].freed_at < moved[1].allocated_at


def test_a_fused_node_has_its_module():
    class Gate(nn.Module):
        def forward(self, x):
            return (x.sin() * x + 1).tanh() * x

    model = ORTModule(nn.Sequential(Block(), Gate(), Net(1)))
    blocks = profiled_step(model, batch()).allocations()
    assert model.memory_report().fused_kernels > 0
    assert {block.phase for block in find(blocks, op="lowtide::fused")} >= {"forward", "backward"}
    assert all(
        block.module.startswith("Sequential.") for block in find(blocks, op="lowtide::fused")
    )
    assert find(blocks, op="lowtide::fused", decision="fused")


def test_a_profile_keeps_no_wrapped_model_alive():
    model = ORTModule(Net(1))
    weight = weakref.ref(model.blocks[0].up.weight)
    profile = profiled_step(model, batch())
    del model
    gc.collect()
    assert weight() is None and profile.plan is not None


def test_a_compiled_model_is_not_compiled_again():
    graphs = []
    model = torch.compile(Net(1), backend=lambda graph, _: graphs.append(graph) or graph)
    profile = profiled_step(model, batch())
    assert len(graphs) == 1
    assert profile.category_bytes["activations"] >= 2 * WIDE


@pytest.mark.parametrize("seed", range(6))
def test_the_cap_keeps_the_peak_and_the_end_exact(seed):
    choose = random.Random(seed)
    held, level, peak, at_peak = {}, 0, 0, []
    with profile_memory(max_allocations=256) as profile:
        for _ in range(5000):
            slot = choose.randrange(20)
            level -= held.pop(slot).nbytes if slot in held else 0
            held[slot] = torch.empty(choose.randrange(1, 10_000), dtype=torch.uint8)
            level += held[slot].nbytes
            if level > peak:
                peak, at_peak = level, sorted(tensor.nbytes for tensor in held.values())
    assert profile.peak_bytes == peak
    assert sorted(block.bytes for block in profile.live()) == at_peak
    assert sorted(b.bytes for b in profile.live(1e9)) == sorted(t.nbytes for t in held.values())
    kept = len(profile.allocations())
    assert kept <= 256 + len(held)
    assert f"The detail of {5000 - kept:,} allocations was dropped" in str(profile)


def test_limit_fails_with_the_largest_tensors():
    model, x = Net(), batch()
    peak = profiled_step(model, x, limit="1 GiB").peak_bytes
    profiled_step(model, x, limit=peak)
    with pytest.raises(AssertionError, match="1 B over the limit") as raised:
        profiled_step(model, x, limit=peak - 1)
    assert "3 x float32[512, 256]  aten::linear  Net.blocks.*.up" in str(raised.value)


def test_limit_as_a_decorator_and_behind_another_error():
    with pytest.raises(AssertionError, match=r"over the limit of 1\.00 KiB"):
        profile_memory(limit="1KiB")(torch.empty)(1000)
    with pytest.raises(KeyError), profile_memory(limit=0):
        raise KeyError(torch.empty(1))


@pytest.mark.parametrize(
    "options",
    [{"limit": bad} for bad in ("40%", "min", "lots", -1, True, float("nan"))]
    + [{"max_allocations": bad} for bad in (0, 1.5, "many", 2**40)],
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))), profile_memory(**options):
        pass


class Greedy(nn.Module):
    def forward(self, x):
        return x.new_empty(TOO_MUCH, dtype=torch.uint8)


@pytest.mark.cuda_slice
def test_out_of_memory_names_the_tensors_and_a_budget_that_fits(device):
    model, x = nn.Sequential(Net(4), Greedy()).to(device), batch(device)
    with pytest.raises(RuntimeError) as raised, profile_memory() as outer, profile_memory():
        model(x)
    message = str(raised.value)
    assert message.count("memory ran out in aten::new_empty in Sequential.1 (forward)") == 1
    assert "4 x float32[512, 256]  aten::linear  Sequential.*.blocks.*.up" in message
    assert outer.category_bytes["activations"] >= 4 * 2 * WIDE

    budget = int(message.partition("memory_budget=")[2].partition(")")[0])
    assert budget < outer.peak_bytes
    budget += product_bytes(device)
    assert profiled_step(ORTModule(model[0], memory_budget=budget), x).peak_bytes <= budget


def test_out_of_memory_in_the_optimizer_gets_no_budget():
    class GreedyOptimizer(torch.optim.SGD):
        def step(self):
            torch.empty(TOO_MUCH, dtype=torch.uint8)

    with pytest.raises(RuntimeError, match="no budget of Lowtide's covers"), profile_memory():
        GreedyOptimizer(Net(1).parameters()).step()


def test_out_of_memory_below_the_smallest_plan_says_so():
    model = ORTModule(Net(), memory_budget="min", exact=True)
    with pytest.raises(RuntimeError, match="its smallest plan needs"), profile_memory():
        Greedy()(model(batch()))


def test_print_memory_stats(device, monkeypatch, capsys):
    monkeypatch.setenv("ORTMODULE_PRINT_MEMORY_STATS", "1")
    model = ORTModule(nn.Linear(1024, 512, bias=False).to(device))
    for _ in range(18):
        model(torch.ones(1, 1024, device=device)).sum().backward()
        model.zero_grad()
    lines = capsys.readouterr().out.splitlines()
    assert [int(line.split()[2]) for line in lines[::4]] == [*range(10), 16]
    phases = ["pre_forward", "post_forward", "pre_backward", "post_backward"]
    assert [line.split()[7] for line in lines] == phases * 11
    assert lines[2].endswith("param: 2 | grad: 0 | buffer: 0")
    assert lines[3].endswith("param: 2 | grad: 2 | buffer: 0")
    assert ("max inactive" in lines[0]) == (device == "cuda")
    monkeypatch.setenv("ORTMODULE_PRINT_MEMORY_STATS", "yes")
    with pytest.raises(ValueError, match="ORTMODULE_PRINT_MEMORY_STATS is 'yes'"):
        model(torch.ones(1, 1024, device=device))


@pytest.mark.cuda
def test_totals_are_those_of_the_cuda_allocator():
    model, x = Net().cuda(), batch("cuda", 64 * ROWS)
    model(x).backward()
    model.zero_grad()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with profile_memory() as profile:
        model(x).backward()
    assert profile.notes == []
    assert profile.total_peak_bytes == pytest.approx(torch.cuda.max_memory_allocated(), rel=0.01)
    assert profile.reserved_peak_bytes == torch.cuda.max_memory_reserved()
    # Under PyTorch 2.11 the peak is the workspace of the last block's bias gradient.
    assert profile.category_bytes["activations"] >= 2 * 2 * 64 * WIDE
