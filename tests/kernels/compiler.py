"""Compiles the kernels that a case launches, for an absent GPU. Uses private APIs of triton 3.6 to 3.9.

    python -m tests.kernels.compiler 90 tests.kernels.cases_model paper_training

A case is a function that calls ops on full-size CPU tensors. Each launch goes through the real launcher and
the real JIT, and is compiled in place of being run. One line of JSON a kernel says what it needs.
"""

import json
import re
import subprocess
import sys
import tempfile
from functools import cache
from importlib import import_module

import triton
from triton.backends.compiler import GPUTarget

from fastdims.ops import dispatch, use_backend

# The most shared memory that one block can opt in to, from the CUDA C++ Programming Guide.
SHARED_MEMORY = {80: 163 * 1024, 89: 99 * 1024, 90: 227 * 1024}


class AbsentGPU:
    def __init__(self, architecture):
        self.architecture = architecture

    def get_current_target(self):
        return GPUTarget("cuda", self.architecture, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compiled_by(case, architecture):
    kernels, run = {}, triton.JITFunction.run

    def compile_only(function, *args, grid, warmup, **kwargs):
        assert all(size < 2**16 for size in grid[1:]), f"{function.__name__}: the grid {grid} is too large"
        kernel = run(function, *args, grid=grid, warmup=True, **kwargs)
        kernels[kernel.hash] = kernel

    triton.runtime.driver.set_active(AbsentGPU(architecture))
    dispatch._SHARED_MEMORY_WITHOUT_GPU = SHARED_MEMORY[architecture]
    triton.JITFunction.run = compile_only
    try:
        with use_backend("triton"):
            case()
    finally:
        triton.JITFunction.run = run
    return list(kernels.values())


@cache
def resources(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
        code = ""
        if "wgmma.mma_async" in kernel.asm["ptx"]:
            command = [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
            code = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    return {
        "kernel": kernel.name,
        "hash": kernel.hash,
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "products": "tt.dot" in kernel.asm["ttir"],
        "tensor_cores": re.search(r"mma\.sync|wgmma\.mma_async", kernel.asm["ptx"]) is not None,
        # Where ptxas cannot prove it safe to overlap them, it waits after every one.
        "serialised": code.count("WARPGROUP.DEPBAR") >= code.count("HGMMA") > 1,
    }


if __name__ == "__main__":
    architecture, module, *names = sys.argv[1:]
    for name in names:
        for kernel in compiled_by(getattr(import_module(module), name), int(architecture)):
            print(json.dumps({"case": name} | resources(kernel)), flush=True)
