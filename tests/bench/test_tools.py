"""The GPU check and the report, rehearsed at tiny sizes; and the launches that a step takes."""

import json
import os
import subprocess
import sys

import pytest

from bench import gpu_check, report


@pytest.fixture(autouse=True)
def _not_a_worker(monkeypatch):
    """pytest-benchmark times nothing in a process that looks like one of xdist's."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def run_check(out, *arguments):
    command = [sys.executable, "-m", "bench.gpu_check", out, "--rehearse", *arguments]
    code = subprocess.run(command, cwd=gpu_check.ROOT).returncode
    return code, {
        name: entry["outcome"] for name, entry in json.loads((out / "check.json").read_text()).items()
    }


def test_every_benchmark_runs_and_is_reported(tmp_path):
    results = tmp_path / "results.json"
    command = gpu_check.pytest("bench", "--tiny", f"--results={results}")
    run = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]

    page = tmp_path / "benchmarks.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n")
    report.write([results], tmp_path)
    case = json.loads(results.read_text())["cases"]["training step: paper"]
    row = next(line for line in page.read_text().splitlines() if line.startswith("| training step: paper"))
    assert f"{case['eager']['seconds'] / case['fastdims']['seconds']:.1f}x" in row
    assert "stale" not in page.read_text()
    assert page.read_text().endswith("after\n")
    assert "training step: paper" in (tmp_path / "speedups.svg").read_text()


def test_the_check_goes_on_past_a_failure(tmp_path):
    code, outcomes = run_check(tmp_path, "--tests", "tests/absent.py", "--benchmarks", "bench/test_model.py")
    assert (code, outcomes) == (1, {"tests/absent.py": "failed", "bench/test_model.py": "passed"})
    assert json.loads((tmp_path / "results.json").read_text()).keys() >= {"hardware", "versions", "cases"}


def test_each_sanitizer_runs_the_tests_and_its_finding_is_a_failure(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\n[ "$1" = --tool=memcheck ] || exit 1\nshift 3\nexec "$@"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    file = "tests/ops/test_linear.py"
    code, outcomes = run_check(tmp_path, "--sanitize", "--tests", file)
    assert (code, outcomes) == (1, {f"memcheck {file}": "passed", f"racecheck {file}": "failed"})


def test_the_check_ends_a_process_that_hangs(tmp_path):
    check = gpu_check.Check(tmp_path)
    check.run(
        "hangs", [sys.executable, "-c", "import time; time.sleep(600)"], gpu_check.time.monotonic() + 0.2
    )
    assert check.outcomes["hangs"]["outcome"] == "out of time"


def test_launches_a_step():
    counts = pytest.importorskip("bench.launches").table()
    assert counts["training step"]["fastdims"] < 150
    assert counts["search step"]["fastdims"] <= 6
