"""The arguments that the pointer-generator's ops share."""

from typing import Any

import torch
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.trial import Draw


def check_pointer_arguments(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    gate_logit: Tensor,
    attention: Tensor,
    source_ids: Tensor,
) -> Arguments:
    check = Arguments()
    check.floating("hidden", hidden, "B T D")
    check.floating("weight", weight, "V D")
    check.floating("bias", bias, "V", any_precision=True)
    check.floating("gate_logit", gate_logit, "B T", any_precision=True)
    check.floating("attention", attention, "B T S", any_precision=True)
    check.integer("source_ids", source_ids, "B S")
    if weight.shape[0] == 0:
        raise ValueError("weight must have a row for at least one word")
    return check


def pointer_widths(weight: Tensor, bias: Tensor | None) -> dict[str, int]:
    return {"vocabulary": weight.shape[0], "hidden": weight.shape[1], "biased": bias is not None}


def draw_pointer(
    draw: Draw, *, rows: int, steps: int, vocabulary: int, hidden: int, biased: bool
) -> dict[str, Any]:
    """The pointer's arguments for a trial, from `pointer_widths`. Some source words are unknown."""
    source = 100
    return {
        "hidden": draw.normal(rows, steps, hidden, scale=2.0),
        "weight": draw.weight(vocabulary, hidden),
        "bias": draw.normal(vocabulary) if biased else None,
        "gate_logit": draw.normal(rows, steps),
        "attention": draw.attention(rows, steps, source),
        "source_ids": vocabulary + 10 - draw.ids(rows, source, below=min(vocabulary, 60)),
    }


def largest_slope(attention: Tensor) -> float:
    """A cap on (1 - p) / P(y) that keeps the gradient of the attention finite in its type."""
    return min(torch.finfo(attention.dtype).max, 1e30)
