"""Additive attention (Bahdanau et al. 2015), with the coverage term of See et al. 2017."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.products import row_products
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_CACHED_ELEMENTS = 1 << 18  # for each thread
_GPU_ELEMENTS = 1 << 24


def additive_attention(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    coverage: Tensor | None = None,
    coverage_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(attention @ values, attention)`, without the [B, T, S, A] tensor of

        attention = softmax(tanh(query + keys + coverage * coverage_weight) @ vector)

    query is [B, T, A] and keys [B, S, A], both already projected; vector and coverage_weight are [A],
    values [B, S, D] and coverage [B, T, S]. Attention is zero where the boolean mask [B, S] is false.
    """
    arguments = Arguments()
    arguments.floating("query", query, "B T A")
    arguments.floating("keys", keys, "B S A")
    arguments.floating("vector", vector, "A")
    arguments.floating("values", values, "B S D")
    arguments.boolean("mask", mask, "B S")
    arguments.floating("coverage", coverage, "B T S", any_precision=True)
    arguments.floating("coverage_weight", coverage_weight, "A")
    if (coverage is None) != (coverage_weight is None):
        raise ValueError("coverage and coverage_weight must be given together")

    query, keys, vector, values = autocast_inputs(query, keys, vector, values)
    widths = {"width": vector.shape[0], "masked": mask is not None, "covered": coverage is not None}
    kernel = query.numel() > 0 and keys.numel() > 0 and _KERNEL.runs(query, widths)
    attention = _additive_weights(query, keys, vector, mask, coverage, coverage_weight, kernel)
    return torch.bmm(attention, values), attention


@custom_op(lambda query, keys, *_: query.new_empty(*query.shape[:2], keys.shape[1]))
def _additive_weights(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    mask: Tensor | None,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
    kernel: bool,
) -> Tensor:
    if kernel:
        from fastdims_kernels import additive_attention as kernels

        return kernels.forward(query, keys, vector, mask, coverage, coverage_weight)

    scores = query.new_empty(*query.shape[:2], keys.shape[1], dtype=accumulator_type(query))
    vector = 2 * vector.to(scores.dtype)  # the softmax ignores the -1 of the tanh
    for rows, steps, features in _feature_blocks(query, keys, coverage, coverage_weight):
        scores[rows, steps] = row_products(features.flatten(1, 2), vector).view(features.shape[:3])
    if mask is None:
        return scores.softmax(2).to(query.dtype)
    hidden = ~mask.unsqueeze(1)
    return scores.masked_fill_(hidden, -torch.inf).softmax(2).masked_fill_(hidden, 0).to(query.dtype)


def _feature_blocks(
    query: Tensor, keys: Tensor, coverage: Tensor | None, coverage_weight: Tensor | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """`sigmoid(2 x) = (tanh(x) + 1) / 2`, which a CPU computes several times as fast as the tanh.

    It comes a cache-sized [rows, steps, S, A] block at a time, and each block overwrites the last. A block
    has rows for every thread, so that each thread stays with its own through all passes.
    """
    (batch, length, size), source, exact = query.shape, keys.shape[1], accumulator_type(query)
    queries = max(1, (_CACHED_ELEMENTS if query.is_cpu else _GPU_ELEMENTS) // max(1, source * size))
    step_count = max(1, min(length, queries))
    row_count = max(1, min(batch, queries // step_count * (torch.get_num_threads() if query.is_cpu else 1)))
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


def _gradients_like(_: Tensor, *inputs: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in inputs if isinstance(tensor, Tensor)]


@custom_op(_gradients_like)
def _additive_scores_backward(
    d_scores: Tensor,
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
    kernel: bool,
) -> list[Tensor]:
    if kernel:
        from fastdims_kernels import additive_attention as kernels

        return kernels.backward(d_scores, query, keys, vector, coverage, coverage_weight)

    inputs = [tensor for tensor in (query, keys, vector, coverage, coverage_weight) if tensor is not None]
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
            d_coverage[rows, steps] = row_products(flat, through_coverage).view_as(upstream)
            d_coverage_weight[rows].baddbmm_(coverage[rows, steps].flatten(1)[:, None], flat)
    gradients = [d_query.mul_(vector), d_keys, 2 * d_vector.sum((0, 1)) - d_scores.sum()]
    if coverage is not None:
        gradients += [d_coverage, d_coverage_weight.sum((0, 1)) * vector]
    return [gradient.to(tensor.dtype) for gradient, tensor in zip(gradients, inputs, strict=True)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    query, keys, vector, _, coverage, coverage_weight, ctx.kernel = inputs
    ctx.save_for_backward(output, query, keys, vector, coverage, coverage_weight)


def _backward(ctx: Any, d_attention: Tensor) -> tuple[Tensor | None, ...]:
    attention, *inputs = ctx.saved_tensors
    d_scores = torch.ops.aten._softmax_backward_data(d_attention, attention, 2, attention.dtype)
    d_query, d_keys, d_vector, *of_coverage = _additive_scores_backward(d_scores, *inputs, ctx.kernel)
    return d_query, d_keys, d_vector, None, *(of_coverage or (None, None)), None


torch.library.register_autograd(_additive_weights, _backward, setup_context=_save)  # type: ignore[arg-type]


def _trial(draw: Draw, *, width: int, masked: bool, covered: bool) -> Callable[[], Any]:
    rows, steps, source = 2, 3, 40
    return partial(
        additive_attention,
        query=draw.normal(rows, steps, width),
        keys=draw.normal(rows, source, width),
        vector=draw.normal(width, scale=width**-0.5),
        values=draw.normal(rows, source, 16),
        mask=draw.ids(rows, source, below=4) > 0 if masked else None,
        coverage=draw.normal(rows, steps, source) if covered else None,
        coverage_weight=draw.normal(width, scale=0.3) if covered else None,
    )


_KERNEL = Kernel("additive attention kernel", _trial)
