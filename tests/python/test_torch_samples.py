"""A slice of PyTorch's sample inputs. `make sweep` runs them all."""

import re
import subprocess
import sys
from pathlib import Path

import torch

# Recurrent kernels, and ops that transpose in place.
CHOSEN = ("module nn_LSTM", "module nn_GRU", "op stft")
# Older releases cannot trace it.
CHOSEN += ("op quantile",) * (torch.__version__ >= "2.16")


def test_pytorchs_samples_match_eager(device):
    # In a process of its own, since importing the samples freezes PyTorch's global flags.
    script = Path(__file__).with_name("torch_samples.py")
    done = subprocess.run(
        [sys.executable, script, device, "40", *CHOSEN], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert float(re.search(r"([\d.]+)% ran in the runtime", done.stdout)[1]) > 80
    assert device == "cuda" or not any(f"{name}:" in done.stdout for name in CHOSEN)
