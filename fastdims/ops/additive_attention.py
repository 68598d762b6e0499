"""Additive attention (Bahdanau et al. 2015), with the coverage term of See et al. 2017."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdims.ops import additive_attention_native, additive_attention_torch, plain
from fastdims.ops.additive_attention_torch import Terms
from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import autocast_inputs, custom_op, is_exporting, register_gradient, runs_natively
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def additive_attention(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    values: Tensor,
    mask: Tensor | None = None,
    coverage: Tensor | None = None,
    coverage_weight: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends by `softmax(tanh(query + keys + coverage * coverage_weight) @ vector)`.

    The [B, T, S, A] tensor inside is never built.

    Args:
        query: [B, T, A], already projected.
        keys: [B, S, A], already projected.
        vector: [A]. Turns the activations into a score.
        values: [B, S, D].
        mask: Boolean [B, S]. Attention is zero where it is false.
        coverage: [B, T, S]. The attention that each position has had before.
        coverage_weight: [A]. Given with `coverage`.

    Returns:
        The context `attention @ values` [B, T, D], and the attention [B, T, S].

    Example:
        >>> query, keys, values = torch.randn(2, 4, 16), torch.randn(2, 9, 16), torch.randn(2, 9, 32)
        >>> context, attention = additive_attention(query, keys, torch.randn(16), values)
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
    if is_exporting():
        return plain.additive_attention(
            query=query,
            keys=keys,
            vector=vector,
            values=values,
            mask=mask,
            coverage=coverage,
            coverage_weight=coverage_weight,
        )

    query, keys, vector, values = autocast_inputs(query, keys, vector, values)
    widths = {"width": vector.shape[0], "masked": mask is not None, "covered": coverage is not None}
    kernel = query.numel() > 0 and keys.numel() > 0 and _KERNEL.runs(query, widths)
    attention = _additive_weights(
        query=query,
        keys=keys,
        vector=vector,
        mask=mask,
        coverage=coverage,
        coverage_weight=coverage_weight,
        kernel=kernel,
    )
    return torch.bmm(attention, values), attention


@custom_op(lambda query, keys: query.new_empty(*query.shape[:2], keys.shape[1]))
def _additive_weights(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    mask: Tensor | None,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
    kernel: bool,
) -> Tensor:
    return _path(kernel, query).forward(Terms(query, keys, vector, coverage, coverage_weight), mask)


def _path(kernel: bool, query: Tensor) -> Any:
    if not kernel:
        return additive_attention_native if runs_natively(query) else additive_attention_torch
    from fastdims_kernels import additive_attention

    return additive_attention


def _empty_gradients(
    query: Tensor, keys: Tensor, vector: Tensor, coverage: Tensor | None, coverage_weight: Tensor | None
) -> list[Tensor]:
    terms = Terms(query, keys, vector, coverage, coverage_weight)
    return [term.new_empty(term.shape) for term in terms if term is not None]


@custom_op(_empty_gradients)
def _additive_scores_backward(
    d_scores: Tensor,
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
    kernel: bool,
) -> list[Tensor]:
    """The gradients of the `Terms` that are not None."""
    gradients = _path(kernel, query).backward(Terms(query, keys, vector, coverage, coverage_weight), d_scores)
    return [gradient for gradient in gradients if gradient is not None]


def _backward(
    query: Tensor,
    keys: Tensor,
    vector: Tensor,
    coverage: Tensor | None,
    coverage_weight: Tensor | None,
    kernel: bool,
    attention: Tensor,
    d_attention: Tensor | None,
) -> dict[str, Tensor]:
    if d_attention is None:
        return {}
    gradients = _additive_scores_backward(
        d_scores=torch.ops.aten._softmax_backward_data(d_attention, attention, 2, attention.dtype),
        query=query,
        keys=keys,
        vector=vector,
        coverage=coverage,
        coverage_weight=coverage_weight,
        kernel=kernel,
    )
    return dict(zip(Terms._fields, gradients, strict=False))


register_gradient(_additive_weights, _backward, outputs=["attention"])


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
