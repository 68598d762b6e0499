"""The GPU check, rehearsed at tiny sizes."""

import json
import os
import subprocess
import sys

import pytest

from bench import gpu_check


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


def test_the_check_goes_on_past_a_failure(tmp_path):
    code, outcomes = run_check(tmp_path, "--tests", "tests/absent.py", "--benchmarks", "bench/test_model.py")
    assert (code, outcomes) == (1, {"tests/absent.py": "failed", "bench/test_model.py": "passed"})
    assert json.loads((tmp_path / "results.json").read_text()).keys() >= {"hardware", "versions", "cases"}


def test_each_sanitizer_runs_the_tests_and_its_finding_is_a_failure(tmp_path, monkeypatch):
    stand_in = tmp_path / "compute-sanitizer"
    stand_in.write_text('#!/bin/sh\n[ "$1" = --tool=memcheck ] || exit 1\nshift 3\nexec "$@"\n')
    stand_in.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    file = "tests/nn/test_hubness.py"
    code, outcomes = run_check(tmp_path, "--sanitize", "--tests", file)
    assert (code, outcomes) == (1, {f"memcheck {file}": "passed", f"racecheck {file}": "failed"})


def test_the_check_ends_a_process_that_hangs(tmp_path):
    check = gpu_check.Check(tmp_path)
    check.run(
        "hangs", [sys.executable, "-c", "import time; time.sleep(600)"], gpu_check.time.monotonic() + 0.2
    )
    assert check.outcomes["hangs"]["outcome"] == "out of time"


def test_an_outcome_is_on_the_disk_as_soon_as_it_is_known(tmp_path):
    check, deadline = gpu_check.Check(tmp_path), gpu_check.time.monotonic() + 60
    reads_the_first = f"import json; assert json.load(open({str(tmp_path / 'check.json')!r}))['first']"
    check.run_together([{"first": ["true"], "second": [sys.executable, "-c", reads_the_first]}], deadline)
    assert check.outcomes["second"]["outcome"] == "passed"


@pytest.mark.parametrize(("gigabytes", "workers"), [(2, 1), (16, 4), (1024, 64)])
def test_workers_are_capped_by_memory(monkeypatch, gigabytes, workers):
    monkeypatch.setattr(os, "sysconf", {"SC_PHYS_PAGES": gigabytes, "SC_PAGE_SIZE": 2**30}.get)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    monkeypatch.setattr(gpu_check.Path, "exists", lambda _: False)
    assert gpu_check.worker_count() == workers
