"""The GPU path, on a mock CUDA driver under the real CUDA build of torch."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.corpora import text_rows, write_rows
from tests.stand_in_gpu.run import why_unavailable

pytestmark = [
    pytest.mark.skipif(bool(why_unavailable()), reason=why_unavailable() or ""),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the real GPU runs these tests"),
]


def on_stand_in(options, *arguments, status=0, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "tests.stand_in_gpu.run", *options.split(), "--", *map(str, arguments)]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[2], env=inherited | variables, capture_output=True, text=True
    )
    assert done.returncode == status, done.stdout[-5000:] + done.stderr[-5000:]
    return done


def pass_on_stand_in(options, file, *selection, **variables):
    command = ["-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/gpu/test_{file}.py", *selection]
    done = on_stand_in(options, *command, **variables)
    assert " passed" in done.stdout and " skipped" not in done.stdout
    return done


@pytest.mark.parametrize(
    ("file", "options"), [("graphs", "--values"), ("trust", "--values"), ("callers", "")]
)
def test_the_checks_and_the_graphs(file, options):
    pass_on_stand_in(options, file)


def test_every_command_through_the_library_and_replayed_graphs():
    pass_on_stand_in("--values --sm 80", "commands", FASTDIMS_KERNELS="off")


@pytest.mark.compiles
def test_training_compiles_and_launches_the_kernels():
    done = pass_on_stand_in("--sm 90", "commands", "-k", "training_resuming")
    assert int(re.search(r"(\d+) Triton launches", done.stderr)[1]) > 100


def test_a_default_training_step_takes_at_most_100_launches():
    assert 50 < int(on_stand_in("", "-m", "tests.stand_in_gpu.count_launches").stdout) <= 100


def test_with_no_c_compiler_torchs_own_triton_kernels_stay_off_too(tmp_path):
    script = "import torch; from fastdims.runtime.device import pick_device\n"
    script += "x = torch.ones(4, 8, 1, device=pick_device()); x.bmm(x.mT)"
    done = on_stand_in("", "-c", script, CC="no-such-compiler", TRITON_CACHE_DIR=str(tmp_path))
    assert "needs a C compiler" in done.stderr


def test_running_out_of_memory_is_one_line(tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", text_rows(20))
    command = ["-m", "fastdims", "train", rows, "--out", tmp_path / "model", "--set=hidden_size=2048"]
    done = on_stand_in("--gib 1", *command, status=1, FASTDIMS_KERNELS="off")
    assert "error: the GPU ran out of memory" in done.stderr and "Traceback" not in done.stderr
