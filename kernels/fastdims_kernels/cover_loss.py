"""The cover loss and its gradient, in one program. See `fastdims.ops.cover_loss`."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, maximum, sigmoid, store_tile, tile_size

_LOWEST = tl.constexpr(-3.4028234663852886e38)  # of float32


@launcher
def forward(*, logits: Tensor, cover: Tensor, margin: float | None, loss: Tensor, d_logits: Tensor) -> None:
    """Fills `loss` and its gradient `d_logits`."""
    batch, frames = logits.shape
    _cover_loss[(1,)](
        logits=logits, cover=cover, margin=margin, loss=loss, d_logits=d_logits, batch=batch, frames=frames,
        BLOCK_M=max(1, 1024 // tile_size(frames)), BLOCK_N=tile_size(frames),
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "frames"])
def _cover_loss(
    logits, cover, margin, loss, d_logits, batch, frames, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr
):
    columns = tl.arange(0, BLOCK_N)
    totals = tl.zeros([BLOCK_M], tl.float32)
    for start in range(0, batch, BLOCK_M):
        rows = start + tl.arange(0, BLOCK_M)
        inside = (rows < batch)[:, None] & (columns < frames)[None, :]
        values = tl.load(logits + rows[:, None].to(tl.int64) * frames + columns, inside, other=float("-inf"))
        chosen = tl.load(cover + rows, rows < batch, other=-1)
        is_cover = columns[None, :] == chosen[:, None]
        is_frame = (values != float("-inf")) & (chosen >= 0)[:, None]
        if margin is None:
            finite = maximum(values, _LOWEST)
            shifted = finite - tl.max(finite, 1)[:, None]
            exponentials = tl.where(inside, tl.exp(shifted), 0.0)
            sums = tl.sum(exponentials, 1)
            losses = tl.log(sums) - tl.sum(tl.where(is_cover, shifted, 0.0), 1)
            gradient = exponentials / sums[:, None] - tl.where(is_cover, 1.0, 0.0)
        else:
            scores = sigmoid(values)
            excess = scores - tl.sum(tl.where(is_cover, scores, 0.0), 1)[:, None] + margin
            excess = tl.where(is_frame & (columns[None, :] != chosen[:, None]), maximum(excess, 0.0), 0.0)
            losses, active = tl.sum(excess, 1), tl.where(excess == 0, 0.0, 1.0)
            gradient = tl.where(is_cover, -tl.sum(active, 1)[:, None], active) * scores * (1.0 - scores)
        totals += tl.where(chosen >= 0, losses, 0.0)
        store_tile(d_logits, rows, rows < batch, columns, frames, tl.where(is_frame, gradient, 0.0))
    tl.store(loss, tl.sum(totals))
