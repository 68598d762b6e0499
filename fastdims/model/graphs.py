"""Runs a function of a batch as CUDA graphs, one set for each of a few padded shapes."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import torch

from fastdims.model.batch import Batch
from fastdims.ops.dispatch import is_ampere_or_newer

Result = TypeVar("Result")
Stages = Callable[[Batch], Iterator[Result]]

# The second dimension of these fields is padded to a bucket of this unit. The kernels skip the padding.
_UNITS = {"source": 64, "target": 32, "frames": 5, "similarity": 5}


def bucket(size: int, unit: int = 1) -> int:
    """The least of unit * (1, 2, 3, 4, 6, 8, 12, 16, ...) that holds `size`."""
    units = max(1, -(-size // unit))
    power = 1 << (units - 1).bit_length()
    return unit * (power * 3 // 4 if units <= power * 3 // 4 else power)


def padded_shapes(batch: Batch) -> tuple[tuple[int, ...] | None, ...]:
    def padded(name: str, shape: torch.Size) -> tuple[int, ...]:
        second = (bucket(shape[1], _UNITS[name]),) if name in _UNITS else ()
        return bucket(shape[0]), *second, *shape[2:]

    return tuple(
        None if value is None else padded(name, value.shape) for name, value in batch._asdict().items()
    )


def load(static: Batch, batch: Batch) -> None:
    """Copy a batch into larger tensors, and make the rest of them padding."""
    for name, buffer, value in zip(Batch._fields, static, batch, strict=True):
        if buffer is None or value is None:
            continue
        if buffer.shape != value.shape:
            buffer.fill_(-1 if name == "cover" else 0)
        buffer[tuple(map(slice, value.shape))].copy_(value, non_blocking=True)


@dataclass
class _Recording(Generic[Result]):
    batch: Batch
    stage_count: int = 0
    stages: list[tuple[torch.cuda.CUDAGraph, Result]] = field(default_factory=list)


class Graphs(Generic[Result]):
    """`stages` yields results by work that depends on the batch's shape alone and reads nothing back.

    A new shape runs eagerly, which also compiles its kernels. At its second use each stage is captured, and
    from then on replayed. A result lies in the graphs' shared memory: copy it before the next call.
    Every call passes the same `stages`: holding its owner's method would keep the graphs alive in a cycle.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recordings: dict[object, _Recording[Result]] = {}
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def __call__(self, stages: Stages[Result], batch: Batch) -> Iterator[Result]:
        shapes = padded_shapes(batch)
        if shapes not in self._recordings:
            buffers = (
                None if value is None or shape is None else value.new_empty(shape, device=self._device)
                for value, shape in zip(batch, shapes, strict=True)
            )
            self._recordings[shapes] = _Recording(Batch._make(buffers))
        recording = self._recordings[shapes]
        load(recording.batch, batch)

        if not recording.stage_count:
            with self._on_capture_stream():
                results = list(stages(recording.batch))
            recording.stage_count = len(results)
            yield results[-1]
            return
        if not recording.stages:
            with self._on_capture_stream(), no_collection():
                running = stages(recording.batch)
                recording.stages = [self._capture(running) for _ in range(recording.stage_count)]
        for graph, result in recording.stages:
            graph.replay()
            yield result

    def _capture(self, stages: Iterator[Result]) -> tuple[torch.cuda.CUDAGraph, Result]:
        graph = torch.cuda.CUDAGraph()
        # Other threads go on decoding video and pinning memory meanwhile.
        with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
            return graph, next(stages)

    @contextmanager
    def _on_capture_stream(self) -> Iterator[None]:
        main = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            yield
        main.wait_stream(self._stream)


@contextmanager
def no_collection() -> Iterator[None]:
    """Collecting a dead graph while another is being captured is a CUDA error."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def runner(device: torch.device) -> Callable[[Stages[Any], Batch], Iterator[Any]]:
    """Runs stages on `device`: as graphs on a GPU, and as they are elsewhere."""
    return Graphs(device) if device.type == "cuda" else lambda stages, batch: stages(batch.to(device))


def default_precision(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if is_ampere_or_newer(device) else torch.float32
