"""Runs an op on drawn inputs, to compare its two paths and to time them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from fastdims.runtime.agreement import TOLERANCE, disagreement
from fastdims.runtime.capture import capture, on_stream
from fastdims.runtime.verdicts import switch

_TIMINGS = 5


class Draw:
    """Random inputs that are the same each time. They are rounded to `rounding` and held in `dtype`."""

    def __init__(self, device: torch.device, dtype: torch.dtype, rounding: torch.dtype) -> None:
        self.device, self.dtype, self._rounding = device, dtype, rounding
        self.leaves: list[Tensor] = []
        """Those whose gradient is compared."""
        self._generator = torch.Generator().manual_seed(0)

    def normal(self, *shape: int, scale: float = 1.0) -> Tensor:
        return self._leaf(self._normal(shape).mul_(scale), self.dtype)

    def weight(self, outputs: int, inputs: int) -> Tensor:
        """A layer's matrix, which keeps its input's size."""
        return self.normal(outputs, inputs, scale=inputs**-0.5)

    def attention(self, *shape: int) -> Tensor:
        """float32 rows that sum to 1."""
        return self._leaf(self._normal(shape).softmax(-1), torch.float32)

    def ids(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator, device="cpu").to(self.device)

    def lengths(self, rows: int, longest: int) -> Tensor:
        """From `longest` down to about half of it, as in a real batch."""
        return (longest - torch.arange(rows, device=self.device) * longest // (2 * rows)).clamp(min=1)

    def _normal(self, shape: tuple[int, ...]) -> Tensor:
        return torch.randn(shape, generator=self._generator, dtype=torch.float32, device="cpu")

    def _leaf(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        leaf = values.to(self._rounding).to(self.device, dtype).requires_grad_(torch.is_grad_enabled())
        self.leaves.append(leaf)
        return leaf


Trial = Callable[..., Callable[[], Any]]
"""Takes a `Draw` and sizes by name. Returns a call that gives the tensors to compare."""


def compare(ours: Trial, library: Trial, device: torch.device, dtype: torch.dtype) -> str | None:
    """How the outputs and gradients of `ours` differ from the library's in float32, or None."""
    expected = _prepare(library, Draw(device, torch.float32, rounding=dtype))()
    rounded = None if dtype == torch.float32 else _prepare(library, Draw(device, dtype, rounding=dtype))()
    actual = _prepare(ours, Draw(device, dtype, rounding=dtype))()
    return disagreement(actual, expected, TOLERANCE[dtype], rounded)


def time_as_graph(trial: Trial, device: torch.device, dtype: torch.dtype) -> float:
    """The least time of a few runs, in milliseconds."""
    stream = torch.cuda.Stream(device)
    with on_stream(stream):
        run: Callable[[], Any] = _prepare(trial, Draw(device, dtype, rounding=dtype))
        run()
    work = run if switch("FASTDIMS_GRAPHS") is False else capture(run, stream)[0].replay
    times = []
    for _ in range(_TIMINGS):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        work()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end))
    return min(times)


def _prepare(trial: Trial, draw: Draw) -> Callable[[], list[Tensor]]:
    """A call that gives the op's outputs and then, in training, its gradients."""
    call, upstream = trial(draw), list[Tensor]()

    def run() -> list[Tensor]:
        outputs = tree_leaves(call())
        differentiable = [output for output in outputs if output.requires_grad]
        if not differentiable:
            return outputs
        if not upstream:
            upstream.extend(map(_pattern_like, differentiable))
        gradients = torch.autograd.grad(differentiable, draw.leaves, upstream, materialize_grads=True)
        return [*(output.detach() for output in outputs), *gradients]

    return run


def _pattern_like(output: Tensor) -> Tensor:
    """Small multiples of a quarter, which every type holds exactly."""
    positions = torch.arange(output.numel(), device=output.device).view(output.shape)
    return ((positions * positions % 13 - 4) / 4).to(output.dtype)
