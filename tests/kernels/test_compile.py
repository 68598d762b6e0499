"""Every kernel compiles for each GPU within its limits.

A module `cases_*.py` beside this one has two tables, each from an architecture to the names of its functions
to compile for it: `PAPER` (bf16 at the presets' sizes, which must neither spill nor serialise the
tensor cores) and `OTHERS`. It may also have `REPEATS`, cases that must compile nothing new after those.
"""

import json
import os
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

SHARED_MEMORY = pytest.importorskip("tests.kernels.compiler").SHARED_MEMORY
MODULES = [f"tests.kernels.{path.stem}" for path in sorted(Path(__file__).parent.glob("cases_*.py"))]


@pytest.mark.compiles
@pytest.mark.parametrize("architecture", SHARED_MEMORY)
@pytest.mark.parametrize("module", MODULES)
def test_kernels_fit(module, architecture):
    cases = import_module(module)
    paper = cases.PAPER.get(architecture, [])
    repeats = getattr(cases, "REPEATS", {}).get(architecture, [])
    names = [*paper, *cases.OTHERS.get(architecture, []), *repeats]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, "-m", "tests.kernels.compiler", str(architecture), module, *names]
    result = subprocess.run(
        command, env=environment, cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr

    kernels = [json.loads(line) for line in result.stdout.splitlines()]
    assert {kernel["case"] for kernel in kernels} == set(names)
    assert not [kernel for kernel in kernels if kernel["shared"] > SHARED_MEMORY[architecture]]
    at_paper_sizes = [kernel for kernel in kernels if kernel["case"] in paper]
    assert not [kernel for kernel in at_paper_sizes if kernel["spilled"] or kernel["serialised"]]
    assert not [kernel for kernel in at_paper_sizes if kernel["products"] and not kernel["tensor_cores"]]
    compiled = {kernel["hash"] for kernel in at_paper_sizes}
    assert not [kernel for kernel in kernels if kernel["case"] in repeats and kernel["hash"] not in compiled]
