"""A kernel or a graph runs only once it has checked itself, and what fails is replaced by PyTorch's path."""

import logging
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from pathlib import Path

import pytest
import torch

import fastdims
from fastdims import Summarizer
from fastdims.model.graphs import Graphs
from fastdims.ops import trust, use_backend
from fastdims.runtime import verdicts
from fastdims.runtime.capture import capture, on_stream
from fastdims.settings import OptimizerSettings
from fastdims.training.step import TrainingStep
from tests.oracle import assert_near
from tests.tiny import mixed_batch, twins

triton = pytest.importorskip("triton")
pytestmark = pytest.mark.cuda

MODEL = Path(__file__).parents[1] / "fixtures" / "model-format-1"
ARTICLE = "The mayor opened a new bridge over the river on Monday."


def notes(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def small_lstm(device):
    lstm, x = fastdims.nn.BiLSTM(8, 16).to(device), torch.randn(2, 4, 8, device=device)
    return torch.no_grad()(lambda: lstm(x)[0])


def write_ones(*arguments, **options):
    for argument in (*arguments, *options.values()):
        if isinstance(argument, torch.Tensor) and argument.is_floating_point():
            argument.detach().fill_(1)


def fail_to_compile(*_, **__):
    raise triton.CompilationError("", None, "a planted error")


@pytest.mark.parametrize(
    ("fault", "cause"), [(write_ones, "its results"), (fail_to_compile, "planted error")]
)
def test_a_broken_kernel_still_gives_the_right_summary(launches, caplog, fault, cause):
    launched = launches.launched
    launches.planted["bilstm"] = fault
    expected = Summarizer.from_pretrained(MODEL, "cpu", beams=2, max_length=3)(ARTICLE).summary
    summarizer = Summarizer.from_pretrained(MODEL, "cuda", beams=2, max_length=3)
    assert summarizer(ARTICLE).summary == expected != ""
    [note] = notes(caplog)
    assert "BiLSTM" in note and cause in note and "\n" not in note
    launched.clear()
    assert summarizer(ARTICLE).summary == expected
    assert launched and not any("bilstm" in module for module in launched)


def test_no_c_compiler_still_gives_the_right_summary(launches, caplog, monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    expected = Summarizer.from_pretrained(MODEL, "cpu")(ARTICLE).summary
    assert Summarizer.from_pretrained(MODEL, "cuda")(ARTICLE).summary == expected != ""
    [note] = notes(caplog)
    assert "C compiler" in note and launches.launched == []


def test_a_verdict_is_reached_once_for_all_threads_and_processes(device, checks, start_a_new_process):
    run = small_lstm(device)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: run(), range(4)))
    start_a_new_process()
    run()
    assert checks == ["BiLSTM kernel"]
    verdicts.forget(torch.device("cuda", 0))
    run()
    assert len(checks) == 2


@pytest.mark.parametrize(
    ("error", "trials"), [(ValueError("wrong"), 1), (torch.OutOfMemoryError("CUDA out of memory"), 2)]
)
def test_only_a_lasting_failure_is_cached(device, launches, checks, start_a_new_process, error, trials):
    def fail(*_, **__):
        raise error

    launches.planted["bilstm"], run = fail, small_lstm(device)
    for _ in range(2):
        start_a_new_process()
        run(), run()
    assert len(checks) == trials


