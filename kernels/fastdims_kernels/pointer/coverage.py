"""The coverage loss and its gradient, one launch each."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import ALL_REGISTERS, launcher, load_tile, minimum, store_tile

_BLOCKS = {"BLOCK_M": 16, "BLOCK_N": 128}  # steps and source positions


@launcher
def forward(*, attention: Tensor, loss: Tensor, coverage: Tensor) -> None:
    """Fill `loss` and `coverage`."""
    rows, steps, source = attention.shape
    _overlap[(rows,)](
        attention=attention, loss=loss, coverage=coverage, steps=steps, source=source, maxnreg=ALL_REGISTERS,
        **_BLOCKS,
    )  # fmt: skip


@launcher
def backward(*, attention: Tensor, coverage: Tensor, d_loss: Tensor, d_attention: Tensor) -> None:
    """Fill `d_attention`."""
    rows, steps, source = attention.shape
    _overlap_backward[rows, triton.cdiv(source, _BLOCKS["BLOCK_N"])](
        attention=attention, coverage=coverage, d_loss=d_loss, d_attention=d_attention, steps=steps,
        source=source, **_BLOCKS,
    )  # fmt: skip


@triton.jit(do_not_specialize=["steps", "source"])
def _overlap(attention, loss, coverage, steps, source, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr):
    first = tl.program_id(0).to(tl.int64) * steps
    for start in range(0, steps, BLOCK_M):
        times = start + tl.arange(0, BLOCK_M)
        rows, real = first + times, times < steps
        overlap = tl.zeros([BLOCK_M, BLOCK_N], tl.float32)
        for first_position in range(0, source, BLOCK_N):
            positions = first_position + tl.arange(0, BLOCK_N)
            carried = coverage + (first + start - 1) * source + positions
            carried = tl.load(carried, (positions < source) & (start > 0), other=0.0)
            earlier = load_tile(attention, rows - 1, real & (times > 0), positions, source)
            covered = carried[None, :] + tl.cumsum(earlier, 0)
            overlap += minimum(load_tile(attention, rows, real, positions, source), covered)
            store_tile(coverage, rows, real, positions, source, covered)
        tl.store(loss + rows, tl.sum(overlap, 1), real)
        tl.debug_barrier()  # the next steps start from the last row of this coverage


@triton.jit
def _to_attention(attention, coverage, d_loss, rows, real, positions, source):
    """Of each step's gradient, the share that its minimum sends to the attention; a tie halves it."""
    own, covered = (
        load_tile(attention, rows, real, positions, source),
        load_tile(coverage, rows, real, positions, source),
    )
    share = tl.where(own == covered, 0.5, tl.where(own > covered, 0.0, 1.0))
    return share, tl.load(d_loss + rows, real, other=0.0)[:, None]


@triton.jit(do_not_specialize=["steps", "source"])
def _overlap_backward(
    attention, coverage, d_loss, d_attention, steps, source, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    first, positions = (
        tl.program_id(0).to(tl.int64) * steps,
        tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N),
    )
    carried = tl.zeros([BLOCK_N], tl.float32)
    for start in range(0, steps, BLOCK_M):
        times = steps - 1 - start - tl.arange(0, BLOCK_M)  # from the last step back
        rows, real = first + times, times >= 0
        share, upstream = _to_attention(attention, coverage, d_loss, rows, real, positions, source)
        later_share, later_upstream = _to_attention(
            attention, coverage, d_loss, rows + 1, real & (times + 1 < steps), positions, source
        )
        through_coverage = (1.0 - later_share) * later_upstream
        gradient = share * upstream + carried[None, :] + tl.cumsum(through_coverage, 0)
        store_tile(d_attention, rows, real, positions, source, gradient)
        carried += tl.sum(through_coverage, 0)
