"""The cover selector's logits and their gradient, a program an article. See `fastdims.ops.cover_logits`."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import inner_product, launcher, load_vector, sigmoid, store_vector, tile_size


@launcher
def forward(frames: Tensor, *rest: Any) -> None:
    _score[(len(frames),)](frames, *rest, *frames.shape[1:], tile_size(frames.shape[3]))


@launcher
def backward(frames: Tensor, *rest: Any) -> None:
    _score_backward[(len(frames),)](frames, *rest, *frames.shape[1:], tile_size(frames.shape[3]))


@triton.jit
def _fusion_gates(fusion_logits, aware, row):
    second = 0.0
    if aware is not None:
        second = sigmoid(tl.load(fusion_logits + 2 * row + 1).to(tl.float32))
    return sigmoid(tl.load(fusion_logits + 2 * row).to(tl.float32)), second


@triton.jit
def _direction(vector):
    """The unit vector, and the length that `F.cosine_similarity` divides by."""
    length = tl.maximum(tl.sqrt(tl.sum(vector * vector)), 1e-8)
    return vector / length, length


@triton.jit(do_not_specialize=["segments"])
def _score(
    frames, frame_count, conditional, aware, fusion_logits, weight, wanted, bias, logits, match_scale,
    segments, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first, second = _fusion_gates(fusion_logits, aware, row)
    end, score = row * segments * LENGTH + tl.load(frame_count + row), load_vector(weight, WIDTH, BLOCK)
    if wanted is not None:
        aim, _ = _direction(load_vector(wanted + row * WIDTH, WIDTH, BLOCK))
    for segment in range(row * segments, (row + 1) * segments):
        shared = tl.load(bias).to(tl.float32) + first * inner_product(
            conditional + segment * WIDTH, weight, WIDTH, BLOCK
        )
        if aware is not None:
            shared += second * inner_product(aware + segment * WIDTH, weight, WIDTH, BLOCK)
        for place in range(segment * LENGTH, (segment + 1) * LENGTH):
            frame = load_vector(frames + place * WIDTH, WIDTH, BLOCK)
            logit = shared + (1.0 - first - second) * tl.sum(frame * score)
            if wanted is not None:
                logit += match_scale * tl.sum(_direction(frame)[0] * aim)
            tl.store(logits + place, tl.where(place < end, logit, float("-inf")))


@triton.jit(do_not_specialize=["segments"])
def _score_backward(
    frames, frame_count, conditional, aware, fusion_logits, weight, wanted, d_logits,
    d_frames, d_conditional, d_aware, d_fusion_logits, d_wanted, d_weight_and_bias, match_scale,
    segments, LENGTH: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    first, second = _fusion_gates(fusion_logits, aware, row)
    end, score = row * segments * LENGTH + tl.load(frame_count + row), load_vector(weight, WIDTH, BLOCK)
    if wanted is not None:
        aim, aim_length = _direction(load_vector(wanted + row * WIDTH, WIDTH, BLOCK))
    # Each of these sums a kind of vector, weighted by the gradient of the logits that it enters.
    own = tl.zeros([BLOCK], tl.float32)
    of_conditional, of_aware, of_directions, d_bias = own, own, own, 0.0
    for segment in range(row * segments, (row + 1) * segments):
        d_shared = 0.0
        for place in range(segment * LENGTH, (segment + 1) * LENGTH):
            d_logit, frame = (
                tl.load(d_logits + place, place < end, other=0.0),
                load_vector(frames + place * WIDTH, WIDTH, BLOCK),
            )
            d_frame = (1.0 - first - second) * score
            if wanted is not None:
                direction, length = _direction(frame)
                d_frame += match_scale * (aim - direction * tl.sum(direction * aim)) / length
                of_directions += d_logit * direction
            store_vector(d_frames + place * WIDTH, d_logit * d_frame, WIDTH)
            own += d_logit * frame
            d_shared += d_logit
        d_bias += d_shared
        store_vector(d_conditional + segment * WIDTH, d_shared * first * score, WIDTH)
        of_conditional += d_shared * load_vector(conditional + segment * WIDTH, WIDTH, BLOCK)
        if aware is not None:
            store_vector(d_aware + segment * WIDTH, d_shared * second * score, WIDTH)
            of_aware += d_shared * load_vector(aware + segment * WIDTH, WIDTH, BLOCK)

    tl.store(d_fusion_logits + 2 * row, first * (1.0 - first) * tl.sum((of_conditional - own) * score))
    tl.store(d_fusion_logits + 2 * row + 1, second * (1.0 - second) * tl.sum((of_aware - own) * score))
    d_weight_and_bias += row * (WIDTH + 1)
    store_vector(d_weight_and_bias, own + first * (of_conditional - own) + second * (of_aware - own), WIDTH)
    tl.store(d_weight_and_bias + WIDTH, d_bias)
    if wanted is not None:
        across = of_directions - aim * tl.sum(of_directions * aim)
        store_vector(d_wanted + row * WIDTH, match_scale * across / aim_length, WIDTH)
