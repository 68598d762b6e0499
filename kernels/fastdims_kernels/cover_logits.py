"""The cover selector's logits and their gradient, a program an article. See `fastdims.ops.cover_logits`."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    inner_product,
    launcher,
    load_vector,
    maximum,
    sigmoid,
    store_vector,
    tile_size,
)


def _sizes(frames: Tensor) -> dict[str, int]:
    _, segments, length, width = frames.shape
    return {"segments": segments, "LENGTH": length, "WIDTH": width, "BLOCK": tile_size(width)}


@launcher
def forward(
    *, frames: Tensor, frame_count: Tensor, conditional: Tensor, aware: Tensor | None, fusion_logits: Tensor,
    weight: Tensor, bias: Tensor, query: Tensor | None, match_scale: float, logits: Tensor,
) -> None:  # fmt: skip
    """Fills `logits`."""
    _score[(len(frames),)](
        frames=frames, frame_count=frame_count, conditional=conditional, aware=aware,
        fusion_logits=fusion_logits, weight=weight, query=query, bias=bias, logits=logits,
        match_scale=match_scale, **_sizes(frames),
    )  # fmt: skip


@launcher
def backward(
    *, frames: Tensor, frame_count: Tensor, conditional: Tensor, aware: Tensor | None, fusion_logits: Tensor,
    weight: Tensor, query: Tensor | None, match_scale: float, d_logits: Tensor,
    d_frames: Tensor, d_conditional: Tensor, d_aware: Tensor, d_fusion_logits: Tensor, d_query: Tensor,
    d_weight_and_bias: Tensor,
) -> None:  # fmt: skip
    """Fills the tensors from `d_frames` on. The last is [B, D + 1], each article's share."""
    _score_backward[(len(frames),)](
        frames=frames, frame_count=frame_count, conditional=conditional, aware=aware,
        fusion_logits=fusion_logits, weight=weight, query=query, d_logits=d_logits, d_frames=d_frames,
        d_conditional=d_conditional, d_aware=d_aware, d_fusion_logits=d_fusion_logits, d_query=d_query,
        d_weight_and_bias=d_weight_and_bias, match_scale=match_scale, **_sizes(frames),
    )  # fmt: skip


@triton.jit
def _fusion_gates(fusion_logits, aware, row):
    aware_gate = 0.0
    if aware is not None:
        aware_gate = sigmoid(tl.load(fusion_logits + 2 * row + 1).to(tl.float32))
    return sigmoid(tl.load(fusion_logits + 2 * row).to(tl.float32)), aware_gate


@triton.jit
def _direction(vector):
    """The unit vector, and the length that `F.cosine_similarity` divides by."""
    length = maximum(tl.sqrt(tl.sum(vector * vector)), 1e-8)
    return vector / length, length


@triton.jit(do_not_specialize=["segments"])
def _score(
    frames, frame_count, conditional, aware, fusion_logits, weight, query, bias, logits, match_scale,
    segments, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    conditional_gate, aware_gate = _fusion_gates(fusion_logits, aware, row)
    end, score = row * segments * LENGTH + tl.load(frame_count + row), load_vector(weight, WIDTH, BLOCK)
    if query is not None:
        unit_query, _ = _direction(load_vector(query + row * WIDTH, WIDTH, BLOCK))
    for segment in range(row * segments, (row + 1) * segments):
        shared = tl.load(bias).to(tl.float32) + conditional_gate * inner_product(
            conditional + segment * WIDTH, weight, WIDTH, BLOCK
        )
        if aware is not None:
            shared += aware_gate * inner_product(aware + segment * WIDTH, weight, WIDTH, BLOCK)
        for index in range(segment * LENGTH, (segment + 1) * LENGTH):
            frame = load_vector(frames + index * WIDTH, WIDTH, BLOCK)
            logit = shared + (1.0 - conditional_gate - aware_gate) * tl.sum(frame * score)
            if query is not None:
                logit += match_scale * tl.sum(_direction(frame)[0] * unit_query)
            tl.store(logits + index, tl.where(index < end, logit, float("-inf")))


@triton.jit(do_not_specialize=["segments"])
def _score_backward(
    frames, frame_count, conditional, aware, fusion_logits, weight, query, d_logits,
    d_frames, d_conditional, d_aware, d_fusion_logits, d_query, d_weight_and_bias, match_scale,
    segments, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    conditional_gate, aware_gate = _fusion_gates(fusion_logits, aware, row)
    end, score = row * segments * LENGTH + tl.load(frame_count + row), load_vector(weight, WIDTH, BLOCK)
    if query is not None:
        unit_query, query_length = _direction(load_vector(query + row * WIDTH, WIDTH, BLOCK))
    # Each of these sums a kind of vector, weighted by the gradient of the logits that it enters.
    own = tl.zeros([BLOCK], tl.float32)
    of_conditional, of_aware, of_directions, d_bias = own, own, own, 0.0
    for segment in range(row * segments, (row + 1) * segments):
        d_shared = 0.0
        for index in range(segment * LENGTH, (segment + 1) * LENGTH):
            d_logit, frame = (
                tl.load(d_logits + index, index < end, other=0.0),
                load_vector(frames + index * WIDTH, WIDTH, BLOCK),
            )
            d_frame = (1.0 - conditional_gate - aware_gate) * score
            if query is not None:
                direction, length = _direction(frame)
                d_frame += match_scale * (unit_query - direction * tl.sum(direction * unit_query)) / length
                of_directions += d_logit * direction
            store_vector(d_frames + index * WIDTH, d_logit * d_frame, WIDTH)
            own += d_logit * frame
            d_shared += d_logit
        d_bias += d_shared
        store_vector(d_conditional + segment * WIDTH, d_shared * conditional_gate * score, WIDTH)
        of_conditional += d_shared * load_vector(conditional + segment * WIDTH, WIDTH, BLOCK)
        if aware is not None:
            store_vector(d_aware + segment * WIDTH, d_shared * aware_gate * score, WIDTH)
            of_aware += d_shared * load_vector(aware + segment * WIDTH, WIDTH, BLOCK)

    tl.store(
        d_fusion_logits + 2 * row,
        conditional_gate * (1.0 - conditional_gate) * tl.sum((of_conditional - own) * score),
    )
    tl.store(
        d_fusion_logits + 2 * row + 1, aware_gate * (1.0 - aware_gate) * tl.sum((of_aware - own) * score)
    )
    d_weight_and_bias += row * (WIDTH + 1)
    store_vector(
        d_weight_and_bias,
        own + conditional_gate * (of_conditional - own) + aware_gate * (of_aware - own),
        WIDTH,
    )
    tl.store(d_weight_and_bias + WIDTH, d_bias)
    if query is not None:
        across = of_directions - unit_query * tl.sum(of_directions * unit_query)
        store_vector(d_query + row * WIDTH, match_scale * across / query_length, WIDTH)
