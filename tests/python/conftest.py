import os

import pytest
import torch

# Where each product allocates cuBLAS's workspace anew, that dwarfs the budgets of these tests.
os.environ.setdefault("TORCH_CUBLAS_WORKSPACE_CACHE", "1")

_NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch sees no CUDA device")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.cuda, _NO_GPU])])
def device(request):
    return request.param


@pytest.fixture(autouse=True)
def _clean_start(monkeypatch):
    for name in [name for name in os.environ if name.startswith("ORTMODULE_")]:
        monkeypatch.delenv(name)
    torch.manual_seed(0)
