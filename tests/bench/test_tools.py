"""The benchmarks and the report, rehearsed at tiny sizes; and the launches that a step takes."""

import json
import subprocess

import pytest

from bench import gpu_check, report


@pytest.fixture(autouse=True)
def _not_a_worker(monkeypatch):
    """pytest-benchmark times nothing in a process that looks like one of xdist's."""
    monkeypatch.delenv("PYTEST_XDIST_WORKER", raising=False)


def test_every_benchmark_runs_and_is_reported(tmp_path):
    results = tmp_path / "results.json"
    command = gpu_check.pytest("bench", "--tiny", f"--results={results}")
    run = subprocess.run(command, cwd=gpu_check.ROOT, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout[-4000:]

    page = tmp_path / "results.md"
    page.write_text("before\n<!-- results -->\nstale\n<!-- end of results -->\nafter\n")
    report.write([results], tmp_path)
    case = json.loads(results.read_text())["cases"]["training step: paper 16"]
    row = next(line for line in page.read_text().splitlines() if line.startswith("| training step: paper 16"))
    assert f"{case['eager']['seconds'] / case['fastdims']['seconds']:.1f}x" in row
    assert "stale" not in page.read_text()
    assert page.read_text().endswith("after\n")
    assert "training step: paper 16" in (tmp_path / "speedups.svg").read_text()


def test_launches_a_step():
    counts = pytest.importorskip("bench.launches").table()
    assert counts["training step"]["fastdims"] < 150
    assert counts["search step"]["fastdims"] <= 6
