"""The kernels among threads and processes."""

import _thread
import multiprocessing
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch

from fastdims import native
from fastdims.model.predictor import Predictor
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep
from tests.tiny import mixed_batch, twins

pytestmark = pytest.mark.skipif(not native.is_loaded(), reason=native.cpu_path().reason)


@pytest.fixture
def model():
    return twins("coverage", "cpu", vocab_size=3000, hidden_size=48, embedding_size=40)[0]


def train_and_search(model, batch):
    step = TrainingStep(deepcopy(model), OptimizerSettings())
    losses = [step(batch) for _ in range(2)]
    found = Predictor(step.model, SearchSettings(max_length=4))(batch)
    return [*losses, step.optimizer.master, found.tokens, found.scores]


def test_the_same_bytes_from_any_python_thread(model, use_threads, all_jobs_shared):
    use_threads(3)
    batch = mixed_batch(rows=40)
    expected = train_and_search(model, batch)
    with ThreadPoolExecutor(3, initializer=use_threads, initargs=(3,)) as pool:
        for actual in pool.map(train_and_search, [model] * 3, [batch] * 3):
            assert all(map(torch.equal, actual, expected))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_threads_of_its_own(use_threads):
    """It runs no parallel op of torch's, which would wait for the parent's threads."""
    use_threads(2)
    left, right, expected, actual = torch.randn(4, 300, 300)
    native.call("matmul", left=left, right=right, bias=None, out=expected)

    def multiply_again():
        native.call("matmul", left=left, right=right, bias=None, out=actual)
        os._exit(actual.tolist() != expected.tolist())

    child = multiprocessing.get_context("fork").Process(target=multiply_again, daemon=True)
    child.start()
    child.join(timeout=60)
    child.kill()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_the_threads_are_torchs_own_and_as_many():
    script = """
import os, torch
from fastdims import native

left, right, out = torch.empty(3, 300, 300)
for threads in (1, 3):
    torch.set_num_threads(threads)
    before = len(os.listdir("/proc/self/task"))
    native.call("matmul", left=left, right=right, bias=None, out=out)
    started = len(os.listdir("/proc/self/task")) - before
    torch.ones(1_000_000).exp()
    print(started, len(os.listdir("/proc/self/task")) - before)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert printed.stdout.splitlines() == ["0 0", "2 2"]


def test_another_thread_can_run_and_interrupt_a_search(model, monkeypatch):
    """The timer can only fire while the GIL is released, and the search would take many seconds."""
    predictor = Predictor(model, SearchSettings(min_length=1024, max_length=1024))
    call, scores = native.call, []

    def call_with_timer(kernel, **arguments):
        if kernel == "search":
            scores.append(arguments["scores"].fill_(torch.nan))
            threading.Timer(0.1, _thread.interrupt_main).start()
        call(kernel, **arguments)

    monkeypatch.setattr(native, "call", call_with_timer)
    with pytest.raises(KeyboardInterrupt):
        predictor(mixed_batch(rows=200))
    assert scores[0].isnan().all()  # it never got to the end


def test_the_callers_handling_of_denormals_is_left_as_it_was(model):
    train_and_search(model, mixed_batch())
    assert torch.tensor(1e-30) * torch.tensor(1e-10) > 0
