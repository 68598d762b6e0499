"""The GPU path, on a mock CUDA driver under the real CUDA build of torch."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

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


@pytest.mark.parametrize(
    ("file", "options"), [("graphs", "--values"), ("trust", "--values"), ("callers", "")]
)
def test_the_tests_that_need_a_gpu(file, options):
    done = on_stand_in(options, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"tests/gpu/test_{file}.py")
    assert " passed" in done.stdout and " skipped" not in done.stdout
