"""The whole GPU check, with the most important results first. It needs no network and no install.

    python -m bench.gpu_check OUT
    python -m bench.gpu_check OUT --sanitize    # only the kernels' tests, under compute-sanitizer

1. Correctness: `fastdims doctor`, and the tests on CUDA.
2. The training step and the search, beside the baselines.
3. The other benchmarks.

Every file runs in a process of its own, so a failure, a poisoned CUDA context or a hang costs only that file.
OUT gets `check.json` (each file's outcome), `results.json` (timings, hardware, versions) and `log.txt`. All
three are written as results come, so a check that is cut short keeps what it had.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/ops",
    "tests/model",
    "tests/gpu",
    "tests/nn",
    "tests/training/test_step.py",
    "tests/citizenship",
]
SANITIZED = ["tests/ops", "tests/nn/test_bilstm.py", "tests/model/test_dims.py", "tests/video/test_cuda.py"]
NEEDS_THE_EXTENSION = "tests/video/test_cuda.py"
HEADLINE = "bench/test_model.py"
WORKER_BYTES = 4 * 2**30
"""Of the host's memory. A process that compiles the baseline has been seen to take 2.8 GiB."""

Command = list[str]


def files(paths: Sequence[str]) -> list[str]:
    found = (
        sorted(path.rglob("test_*.py")) if path.is_dir() else [path] for path in map(ROOT.joinpath, paths)
    )
    return list(dict.fromkeys(str(path.relative_to(ROOT)) for paths in found for path in paths))


def worker_count() -> int:
    memory, container_limit = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"),
        Path("/sys/fs/cgroup/memory.max"),
    )
    if container_limit.exists() and (limit := container_limit.read_text().strip()).isdecimal():
        memory = min(memory, int(limit))
    return max(1, min(len(os.sched_getaffinity(0)), memory // WORKER_BYTES))


class Check:
    def __init__(self, out: Path) -> None:
        self.out, self.outcomes, self._writing = out, {}, threading.Lock()
        out.mkdir(parents=True, exist_ok=True)
        for name in ("check.json", "results.json", "log.txt"):
            (out / name).unlink(missing_ok=True)

    def run(self, name: str, command: Command, deadline: float, *, one_thread: bool = False) -> bool:
        """Whether it passed."""
        start, outcome, output = time.monotonic(), "not started: out of time", ""
        if start < deadline:
            outcome, output = _run(command, seconds=deadline - start, one_thread=one_thread)
        with self._writing:
            self.outcomes[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
            (self.out / "check.json").write_text(json.dumps(self.outcomes, indent=1) + "\n")
            with (self.out / "log.txt").open("a") as log:
                log.write(f"\n===== {name}: {outcome} =====\n{output}")
            print(f"{name}: {outcome} ({self.outcomes[name]['seconds']} s)", flush=True)
        return outcome == "passed"

    def run_together(self, jobs: Sequence[dict[str, Command]], deadline: float) -> None:
        """Jobs start in order, as many at once as fit. The commands of one job run one after another."""

        def run_job(job: dict[str, Command]) -> None:
            for name, command in job.items():
                self.run(name, command, deadline, one_thread=True)

        with ThreadPoolExecutor(worker_count()) as pool:
            list(pool.map(run_job, jobs))


def _run(command: Command, *, seconds: float, one_thread: bool) -> tuple[str, str]:
    paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
    }
    if one_thread:
        environment |= {"OMP_NUM_THREADS": "1", "TORCHINDUCTOR_COMPILE_THREADS": "1"}
    process = subprocess.Popen(
        command,
        cwd=ROOT,
        env=environment,
        process_group=0,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGKILL)
        output, _ = process.communicate()
        return "out of time", output
    if "process didn't terminate successfully" in output:  # compute-sanitizer can then still exit with 0
        return "failed", output
    return {0: "passed", 5: "skipped"}.get(process.returncode, "failed"), output


def pytest(*arguments: str) -> Command:
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]


def sanitized(tool: str, file: str) -> Command:
    """Without torch's cache each tensor is its own allocation, so that memcheck sees an overrun."""
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    tests = pytest(file, "-k", "not full_sizes and not compiles")
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options, *tests]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=560, help="the time limit of the whole check")
    parser.add_argument("--tests", nargs="*", help="test files or folders")
    parser.add_argument(
        "--benchmarks", nargs="*", default=[HEADLINE, "bench"], help="benchmark files or folders"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; needs no GPU")
    parser.add_argument("--sanitize", action="store_true", help="memcheck and racecheck, and no benchmarks")
    return parser.parse_args()


def main() -> int:
    options, start = parse_options(), time.monotonic()
    check, end = Check(options.out.resolve()), start + options.seconds
    build = {"build the extensions": [sys.executable, "setup.py", "build_ext", "--inplace"]}
    has_gpu = [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"]
    if not options.rehearse and not check.run("a GPU is present", has_gpu, end):
        return 1
    tests = files((SANITIZED if options.sanitize else TESTS) if options.tests is None else options.tests)

    if options.sanitize:
        check.run_together([] if options.rehearse else [build], end)
        tools = ("memcheck", "racecheck")
        check.run_together(
            [{f"{tool} {file}": sanitized(tool, file)} for tool in tools for file in tests], end
        )
    else:
        benchmarks, jobs = files(options.benchmarks), [{file: pytest(file)} for file in tests]
        if not options.rehearse:
            doctor = {"fastdims doctor": [sys.executable, "-m", "fastdims", "doctor"]}
            jobs = [doctor, build | {NEEDS_THE_EXTENSION: pytest(NEEDS_THE_EXTENSION)}, *jobs]
            # Last in the queue, and only for the headline: they fill the compilers' caches.
            jobs += [
                {f"warm up the {part}": pytest(HEADLINE, "--benchmark-disable", "-k", part)}
                for part in ("training", "search")
                if HEADLINE in benchmarks
            ]
        # Kernels that are timed beside other processes must not decide what later runs use.
        with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, FASTDIMS_CACHE=cache):
            check.run_together(jobs, deadline=start + 0.45 * options.seconds if benchmarks else end)
        shared = [f"--results={check.out / 'results.json'}", *(["--tiny"] if options.rehearse else [])]
        for file in benchmarks:
            share = 0.6 if file == HEADLINE and len(benchmarks) > 1 else 1.0
            check.run(file, pytest(file, *shared), time.monotonic() + share * (end - time.monotonic()))
    return int(any(entry["outcome"] not in ("passed", "skipped") for entry in check.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
