"""The kernels' tests once more, on a build with AddressSanitizer."""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

for module in ("ninja", "pybind11", "setuptools"):
    pytest.importorskip(module)

ROOT = Path(__file__).parents[2]
# The sanitizer does not see the masked loads of AVX. With 128-bit vectors each lane is loaded by itself.
BUILD = {"x86_64": "sse2", "aarch64": "neon"}.get(platform.machine())
RUN_TESTS = """
import sys, pytest
import fastdims.native
from fastdims.native import library

folder, build = sys.argv[1:]
fastdims.native.__path__[:] = [folder]
sys.modules.pop(f"fastdims.native._{build}", None)
library.instruction_sets = lambda: [build]
with library.use_instruction_set(build):
    sys.exit(pytest.main(["tests/native/test_kernels.py", "-qxs", "-k", "shared", "-p", "no:cacheprovider"]))
"""


def gcc_library(name):
    found = subprocess.run(["g++", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()
    return found if Path(found).is_absolute() else pytest.skip(f"needs {name}")


@pytest.mark.skipif(sys.platform != "linux" or not (BUILD and shutil.which("g++")), reason="needs GCC")
def test_no_kernel_leaves_its_memory(tmp_path):
    preloaded = f"{gcc_library('libasan.so')} {gcc_library('libstdc++.so')}"
    building = {
        "CXX": "g++",
        "CXXFLAGS": "-fsanitize=address -O1 -finline-limit=50",
        "FASTDIMS_INSTRUCTION_SETS": BUILD,
        "FASTDIMS_SKIP_CUDA_BUILD": "1",
    }
    folders = ["--build-lib", tmp_path, "--build-temp", tmp_path / "objects"]
    subprocess.run(
        [sys.executable, "setup.py", "build_ext", *folders], cwd=ROOT, env=os.environ | building, check=True
    )

    running = {
        "LD_PRELOAD": preloaded,
        "ASAN_OPTIONS": "detect_leaks=0",
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_WAIT_POLICY": "passive",
    }
    command = [sys.executable, "-c", RUN_TESTS, tmp_path / "fastdims" / "native", BUILD]
    finished = subprocess.run(command, cwd=ROOT, env=os.environ | running, capture_output=True, text=True)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    assert " passed" in finished.stdout and "skipped" not in finished.stdout
