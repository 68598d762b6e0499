"""setup.py, with stand-ins for the compilers."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

for module in ("ninja", "pybind11", "setuptools"):
    pytest.importorskip(module)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the stand-ins are shell scripts")

ROOT = Path(__file__).parents[2]
WRITES_ITS_OUTPUT = 'for output; do :; done; touch "$output"'
NVCC_11_5 = f"""
case "$*" in
    --list-gpu-code) printf 'sm_52\\nsm_75\\nsm_80\\nsm_86\\nsm_87\\n' ;;
    --dryrun*) ;;
    *compute_89* | *compute_90*) echo "nvcc fatal: Unsupported gpu architecture"; exit 1 ;;
    *) echo "$*" > "$CUDA_HOME/arguments"; {WRITES_ITS_OUTPUT} ;;
esac
"""


@pytest.fixture
def build(tmp_path):
    """Builds in place with these scripts as the compilers, and returns the names of what was built."""
    project = tmp_path / "a project"
    shutil.copytree(ROOT / "csrc", project / "csrc")
    shutil.copy(ROOT / "setup.py", project)
    for package in ("video", "native"):
        (project / "fastdims" / package).mkdir(parents=True)
    (project / "setup.cfg").write_text("[options]\npackages = fastdims\n")
    (tmp_path / "bin").mkdir()

    def run(*, nvcc, compiler=WRITES_ITS_OUTPUT, **variables):
        for name, script in {"nvcc": nvcc, "c++": compiler}.items():
            (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{script}\n")
            (tmp_path / "bin" / name).chmod(0o755)
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("FASTDIMS_")}
        variables |= {"CUDA_HOME": str(tmp_path), "CXX": str(tmp_path / "bin" / "c++")}
        command = [sys.executable, "setup.py", "build_ext", "--inplace"]
        subprocess.run(command, cwd=project, env=inherited | variables, check=True)
        return {path.name.split(".")[0] for path in project.glob("fastdims/*/*.so")}

    return run


def test_an_old_nvcc_builds_the_architectures_that_it_knows(build, tmp_path):
    assert "_frames" in build(nvcc=NVCC_11_5)
    codes = re.findall(r",code=(\w+)", (tmp_path / "arguments").read_text())
    assert codes == ["sm_80", "sm_86", "compute_86"]


@pytest.mark.parametrize("nvcc", ["exit 1", "echo sm_35", '[ "$1" != -std=c++17 ] && echo sm_80'])
def test_a_failed_cuda_build_does_not_fail_the_install(build, nvcc):
    assert "_frames" not in build(nvcc=nvcc)


def test_a_switch_skips_the_cuda_build(build):
    assert "_frames" not in build(nvcc=NVCC_11_5, FASTDIMS_SKIP_CUDA_BUILD="1")


def test_the_cpu_kernels_are_built_for_each_instruction_set(build):
    built = build(nvcc="exit 1", FASTDIMS_INSTRUCTION_SETS="avx2,avx512")
    assert built == {"_avx2", "_avx512"}


def test_with_no_working_compiler_the_install_goes_on(build):
    assert build(nvcc="exit 1", compiler="exit 127") == set()
