"""Conditional self-attention: four launches a layer each way, and one for the gate's gradient.

`weights` holds twelve tensors a layer, in the order of `torch.nn.TransformerEncoderLayer.parameters()`.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdims_kernels.add_norm import Gate, Norm, add_norm, add_norm_backward, gate_backward, new_norm_sums
from fastdims_kernels.common import launcher
from fastdims_kernels.multi_head import attend, attend_backward
from fastdims_kernels.products import Product, linear_gradients, products


class _Kept(NamedTuple):
    """What a layer's forward pass leaves for its backward pass."""

    qkv: Tensor
    attended: Tensor
    log_sums: Tensor
    normalized1: Tensor
    inverse_deviation1: Tensor
    middle: Tensor
    hidden: Tensor
    normalized2: Tensor
    inverse_deviation2: Tensor
    output: Tensor


class _Layer:
    def __init__(self, index: int, weights: list[Tensor], results: list[Tensor]) -> None:
        own = [weight.contiguous() for weight in weights[12 * index : 12 * index + 12]]
        count = len(_Kept._fields)
        self.kept = kept = _Kept(*results[1 + count * index : 1 + count * (index + 1)])
        self.qkv, self.project, self.expand, self.reduce = ((own[i], own[i + 1]) for i in range(0, 8, 2))
        self.norm1 = Norm(own[8], own[9], kept.normalized1, kept.inverse_deviation1)
        self.norm2 = Norm(own[10], own[11], kept.normalized2, kept.inverse_deviation2)


def new_results(x: Tensor, weights: list[Tensor], heads: int) -> list[Tensor]:
    """Room for the gate's opening, then for what each layer keeps. The last tensor is the output."""
    batch, segments, size = x.shape
    rows = batch * segments

    def matrix(width: int = size) -> Tensor:
        return x.new_empty(rows, width)

    def exact(*shape: int) -> Tensor:
        return x.new_empty(shape, dtype=torch.float32)

    results = [exact(rows)]
    for expand_weight in weights[4::12]:
        results += [
            matrix(3 * size),
            matrix(),
            exact(batch, heads, segments),
            matrix(),
            exact(rows),
            matrix(),
        ]
        results += [matrix(expand_weight.shape[0]), matrix(), exact(rows), x.new_empty(x.shape)]
    return results


@launcher
def forward(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    heads: int,
) -> list[Tensor]:
    results = new_results(x, weights, heads)
    gate = Gate(x, condition, lengths, gate_weight, gate_bias, results[0], x.shape[1])
    layers = [_Layer(index, weights, results) for index in range(len(weights) // 12)]
    for layer in layers:
        rows, kept = x.flatten(0, 1), layer.kept
        torch.addmm(layer.qkv[1], rows, layer.qkv[0].T, out=kept.qkv)
        attend(kept.qkv, lengths, kept.attended, kept.log_sums)
        expand = (*layer.expand, kept.hidden)
        add_norm(kept.attended, layer.project, rows, layer.norm1, kept.middle, expand=expand)
        x = kept.output
        add_norm(
            kept.hidden, layer.reduce, kept.middle, layer.norm2, x, gate if layer is layers[-1] else None
        )
    return results


@launcher
def backward(
    d_output: Tensor,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    results: list[Tensor],
) -> list[Tensor]:
    """The gradients of x, the condition and the gate, then nine a layer: the last is its norms' [4, D].

    `results` are those of `forward`, without the output.
    """
    gate = Gate(x, condition, lengths, gate_weight, gate_bias, results[0], x.shape[1])
    results = [*results, d_output]  # stands in for the output, which is never read
    layers = [_Layer(index, weights, results) for index in range(len(weights) // 12)]
    upstream, d_logit = d_output.flatten(0, 1), torch.empty_like(gate.opening)
    d_weights: list[Tensor] = []
    for index, layer in reversed(list(enumerate(layers))):
        kept, norm_sums = layer.kept, new_norm_sums(upstream, 2)
        gated = (gate.opening, d_logit) if layer is layers[-1] else None
        d_second, d_hidden = add_norm_backward(
            upstream, layer.norm2, norm_sums[:, 1], layer.reduce[0], rectified=kept.hidden, gate=gated
        )
        d_first, d_attended = add_norm_backward(
            d_second, layer.norm1, norm_sums[:, 0], layer.project[0], expand=(layer.expand[0], d_hidden)
        )
        d_qkv = attend_backward(d_attended, kept.qkv, lengths, kept.attended, kept.log_sums)

        d_skipped, gate_sums = d_first, []
        if index == 0:
            d_skipped, d_condition, shares = gate_backward(gate, d_logit, d_first)
            gate_sums = [Product(shares.T, sums=x.dtype), Product(d_logit[None], sums=x.dtype)]
        upstream, *gradients = products(
            Product(d_qkv, layer.qkv[0], d_skipped),
            linear_gradients(d_qkv, (layers[index - 1].kept.output if index else x).flatten(0, 1)),
            linear_gradients(d_first, kept.attended),
            linear_gradients(d_hidden, kept.middle),
            linear_gradients(d_second, kept.hidden),
            Product(norm_sums.flatten(1).T, sums=x.dtype),
            *gate_sums,
        )
        d_weights[:0] = [*gradients[:8], gradients[8].view(4, -1)]
    return [upstream.view_as(x), d_condition, gradients[9][None], gradients[10], *d_weights]
