"""Compiles the workloads' large generated kernels for sm_90 with the real NVRTC, and checks them.

It launches none of them, so the simulated GPU will do. A kernel's traffic is counted from the
accesses that its source was written with; their widths and any spills are the compiler's word.
"""

import ctypes
import functools
import gc
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

import _lowtide_testing
import torch
from torch import nn

import reporting
import workloads
from lowtide import ORTModule
from measure import MIB

H100 = (132, 227 << 10)  # Multiprocessors, and a block's shared memory.
LARGE_BYTES = 64 * MIB
MAX_TRAFFIC = 1.15
BUDGETS = ("auto", "min")
# As in orttraining/kernels/nvrtc.cc. NVRTC's cache would need a real driver.
_OPTIONS = ("--gpu-architecture=sm_90", "--std=c++17", "--fmad=false", "--no-cache")
_WIDE_ACCESS = re.compile(r"\b(?:ld|st)(?:\.global)?(?:\.nc)?\.(?:v4\.[bfsu]32|v2\.[bfsu]64)\b")


class Code(NamedTuple):
    registers: int
    spilled_bytes: int  # With any other use of the stack.
    wide_accesses: int


class Kernel(NamedTuple):
    ops: list[str]
    source: str
    moved: int
    moved_narrowly: int
    needed: int

    @property
    def name(self) -> str:
        names = dict.fromkeys(op.split(".")[1].strip("_") for op in self.ops)
        return " ".join(name for name in names if name not in ("view", "to_copy"))[:60]

    def faults(self) -> list[str]:
        code = compiled(self.source)
        checks = {
            # Rows of weights and statistics may take any way.
            "narrow accesses": not code.wide_accesses or self.moved_narrowly > self.moved / 100,
            "spills": code.spilled_bytes > 0,
            "too much traffic": self.moved > MAX_TRAFFIC * self.needed,
        }
        return [fault for fault, is_there in checks.items() if is_there]


@functools.cache
def _nvrtc() -> ctypes.CDLL:
    """By its path, since the simulator's stand-in has the same name."""
    packages = Path(torch.__file__).parents[1]
    path = max(packages.glob("nvidia/*/lib/libnvrtc.so.*"))
    return ctypes.CDLL(str(path), os.RTLD_NOW | os.RTLD_DEEPBIND)


def _text_of(program: ctypes.c_void_p, getter: str) -> str:
    size = ctypes.c_size_t()
    getattr(_nvrtc(), getter + "Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(_nvrtc(), getter)(program, text)
    return text.value.decode()


@functools.cache
def compiled(source: str) -> Code:
    program = ctypes.c_void_p()
    _nvrtc().nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"fused.cu", 0, None, None)
    options = [option.encode() for option in (*_OPTIONS, "--ptxas-options=-v")]
    try:
        array = (ctypes.c_char_p * len(options))(*options)
        status = _nvrtc().nvrtcCompileProgram(program, len(options), array)
        log = _text_of(program, "nvrtcGetProgramLog")
        if status != 0:
            raise RuntimeError(log)
        ptx = _text_of(program, "nvrtcGetPTX")
    finally:
        _nvrtc().nvrtcDestroyProgram(ctypes.byref(program))
    (registers,) = re.findall(r"Used (\d+) registers", log)
    stack = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", log)
    return Code(int(registers), max(map(int, stack)), len(_WIDE_ACCESS.findall(ptx)))


def large_kernels(graph_text: str) -> list[Kernel]:
    """For each source, its launch with the most traffic for what it needs."""
    launches = [Kernel(*each) for each in _lowtide_testing.cuda_launches(graph_text, *H100)]
    large = [kernel for kernel in launches if kernel.moved > LARGE_BYTES]
    large.sort(key=lambda kernel: kernel.moved / kernel.needed)
    return list({kernel.source: kernel for kernel in large}.values())


def kernels_of(name: str, budget: str) -> list[Kernel]:
    workload = workloads.build(name, "cuda", full=True)
    for module in list(workload.model.modules()):  # More layers would only repeat their kernels.
        if isinstance(module, nn.ModuleList) and name != "resnet":
            del module[2:]
    wrapper = ORTModule(workload.model, memory_budget=budget)
    workload.step(wrapper)
    session = wrapper._lowtide_engine._root.whole.latest
    if session is None:
        raise RuntimeError(f"{name} did not run as one graph")
    return large_kernels(_lowtide_testing.graph_text(session))


def run(name: str, verdicts: reporting.Verdicts) -> None:
    kernels: dict[str, Kernel] = {}
    for budget in BUDGETS:
        gc.collect()
        kernels |= {kernel.source: kernel for kernel in kernels_of(name, budget)}
    table = [[name, "MiB", "of what it needs", "registers", "faults"]]
    table += [
        [
            kernel.name,
            f"{kernel.moved / MIB:,.0f}",
            f"{kernel.moved / kernel.needed:.2f}",
            str(compiled(kernel.source).registers),
            ", ".join(kernel.faults()),
        ]
        for kernel in kernels.values()
    ]
    reporting.print_table(table)
    verdicts.add(
        bool(kernels) and not any(kernel.faults() for kernel in kernels.values()),
        f"{name}: 16-byte accesses, no spills, and at most {MAX_TRAFFIC} of the needed traffic",
    )


def main() -> int:
    parser = reporting.make_parser(__doc__)
    parser.set_defaults(full=True)
    options = reporting.start(parser, (*workloads.NAMES, workloads.LORA))
    verdicts = reporting.Verdicts()
    for name in options.names:
        with verdicts.surviving(name):
            run(name, verdicts)
    return verdicts.finish()


if __name__ == "__main__":
    sys.exit(main())
