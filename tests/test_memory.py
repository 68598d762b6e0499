"""The process settings that every command applies."""

import subprocess
import sys

import pytest


def test_a_tuned_process_that_loaded_triton_ends_in_silence():
    pytest.importorskip("triton")
    program = "from fastdims.memory import tune_memory; tune_memory(); import triton"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stderr == ""
