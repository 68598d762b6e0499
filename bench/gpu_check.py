"""The whole GPU check: the tests on CUDA, then the benchmarks. It needs no network and no install.

    python -m bench.gpu_check OUT
    python -m bench.gpu_check OUT --sanitize    # only the kernels' tests, under compute-sanitizer

Every file runs in a process of its own, so a failure, a poisoned CUDA context or a hang costs only that file.
While the tests run, each benchmark runs once untimed to fill the compilers' caches. Then the benchmarks are
timed alone. OUT gets `results.json` (timings, hardware, versions), `check.json` (each file's outcome) and
`log.txt`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parents[1]
TESTS = [
    "tests/ops",
    "tests/nn",
    "tests/model",
    "tests/training/test_step.py",
    "tests/training/test_selfcheck.py",
    "tests/video",
    "tests/citizenship",
]
SANITIZED = [
    *(f"tests/ops/test_{kind}_attention.py" for kind in ("additive", "co", "self")),
    *(f"tests/ops/test_{op}.py" for op in ("copy_distribution", "decoder", "pointer_loss", "pointer_topk")),
    "tests/nn/test_bilstm.py",
    "tests/model/test_dims.py",
    "tests/video/test_cuda.py",
]
HEADLINE = ["bench/test_model.py", "bench/test_pointer.py"]


def files(places: list[str]) -> list[str]:
    found = (
        sorted(path.rglob("test_*.py")) if path.is_dir() else [path] for path in map(ROOT.joinpath, places)
    )
    return list(dict.fromkeys(str(path.relative_to(ROOT)) for paths in found for path in paths))


class Check:
    def __init__(self, out: Path) -> None:
        self.out, self.outcomes = out, {}
        out.mkdir(parents=True, exist_ok=True)
        for name in ("results.json", "log.txt"):
            (out / name).unlink(missing_ok=True)

    def run(self, name: str, command: list[str], deadline: float, threads: int | None = None) -> None:
        paths = [str(ROOT), str(ROOT / "kernels"), *filter(None, [os.environ.get("PYTHONPATH")])]
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(paths),
            "PYTHONUNBUFFERED": "1",
            "HF_HUB_OFFLINE": "1",
        }
        if threads:
            environment |= {"OMP_NUM_THREADS": str(threads), "TORCHINDUCTOR_COMPILE_THREADS": str(threads)}
        start, outcome, output = time.monotonic(), "not started: out of time", ""
        if start < deadline:
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
            process = subprocess.Popen(command, cwd=ROOT, env=environment, process_group=0, **pipes)
            try:
                output = process.communicate(timeout=deadline - start)[0]
                outcome = {0: "passed", 5: "skipped"}.get(process.returncode, "failed")
                # After a crash, compute-sanitizer can still exit with 0.
                if "process didn't terminate successfully" in output:
                    outcome = "failed"
            except subprocess.TimeoutExpired:
                os.killpg(process.pid, signal.SIGKILL)
                output, outcome = process.communicate()[0], "out of time"
        self.outcomes[name] = {"outcome": outcome, "seconds": round(time.monotonic() - start, 1)}
        with (self.out / "log.txt").open("a") as log:
            log.write(f"\n===== {name}: {outcome} =====\n{output}")
        print(f"{name}: {outcome} ({self.outcomes[name]['seconds']} s)", flush=True)


def pytest(*arguments: str) -> list[str]:
    return [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", *arguments]


def sanitized(tool: str, file: str) -> list[str]:
    """Without torch's cache each tensor is its own allocation, so that memcheck sees an overrun."""
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    tests = pytest(file, "-k", "not full_sizes and not compiles")
    return ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", "compute-sanitizer", *options, *tests]


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path)
    parser.add_argument("--seconds", type=float, default=460, help="the time limit of the whole check")
    parser.add_argument("--tests", nargs="*", help="test files or folders")
    parser.add_argument(
        "--benchmarks", nargs="*", default=[*HEADLINE, "bench"], help="benchmark files or folders"
    )
    parser.add_argument("--rehearse", action="store_true", help="tiny sizes; needs no GPU")
    parser.add_argument("--sanitize", action="store_true", help="memcheck and racecheck, and no benchmarks")
    options = parser.parse_args()
    start, check = time.monotonic(), Check(options.out.resolve())
    end, benchmarks = start + options.seconds, [] if options.sanitize else files(options.benchmarks)
    tests = files((SANITIZED if options.sanitize else TESTS) if options.tests is None else options.tests)
    if options.sanitize:
        jobs = {
            f"{tool} {name}": sanitized(tool, name) for tool in ("memcheck", "racecheck") for name in tests
        }
    else:
        jobs = {name: pytest(name) for name in tests}

    if not options.rehearse:
        check.run(
            "a GPU is present",
            [sys.executable, "-c", "import torch; print(torch.cuda.get_device_name())"],
            end,
        )
        if check.outcomes["a GPU is present"]["outcome"] != "passed":
            return 1
        check.run("build the extension", [sys.executable, "setup.py", "build_ext", "--inplace"], start + 90)
        warm_ups = {
            f"warm up {name}, {part}": pytest(name, "--benchmark-disable", "-k", part)
            for name in benchmarks
            for part in ("compiled and paper", "compiled and not paper", "not compiled")
        }
        jobs = warm_ups | jobs
    tests_end = (start + end) / 2 if benchmarks else end
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda job: check.run(*job, tests_end, threads=1), jobs.items()))

    shared = [f"--results={check.out / 'results.json'}", *(["--tiny"] if options.rehearse else [])]
    for done, name in enumerate(benchmarks):
        share = (end - time.monotonic()) * min(1, 2.5 / (len(benchmarks) - done))
        check.run(name, pytest(name, *shared), time.monotonic() + share)
    (check.out / "check.json").write_text(json.dumps(check.outcomes, indent=1) + "\n")
    return int(any(entry["outcome"] not in ("passed", "skipped") for entry in check.outcomes.values()))


if __name__ == "__main__":
    sys.exit(main())
