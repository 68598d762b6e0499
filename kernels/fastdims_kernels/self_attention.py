"""Conditional self-attention: four launches a layer each way, and one for the gate's gradient.

Each of `layers` is a `fastdims.ops.LayerWeights`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastdims_kernels.add_norm import (
    Expansion,
    ExpansionGradient,
    Gate,
    GateGradient,
    Linear,
    Norm,
    add_norm,
    add_norm_backward,
    gate_backward,
)
from fastdims_kernels.common import launcher, unspecialized
from fastdims_kernels.multi_head import attend, attend_backward
from fastdims_kernels.products import Product, column_sums, linear_gradients, products


class Kept(NamedTuple):
    """What a layer's forward pass leaves for its backward pass, by row of the flattened batch."""

    qkv: Tensor
    attended: Tensor
    lse: Tensor
    normalized1: Tensor
    inverse_deviation1: Tensor
    middle: Tensor
    hidden: Tensor
    normalized2: Tensor
    inverse_deviation2: Tensor
    output: Tensor
    """Empty for the last layer, whose output the caller may change in place."""


class Gradients(NamedTuple):
    x: Tensor
    condition: Tensor
    gate_weight: Tensor
    gate_bias: Tensor
    layers: list[Any]


def new_kept(x: Tensor, layers: list[Any], heads: int) -> list[Kept]:
    batch, segments, size = x.shape
    rows = batch * segments
    return [
        Kept(
            qkv=x.new_empty(rows, 3 * size),
            attended=x.new_empty(rows, size),
            lse=x.new_empty(batch, heads, segments, dtype=torch.float32),
            normalized1=x.new_empty(rows, size),
            inverse_deviation1=x.new_empty(rows, dtype=torch.float32),
            middle=x.new_empty(rows, size),
            hidden=x.new_empty(rows, layer.expand_weight.shape[0]),
            normalized2=x.new_empty(rows, size),
            inverse_deviation2=x.new_empty(rows, dtype=torch.float32),
            output=x.new_empty(0 if number == len(layers) else rows, size),
        )
        for number, layer in enumerate(layers, 1)
    ]


def _norms(layer: Any, kept: Kept) -> tuple[Norm, Norm]:
    return (
        Norm(layer.norm1_weight, layer.norm1_bias, kept.normalized1, kept.inverse_deviation1),
        Norm(layer.norm2_weight, layer.norm2_bias, kept.normalized2, kept.inverse_deviation2),
    )


@launcher
def forward(
    *,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    layers: list[Any],
    output: Tensor,
    opening: Tensor,
    all_kept: list[Kept],
) -> None:
    """Fills `output`, the gate's `opening` and what each layer keeps."""
    gate = Gate(x, condition, lengths, gate_weight, gate_bias, opening, segments=unspecialized(x.shape[1]))
    rows = x.flatten(0, 1)
    for number, (layer, kept) in enumerate(zip(layers, all_kept, strict=True), 1):
        is_last, (norm1, norm2) = number == len(layers), _norms(layer, kept)
        torch.addmm(layer.qkv_bias, rows, layer.qkv_weight.T, out=kept.qkv)
        attend(qkv=kept.qkv, lengths=lengths, output=kept.attended, lse=kept.lse)
        add_norm(
            inputs=kept.attended,
            linear=Linear(layer.output_weight, layer.output_bias),
            residual=rows,
            norm=norm1,
            output=kept.middle,
            expansion=Expansion(layer.expand_weight, layer.expand_bias, kept.hidden),
        )
        add_norm(
            inputs=kept.hidden,
            linear=Linear(layer.reduce_weight, layer.reduce_bias),
            residual=kept.middle,
            norm=norm2,
            output=output if is_last else kept.output,
            gate=gate if is_last else None,
        )
        rows = kept.output


@launcher
def backward(
    *,
    d_output: Tensor,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    layers: list[Any],
    opening: Tensor,
    all_kept: list[Kept],
) -> Gradients:
    gate = Gate(x, condition, lengths, gate_weight, gate_bias, opening, segments=unspecialized(x.shape[1]))
    upstream, d_logit = d_output.flatten(0, 1), opening.new_empty(len(opening), 1)
    d_layers: list[Any] = []
    for index in reversed(range(len(layers))):
        layer, kept = layers[index], all_kept[index]
        norm1, norm2 = _norms(layer, kept)
        second = add_norm_backward(
            upstream=upstream,
            norm=norm2,
            linear_weight=layer.reduce_weight,
            rectified=kept.hidden,
            gate=GateGradient(opening, d_logit) if index == len(layers) - 1 else None,
        )
        first = add_norm_backward(
            upstream=second.d_residual,
            norm=norm1,
            linear_weight=layer.output_weight,
            expansion=ExpansionGradient(layer.expand_weight, second.d_inputs),
        )
        d_qkv = attend_backward(
            d_output=first.d_inputs, qkv=kept.qkv, lengths=lengths, output=kept.attended, lse=kept.lse
        )

        d_skipped, of_gate = first.d_residual, []
        if index == 0:
            d_skipped, d_condition, shares = gate_backward(gate=gate, d_logit=d_logit, d_x=d_skipped)
            of_gate = [column_sums(shares, x.dtype), column_sums(d_logit, x.dtype)]
        inputs, qkv, project, expand, reduce, scale1, shift1, scale2, shift2, *gate_results = products(
            Product(d_qkv, layer.qkv_weight, addend=d_skipped),
            linear_gradients(d_qkv, all_kept[index - 1].output if index else x.flatten(0, 1)),
            linear_gradients(first.d_residual, kept.attended),
            linear_gradients(second.d_inputs, kept.middle),
            linear_gradients(second.d_residual, kept.hidden),
            column_sums(first.weight_shares, x.dtype),
            column_sums(first.bias_shares, x.dtype),
            column_sums(second.weight_shares, x.dtype),
            column_sums(second.bias_shares, x.dtype),
            *of_gate,
        )
        upstream = inputs.product
        d_layer = layer._replace(
            qkv_weight=qkv.product, qkv_bias=qkv.sums,
            output_weight=project.product, output_bias=project.sums,
            expand_weight=expand.product, expand_bias=expand.sums,
            reduce_weight=reduce.product, reduce_bias=reduce.sums,
            norm1_weight=scale1.sums, norm1_bias=shift1.sums,
            norm2_weight=scale2.sums, norm2_bias=shift2.sums,
        )  # fmt: skip
        d_layers.insert(0, d_layer)
    of_gate_weight, of_gate_bias = gate_results
    return Gradients(
        x=upstream.view_as(x),
        condition=d_condition,
        gate_weight=of_gate_weight.sums[None],
        gate_bias=of_gate_bias.sums,
        layers=d_layers,
    )
