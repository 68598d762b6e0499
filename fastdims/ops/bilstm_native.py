"""The BiLSTM by the CPU kernels."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdims import native
from fastdims.ops.dispatch import custom_op, register_gradient
from fastdims.ops.library_lstm import LSTMWeights, by_direction, new_outputs

_WEIGHT_NAMES = [name + suffix for suffix in ("", "_reverse") for name in LSTMWeights._fields]


def native_bilstm(x: Tensor, lengths: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """As `bilstm`."""
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (x, *weights))
    output, hidden, cell, _gates, _cells = _native_bilstm(x, lengths, list(weights), training)
    return output, hidden, cell


def _layer(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> dict[str, Any]:
    ahead, _ = by_direction(weights)
    named = dict(zip(_WEIGHT_NAMES, weights, strict=True))
    return {"x": x, "lengths": lengths, "width": ahead.weight_hh.shape[1], **named}


def _empty_outputs(x: Tensor, weights: list[Tensor], training: bool) -> tuple[Tensor, ...]:
    output, hidden, cell = new_outputs(x, weights)
    kept_rows, (_, steps, both_directions) = x.shape[0] if training else 0, output.shape
    gates, cells = (x.new_empty(kept_rows, steps, width) for width in (4 * both_directions, both_directions))
    return output, hidden, cell, gates, cells


@custom_op(_empty_outputs)
def _native_bilstm(
    x: Tensor, lengths: Tensor, weights: list[Tensor], training: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also returns, for the gradient, every step's gates and cell."""
    output, hidden, cell, gates, cells = _empty_outputs(x, weights, training)
    native.call(
        "bilstm_forward",
        **_layer(x, lengths, weights),
        output=output,
        hidden=hidden,
        cell=cell,
        gates=gates if training else None,
        cells=cells,
    )
    return output, hidden, cell, gates, cells


def _empty_gradients(x: Tensor, weights: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    return x.new_empty(x.shape), [weight.new_empty(weight.shape) for weight in weights]


@custom_op(_empty_gradients)
def _native_bilstm_backward(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> tuple[Tensor, list[Tensor]]:
    d_x, d_weights = _empty_gradients(x, weights)
    native.call(
        "bilstm_backward",
        **_layer(x, lengths, weights),
        output=output,
        gates=gates,
        cells=cells,
        d_output=d_output,
        d_hidden=d_hidden,
        d_cell=d_cell,
        d_x=d_x,
        **{f"d_{name}": gradient for name, gradient in zip(_WEIGHT_NAMES, d_weights, strict=True)},
    )
    return d_x, d_weights


register_gradient(
    _native_bilstm,
    _native_bilstm_backward,
    outputs=("output", "hidden", "cell", "gates", "cells"),
    gradients=("x", "weights"),
)
