import contextlib
import functools
import gc
import os

import pytest
import torch
from torch.utils._pytree import tree_map_only

import simulator

# On a GPU, Transformers would download kernels and replace layers of the models under test.
os.environ["USE_HUB_KERNELS"] = "0"
# The scripts that tests start import the same helpers as the tests do.
_PATHS = [os.environ.get("PYTHONPATH"), os.path.dirname(simulator.__file__)]
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _PATHS))
_FOUR_BIT_OPS = (
    *("quantize_4bit", "dequantize_4bit", "gemm_4bit"),
    *("quantize_blockwise", "dequantize_blockwise"),
)


def pytest_collection_modifyitems(config, items):
    if torch.cuda.is_available() and not simulator.IS_ACTIVE:
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("simulated")])
        items[:] = [item for item in items if not item.get_closest_marker("simulated")]


def pytest_runtest_setup(item):
    if not item.get_closest_marker("cuda"):
        return
    if not torch.cuda.is_available():
        pytest.skip("there is no CUDA device; `make test-cuda` simulates one")
    if (lack := item.get_closest_marker("real_gpu")) and simulator.IS_ACTIVE:
        pytest.skip(f"the simulated GPU {lack.args[0]}")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def device(request):
    return request.param


@pytest.fixture
def simulate():
    """`simulate(name=value)` changes a setting of the simulated GPU until the test ends."""
    with contextlib.ExitStack() as changes:
        yield lambda **values: changes.enter_context(simulator.changed(**values))


@pytest.fixture
def four_bit_kernels():
    """The simulated GPU cannot run the kernels of bitsandbytes, so it uses the CPU's."""
    pytest.importorskip("bitsandbytes")
    library = torch.library.Library("bitsandbytes", "IMPL")

    def on_the_cpu(op, *args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return tree_map_only(torch.Tensor, torch.Tensor.cuda, op(*args, **kwargs))

    for name in _FOUR_BIT_OPS if simulator.IS_ACTIVE else ():
        op = getattr(torch.ops.bitsandbytes, name).default
        library.impl(name, functools.partial(on_the_cpu, op), "CUDA", allow_override=True)
    yield
    library._destroy()


@pytest.fixture
def trl_kernels(monkeypatch):
    """Triton's kernels have no values on the simulated GPU, so there TRL takes its plain ones."""
    head = pytest.importorskip("trl.kernels.chunked_logprob")
    if simulator.IS_ACTIVE:
        monkeypatch.setattr(head, "_TRITON_AVAILABLE", False)
        monkeypatch.setattr("trl.trainer.utils.is_triton_available", lambda: False)


@pytest.fixture
def card():
    """`card(bytes)` leaves PyTorch's allocator that much beyond what it has reserved now."""

    def limit(room):
        gc.collect()
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + room) / total)

    yield limit
    torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.fixture(autouse=True)
def _clean_start(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ORTMODULE_")]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)
