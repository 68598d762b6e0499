"""Capturing CUDA graphs, safely beside other threads and the garbage collector."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Lock
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")

_one_capture = Lock()


def capture(
    work: Callable[[], Result], stream: torch.cuda.Stream, pool: Any = None
) -> tuple[torch.cuda.CUDAGraph, Result]:
    """A graph of `work`, which has run on `stream` before, and the tensors that each replay fills."""
    with _one_capture, no_collection(), on_stream(stream):
        torch.cuda.empty_cache()  # a graph's pool cannot borrow what the eager run left cached
        try:
            return _record(work, pool)
        except Exception:
            # Torch's random generator refuses eager work until a capture has ended well.
            with suppress(Exception):
                _record(lambda: torch.zeros(1, device=stream.device), pool=None)
            raise


def _record(work: Callable[[], Result], pool: Any) -> tuple[torch.cuda.CUDAGraph, Result]:
    graph = torch.cuda.CUDAGraph()
    # Other threads go on decoding video and pinning memory meanwhile.
    graph.capture_begin(pool=pool, capture_error_mode="thread_local")
    try:
        result = work()
    except BaseException:
        with suppress(RuntimeError):  # it would only say that an earlier error spoiled the capture
            graph.capture_end()
        raise
    graph.capture_end()
    return graph, result


@contextmanager
def between_captures() -> Iterator[None]:
    """For calls that CUDA forbids while any thread captures, such as freeing cached memory."""
    with _one_capture:
        yield


@contextmanager
def on_stream(stream: torch.cuda.Stream) -> Iterator[None]:
    """Queues work on `stream`, in order with that of the current one."""
    current = torch.cuda.current_stream(stream.device)
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            yield
    finally:
        current.wait_stream(stream)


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
