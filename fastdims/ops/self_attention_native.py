"""Conditional self-attention by the CPU kernels."""

from typing import Any

from torch import Tensor

from fastdims import native
from fastdims.ops.dispatch import custom_op, register_gradient

MOST_SEGMENTS = 32
"""The kernels take one dot product for each pair of segments, where PyTorch takes matrix products."""


def _empty_outputs(x: Tensor, inner_widths: list[int], heads: int) -> tuple[Tensor, Tensor]:
    """See `Kept` in csrc/cpu/self_attention.cpp."""
    batch, segments, width = x.shape
    kept_per_row = 1 + sum(8 * width + inner + heads * segments + 2 for inner in inner_widths)
    return x.new_empty(x.shape), x.new_empty(batch * segments * kept_per_row)


@custom_op(_empty_outputs)
def native_self_attention(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    inner_widths: list[int],
    heads: int,
) -> tuple[Tensor, Tensor]:
    """The output, and what the gradient needs. `weights` are each layer's `LayerWeights` in turn."""
    output, kept = _empty_outputs(x, inner_widths, heads)
    native.call(
        "self_attention_forward",
        x=x,
        condition=condition,
        lengths=lengths,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        weights=weights,
        heads=heads,
        output=output,
        kept=kept,
    )
    return output, kept


def empty_gradients(
    x: Tensor, condition: Tensor, gate_weight: Tensor, gate_bias: Tensor, weights: list[Tensor]
) -> tuple[Any, ...]:
    d_weights = [x.new_empty(weight.shape) for weight in weights]
    return *(x.new_empty(tensor.shape) for tensor in (x, condition, gate_weight, gate_bias)), d_weights


@custom_op(empty_gradients)
def _native_self_attention_backward(
    d_output: Tensor,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    heads: int,
    kept: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]:
    gradients = empty_gradients(x, condition, gate_weight, gate_bias, weights)
    d_x, d_condition, d_gate_weight, d_gate_bias, d_weights = gradients
    native.call(
        "self_attention_backward",
        x=x,
        condition=condition,
        lengths=lengths,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        weights=weights,
        heads=heads,
        kept=kept,
        d_output=d_output,
        d_x=d_x,
        d_condition=d_condition,
        d_gate_weight=d_gate_weight,
        d_gate_bias=d_gate_bias,
        d_weights=d_weights,
    )
    return gradients


register_gradient(
    native_self_attention,
    _native_self_attention_backward,
    outputs=("output", "kept"),
    gradients=("x", "condition", "gate_weight", "gate_bias", "weights"),
)
