"""The weights of additive attention and their gradient in PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.ops.dispatch import accumulator_type

_FEATURES_ON_CPU, _FEATURES_ON_GPU = 1 << 19, 1 << 24  # at once


class Terms(NamedTuple):
    """What the scores are made of, or the gradients of that. The last two come together."""

    query: Tensor  # [B, T, A]
    keys: Tensor  # [B, S, A]
    vector: Tensor  # [A]
    coverage: Tensor | None  # [B, T, S]
    coverage_weight: Tensor | None  # [A]


def forward(terms: Terms, mask: Tensor | None) -> Tensor:
    """The attention [B, T, S], in the query's type."""
    query, keys, vector, coverage, coverage_weight = terms
    scores = query.new_empty(*query.shape[:2], keys.shape[1], dtype=accumulator_type(query))
    vector = 2 * vector.to(scores.dtype)  # the softmax ignores the -1 of the tanh
    for rows, steps, features in _feature_blocks(query, keys, coverage, coverage_weight):
        scores[rows, steps] = features @ vector
    if mask is None:
        return scores.softmax(2).to(query.dtype)
    masked = ~mask.unsqueeze(1)
    return scores.masked_fill_(masked, -torch.inf).softmax(2).masked_fill_(masked, 0).to(query.dtype)


def _feature_blocks(
    query: Tensor, keys: Tensor, coverage: Tensor | None, coverage_weight: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """`sigmoid(2 x) = (tanh(x) + 1) / 2`, which a CPU computes several times as fast as the tanh.

    It comes a [rows, steps, S, A] block at a time, and each block overwrites the last.
    """
    (batch, length, size), source, exact = query.shape, keys.shape[1], accumulator_type(query)
    queries = max(1, (_FEATURES_ON_CPU if query.is_cpu else _FEATURES_ON_GPU) // max(1, source * size))
    step_count = max(1, min(length, queries))
    row_count = max(1, min(batch, queries // step_count))
    buffer = query.new_empty(row_count * step_count * source * size, dtype=exact)
    query, keys = 2 * query.to(exact).unsqueeze(2), keys.unsqueeze(1)
    for row in range(0, batch, row_count):
        for step in range(0, length, step_count):
            rows, steps = slice(row, row + row_count), slice(step, step + step_count)
            block = query[rows, steps]
            shape = torch.Size((*block.shape[:2], source, size))
            features = torch.add(block, keys[rows], alpha=2, out=buffer[: shape.numel()].view(shape))
            if coverage is not None and coverage_weight is not None:
                features.addcmul_(coverage[rows, steps, :, None], coverage_weight, value=2)
            yield rows, steps, features.sigmoid_()


def backward(terms: Terms, d_scores: Tensor) -> Terms:
    """The terms' gradients, each in its term's type, from that of the scores before their softmax."""
    query, keys, vector, coverage, coverage_weight = terms
    exact = accumulator_type(query)
    d_scores, vector = d_scores.to(exact), 4 * vector.to(exact)  # tanh' = 4 sigmoid'
    d_query = query.new_empty(query.shape, dtype=exact)
    d_keys = (keys.new_empty if query.numel() else keys.new_zeros)(keys.shape, dtype=exact)
    d_vector, d_coverage_weight = vector.new_zeros(2, len(query), 1, len(vector))
    if coverage is not None and coverage_weight is not None:
        coverage, through_coverage = coverage.to(exact), vector * coverage_weight.to(exact)
        d_coverage = coverage.new_empty(coverage.shape)

    for rows, steps, features in _feature_blocks(query, keys, coverage, coverage_weight):
        upstream, flat = d_scores[rows, steps], features.flatten(1, 2)
        d_vector[rows].baddbmm_(upstream.flatten(1)[:, None], flat)
        # The factor `vector` is common to every term, so it is applied to the sums.
        slope = torch.ops.aten.sigmoid_backward.grad_input(
            upstream.unsqueeze(3), features, grad_input=features
        )
        torch.sum(slope, 2, out=d_query[rows, steps])
        over_steps = slope.sum(1) if slope.shape[1] > 1 else slope[:, 0]
        if steps.start:
            d_keys[rows].addcmul_(over_steps, vector)
        else:
            torch.mul(over_steps, vector, out=d_keys[rows])
        if coverage is not None:
            d_coverage[rows, steps] = slope @ through_coverage
            d_coverage_weight[rows].baddbmm_(coverage[rows, steps].flatten(1)[:, None], flat)
    gradients = Terms(
        query=d_query.mul_(vector),
        keys=d_keys,
        vector=2 * d_vector.sum((0, 1)) - d_scores.sum(),
        coverage=None if coverage is None else d_coverage,
        coverage_weight=None if coverage is None else d_coverage_weight.sum((0, 1)) * vector,
    )
    pairs = zip(gradients, terms, strict=True)
    return Terms._make(None if d is None or term is None else d.to(term.dtype) for d, term in pairs)
