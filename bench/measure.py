"""How a contender is run, and what the machine could do at best."""

import ctypes
import gc
import platform
import re
import time
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

import torch

from bench.baseline.products import linear
from fastdims.runtime.capture import no_collection

Job = Callable[[], Any]


class Work(NamedTuple):
    """The least that a job must do: operations in matrix products, and bytes read or written once."""

    operations: float
    bytes: float

    def floor(self, ceilings: dict[str, float]) -> float:
        return max(self.operations / ceilings["operations"], self.bytes / ceilings["bytes"])


def waited(job: Job, device: torch.device, times: int = 1) -> None:
    for _ in range(times):
        job()
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def seconds(job: Job, device: torch.device, times: int = 1) -> float:
    start = time.perf_counter()
    waited(job, device, times)
    return (time.perf_counter() - start) / times


def graphed(job: Job) -> Job:
    """On a GPU, the job as one CUDA graph. Its first call warms it up and captures it."""
    if not torch.cuda.is_available():
        return job
    graph, stream, results = torch.cuda.CUDAGraph(), torch.cuda.Stream(), []

    def replay() -> Any:
        if not results:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                waited(job, stream.device, 3)
            with no_collection(), torch.cuda.graph(graph, stream=stream):
                results.append(job())
        graph.replay()
        return results[0]

    return replay


def with_backward(function: Callable[..., Any], *inputs: Any, parameters: Any = (), **options: Any) -> Job:
    """A job that calls `function`, and takes the gradient of its floating inputs and of `parameters`."""
    leaves = [x.requires_grad_() for x in inputs if isinstance(x, torch.Tensor) and x.is_floating_point()]
    leaves += parameters
    upstream: list[torch.Tensor] = []

    def job() -> Any:
        outputs = function(*inputs, **options)
        outputs = [outputs] if isinstance(outputs, torch.Tensor) else list(outputs)
        upstream[:] = upstream or [torch.randn_like(output) for output in outputs]
        return torch.autograd.grad(outputs, leaves, upstream, allow_unused=True)

    return job


def peak_memory(job: Job, device: torch.device) -> int | None:
    """The most bytes that the job adds: to torch's GPU allocations, or on Linux to the resident memory."""
    if device.type == "cuda":
        gc.collect()  # earlier cases' graphs
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        waited(job, device)
        return torch.cuda.max_memory_allocated(device) - before
    if platform.libc_ver()[0] != "glibc":
        return None

    def high_water() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # resets the high-water mark
    before = high_water()
    job()
    return high_water() - before


def ceilings(device: torch.device, dtype: torch.dtype) -> dict[str, float]:
    """Operations a second of the fastest square product, and bytes a second of a copy past all caches."""
    side = 8192 if device.type == "cuda" else 1024
    left, right = torch.randn(2, side, side, device=device, dtype=dtype)
    source = torch.ones(1 << (30 if device.type == "cuda" else 27), device=device, dtype=torch.uint8)
    target = torch.empty_like(source)

    def fastest(job: Job) -> float:
        return min(seconds(job, device, 2) for _ in range(6))

    product = min(fastest(lambda: left @ right), fastest(lambda: linear(left, right)))
    return {
        "operations": 2 * side**3 / product,
        "bytes": 2 * len(source) / fastest(lambda: target.copy_(source)),
    }


def machine(device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo")
        names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
        hardware = f"{torch.get_num_threads()} cores of {names[0] if names else platform.processor()}"
    versions = {"python": platform.python_version(), "torch": torch.__version__}
    if device.type == "cuda":
        versions["triton"] = version("triton")
    return {"hardware": hardware, "precision": str(dtype).removeprefix("torch."), "versions": versions}
