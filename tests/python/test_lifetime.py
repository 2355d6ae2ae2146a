"""Wrappers leave nothing behind, and serve several threads.

For the memory of many: python tests/python/test_lifetime.py COUNT
"""

import copy
import gc
import resource
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensor

from lowtide import HierarchicalORTModule, ORTModule
from python_idioms import Counting
from twins import Net, assert_same, mlp


def use_and_drop(kind=ORTModule):
    class Model(nn.Sequential):
        def forward(self, x):
            return Counting.apply(super().forward(x))

    wrapper = kind(Model(mlp(1), mlp(1)), memory_budget="min")
    wrapper(torch.ones(4, 16)).sum().backward()
    assert wrapper.memory_report().native_calls == 1
    return [weakref.ref(item) for item in (wrapper._lowtide_engine, wrapper[0][0][1].weight)]


def remains():
    gc.collect(), gc.collect()
    return sum(type(item) in (FakeTensor, fx.Node) for item in gc.get_objects())


@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_a_dropped_wrapper_takes_its_captures_along(kind):
    use_and_drop(kind)
    before = remains()
    references = use_and_drop(kind)
    assert remains() <= before
    assert [reference() for reference in references] == [None, None]


def test_a_call_that_gets_no_backward_is_freed_though_its_input_takes_it_in():
    model = ORTModule(Net(lambda m, x: x + m.a.bias, a=nn.Linear(4, 4)))
    x = torch.ones(2, 4, requires_grad=True) * 2
    x += model(x)
    reference = weakref.ref(x)
    del x
    assert reference() is None


@pytest.mark.parametrize("kind", [ORTModule, HierarchicalORTModule])
def test_threads_share_a_wrapper(kind):
    plain = mlp(dropout=0)
    wrapper = kind(copy.deepcopy(plain), memory_budget="min")
    inputs = [torch.randn(64 + 8 * (n % 3), 16) for n in range(24)]

    def work(model, number):
        with torch.set_grad_enabled(number % 4 > 0):
            output = model(inputs[number])
        return torch.autograd.grad(output.sum(), [*model.parameters()]) if number % 4 else output

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda number: work(wrapper, number), range(24)))
    assert_same(results, [work(plain, number) for number in range(24)], exact=False)
    assert wrapper.memory_report().native_calls == 18


def test_calls_with_gradients_take_turns_and_others_do_not_wait():
    inside, leave, order = threading.Event(), threading.Event(), []

    def body(m, x, name):
        if name == "first":
            inside.set()
            assert leave.wait(60)
        order.append(name)
        return m.layers(x)

    model, x = HierarchicalORTModule(Net(body, layers=mlp(1))), torch.ones(2, 16)
    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(model, x, "first")
        assert inside.wait(60)
        second = pool.submit(model, x, "second")
        with torch.no_grad():
            model(x, "evaluation")
        leave.set()
        first.result(), second.result()
    assert order == ["evaluation", "first", "second"]


if __name__ == "__main__":
    count, peaks = int(sys.argv[1]), []
    for _ in range(5):
        for _ in range(count // 5):
            use_and_drop()
            gc.collect(1)
        remains()
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    growth = (peaks[-1] - peaks[0]) / (0.8 * count)
    print(f"peak resident KiB after each fifth: {peaks}; {growth:.1f} KiB for each wrapper")
    sys.exit(growth > 8)
