"""Runs a function of a batch as CUDA graphs, one set for each of a few padded shapes."""

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from fastdims.model.batch import Batch
from fastdims.model.buckets import load, padded_shapes
from fastdims.runtime.agreement import disagreement
from fastdims.runtime.capture import between_captures, capture, on_stream
from fastdims.runtime.verdicts import Verdict, switch, verdict_on

Result = TypeVar("Result")
Stages = Callable[[Batch], Iterator[Result]]

_LARGE_POOL = 2**30
"""In bytes. An eager run needs as much again, so graphs that hold more give way to a new shape's."""
_REPLAY_TOLERANCE = 0.05  # both runs launch the same kernels, but a few of torch's sum in no fixed order


@dataclass
class _Recording(Generic[Result]):
    batch: Batch
    stage_count: int = 0
    stages: list[tuple[torch.cuda.CUDAGraph, Result]] = field(default_factory=list)
    in_thread: threading.local = field(default_factory=threading.local)
    """Has `is_warm` in the threads that have run this shape eagerly."""


class Graphs(Generic[Result]):
    """Runs `stages`, which yields results by work that depends on the batch's shape alone.

    A new shape runs eagerly, which also checks and compiles its kernels. At its second use each stage is
    captured, and from then on replayed. A result lies in the graphs' shared memory: copy it before the next
    call. Every call passes the same `stages`: holding its owner's method would keep the graphs alive.

    Between several stages, the caller reads a result to decide whether it wants the next. So that the GPU
    does not wait for that, replays run one stage ahead of the caller, and their results come on the CPU.

    Args:
        device: A GPU.
        subject: With `case`, names the work for the verdict on whether a replay equals an eager run.
        case: Its sizes and type.
        state: The tensors that the stages change in place.
    """

    def __init__(self, device: torch.device, subject: str, case: str, state: Sequence[Tensor] = ()) -> None:
        self._stream = torch.cuda.Stream(device)
        self._device, self._subject, self._case, self._state = self._stream.device, subject, case, state
        self._recordings: dict[object, _Recording[Result]] = {}
        self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
        self._trusted = switch("FASTDIMS_GRAPHS")
        self._last_stage: torch.cuda.Event | None = None

    def __call__(self, stages: Stages[Result], batch: Batch) -> Iterator[Result]:
        if self._trusted is False:
            yield from stages(batch.to(self._device))
            return
        if self._last_stage:  # which may still be running, on another stream
            torch.cuda.current_stream(self._device).wait_event(self._last_stage)
        recording = self._loaded(batch)
        if not recording.stage_count:
            yield self._warm_up(stages, recording)
            return
        if self._trusted is None:
            check = partial(self._check, stages, recording)
            self._trusted = not verdict_on(self._subject, self._case, self._device, check).fault
            yield from self(stages, batch)
            return
        if not (recording.stages or hasattr(recording.in_thread, "is_warm")):
            # Each thread makes its own cuBLAS and cuDNN handles, which it may not do in a capture.
            result = self._warm_up(stages, recording)
            self._capture(stages, recording)
            yield result
            return
        if not recording.stages:
            self._capture(stages, recording)
        if len(recording.stages) > 1:
            yield from self._replay_ahead(recording)
            return
        [(graph, result)] = recording.stages
        graph.replay()
        yield result

    def _replay_ahead(self, recording: _Recording[Result]) -> Iterator[Result]:
        queued: deque[tuple[torch.cuda.Event, Result]] = deque()
        for graph, result in recording.stages:
            graph.replay()
            copy = tree_map_only(Tensor, lambda tensor: tensor.to("cpu", non_blocking=True), result)
            self._last_stage = torch.cuda.current_stream(self._device).record_event()
            queued.append((self._last_stage, copy))
            if len(queued) == 2:
                yield _arrived(*queued.popleft())
        yield _arrived(*queued.popleft())

    def _loaded(self, batch: Batch) -> _Recording[Result]:
        shapes = padded_shapes(batch)
        if shapes not in self._recordings:
            buffers = (
                None if value is None or shape is None else value.new_empty(shape, device=self._device)
                for value, shape in zip(batch, shapes, strict=True)
            )
            self._recordings[shapes] = _Recording(Batch._make(buffers))
        load(self._recordings[shapes].batch, batch)
        return self._recordings[shapes]

    def _warm_up(self, stages: Stages[Result], recording: _Recording[Result]) -> Result:
        if self._pool_bytes > _LARGE_POOL:
            self._release()
        with on_stream(self._stream):
            results = list(stages(recording.batch))
        recording.stage_count, recording.in_thread.is_warm = len(results), True
        return results[-1]

    def _capture(self, stages: Stages[Result], recording: _Recording[Result]) -> None:
        next_stage = partial(next, stages(recording.batch))
        recording.stages = [
            capture(next_stage, self._stream, self._pool) for _ in range(recording.stage_count)
        ]
        segments = torch.cuda.memory_snapshot(self._pool)
        self._pool_bytes = sum(segment["total_size"] for segment in segments)

    def _release(self) -> None:
        """Each shape is captured again when it next comes."""
        with between_captures():
            for recording in self._recordings.values():
                recording.stages = []
            self._pool, self._pool_bytes = torch.cuda.graph_pool_handle(), 0
            torch.cuda.empty_cache()

    def _check(self, stages: Stages[Result], recording: _Recording[Result]) -> Verdict:
        """Runs this very batch eagerly and by replay, and leaves no trace of either."""
        with self._undone() as outcome:
            expected = outcome(self._warm_up(stages, recording))
        with self._undone() as outcome:
            self._capture(stages, recording)
            for graph, _ in recording.stages:
                graph.replay()
            _, last_result = recording.stages[-1]
            actual = outcome(last_result)
        if fault := disagreement(actual, expected, _REPLAY_TOLERANCE):
            self._release()
        return Verdict(fault)

    @contextmanager
    def _undone(self) -> Iterator[Callable[[Result], list[Tensor]]]:
        """Yields a function that gives a result's scores and the state's change, on the CPU."""
        before = [tensor.to("cpu", copy=True) for tensor in self._state]

        def outcome(result: Result) -> list[Tensor]:
            scores = [leaf for leaf in tree_leaves(result) if leaf is not None and leaf.is_floating_point()]
            changes = [now.cpu().float() - old.float() for now, old in zip(self._state, before, strict=True)]
            return [*(score.cpu() for score in scores), *changes]

        try:
            with torch.random.fork_rng([self._device]):
                yield outcome
        finally:
            for tensor, old in zip(self._state, before, strict=True):
                tensor.copy_(old)


def _arrived(copied: torch.cuda.Event, result: Result) -> Result:
    copied.synchronize()
    return result


def runner(
    device: torch.device, subject: str, case: str, state: Sequence[Tensor] = ()
) -> Callable[[Stages[Any], Batch], Iterator[Any]]:
    """Runs stages on `device`: as `Graphs` on a GPU, and as they are elsewhere."""
    if device.type == "cuda":
        return Graphs(device, subject, case, state)
    return lambda stages, batch: stages(batch.to(device))