def test_a_cache_that_cannot_be_written_costs_only_the_check(device, checks, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("FASTDIMS_CACHE", str(tmp_path / "file"))
    run = small_lstm(device)
    run(), run()
    assert len(checks) == 1 and [verdict.fault for verdict in verdicts.consulted().values()] == [None]


@pytest.mark.parametrize(("ours", "library"), [(1.0, 2.0), (2.0, 1.0)])
def test_the_faster_path_runs_unless_an_earlier_choice_is_pinned(
    device, launches, monkeypatch, ours, library
):
    times, run, launched = [library, ours], small_lstm(device), launches.launched
    monkeypatch.setattr(trust, "time_as_graph", lambda *_: times.pop())
    run()
    [(case, chosen)] = trust.choices().items()
    launched.clear()
    run()
    assert chosen == bool(launched) == (ours < library)
    launched.clear()
    with trust.pinned({case: not chosen}):
        run()
        assert trust.choices() == {case: not chosen}
    assert bool(launched) != chosen


@pytest.mark.parametrize("setting", ["on", "off"])
def test_the_environment_decides_with_no_check(device, launches, checks, monkeypatch, setting):
    monkeypatch.setenv("FASTDIMS_KERNELS", setting)
    small_lstm(device)()
    assert (bool(launches.launched), checks) == (setting == "on", [])


def test_no_check_runs_inside_a_capture(device, checks):
    run, stream = small_lstm(device), torch.cuda.Stream()
    with use_backend("torch"), on_stream(stream):
        expected = run()
    graph, actual = capture(run, stream)
    graph.replay()
    assert checks == []
    assert_near(actual, expected, torch.float32)


def test_a_check_leaves_the_random_state_and_the_callers_modes_alone(device, checks):
    run = small_lstm(device)
    before = torch.get_rng_state(), torch.cuda.get_rng_state()
    with torch.inference_mode(), torch.autocast("cuda", torch.bfloat16):
        assert run().dtype == torch.bfloat16
    assert all(map(torch.equal, before, (torch.get_rng_state(), torch.cuda.get_rng_state())))
    assert len(checks) == 1 and [verdict.fault for verdict in verdicts.consulted().values()] == [None]


def test_checking_a_graph_does_not_change_the_training(device, start_a_new_process, monkeypatch):
    monkeypatch.setenv("FASTDIMS_KERNELS", "off")
    model, runs = twins("coverage", device, dropout=0.3)[0], []
    for _ in ("checked", "cached"):
        start_a_new_process()
        torch.manual_seed(0)
        step = TrainingStep(deepcopy(model), OptimizerSettings(), device, torch.float32)
        runs.append(torch.stack([step(mixed_batch(device, seed)) for seed in range(4)]))
        assert [verdict.fault for verdict in verdicts.consulted().values()] == [None]
    assert_near(*runs, torch.float32)


def test_a_graph_that_replays_wrongly_is_not_used(device, caplog):
    def stages(batch):
        yield batch.source_length * (2.0 if torch.cuda.is_current_stream_capturing() else 1.0)

    run, batch = Graphs(device, "a graph", "of lengths"), mixed_batch(rows=4)
    for _ in range(4):
        assert [result.tolist() for result in run(stages, batch)] == [batch.source_length.tolist()]
    [note] = notes(caplog)
    assert "a graph (of lengths)" in note and "differ by 100%" in note


def test_a_graph_that_cannot_be_captured_is_not_used(device, caplog):
    def stages(batch):
        noise = torch.rand(1, device=device)
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError("not in a capture")
        yield batch.source_length + 0 * noise

    run, batch = Graphs(device, "a graph", "of lengths"), mixed_batch(rows=4)
    for _ in range(4):
        assert [result.tolist() for result in run(stages, batch)] == [batch.source_length.tolist()]
    [note] = notes(caplog)
    assert "not in a capture" in note


@pytest.mark.parametrize(
    ("first", "second", "expected"), [(1.0, 2.0, "first"), (2.0, 1.0, "second"), (4.0, 5.0, None)]
)
def test_the_faster_of_two_designs_runs_and_can_be_pinned(
    device, checks, monkeypatch, first, second, expected
):
    monkeypatch.setattr(trust.Kernel, "by_name", {})
    times, like = {"first": first, "second": second}, torch.zeros(1, device=device)
    designs = [trust.Kernel(name, trial=None, timed=True) for name in times]
    monkeypatch.setattr(
        trust.Kernel,
        "check",
        lambda kernel, *_: verdicts.Verdict(None, times[kernel.name], library_milliseconds=3.0),
    )

    def chosen():
        return getattr(trust.fastest(designs, like, widths={}, counts={}), "name", None)

    assert chosen() == expected
    recorded = {case: runs for case, runs in trust.choices().items() if case.split()[0] in times}
    assert [case.split()[0] for case, runs in recorded.items() if runs] == ([expected] if expected else [])
    with trust.pinned({case: case.startswith("second") for case in recorded}):
        assert chosen() == "second"
