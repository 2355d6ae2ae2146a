"""Writes a weak definition for each CUDA function that PyTorch or Triton imports.

Usage: write_stubs.py TORCH_FOLDER OUTPUT

A stub succeeds and does nothing. The simulator overrides those whose effect matters.
"""

import re
import subprocess
import sys
from pathlib import Path

LIBRARIES = ("c10_cuda", "torch_cuda", "torch_python", "caffe2_nvrtc")
STUBBED = re.compile(r"\b(?:__cuda|cuda|cu|cublas|cudnn)[A-Z]\w+")
# The real libraries answer these without a device.
LEFT_REAL = re.compile(r"^cuFile|GetError|Version$|GetProperty|_t$|Handle$")
LOOKED_UP_BY_NAME = {"cuInit", "cuMemSetAccess"}


def main(torch: Path, output: Path) -> None:
    libraries = [torch / "lib" / f"lib{name}.so" for name in LIBRARIES]
    text = subprocess.check_output(["nm", "--dynamic", "--undefined-only", *libraries], text=True)
    for triton in torch.parent.glob("triton/backends/nvidia/driver.c"):
        text += triton.read_text()
    names = {name for name in STUBBED.findall(text) if not LEFT_REAL.search(name)}
    stubs = (
        f'extern "C" [[gnu::weak]] int {name}() {{ return 0; }}\n'
        for name in sorted(names | LOOKED_UP_BY_NAME)
    )
    output.write_text("".join(stubs))


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
