"""Residual and LayerNorm, with the linear layers on either side and the gate of eq. 7 in the same launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import (
    dot_precision,
    load_tile,
    maximum,
    sigmoid,
    size_of,
    store_tile,
    tile_size,
)

_EPSILON = tl.constexpr(1e-5)


class Linear(NamedTuple):
    weight: Tensor
    bias: Tensor


class Expansion(NamedTuple):
    """`hidden = relu(output @ weight^T + bias)`."""

    weight: Tensor
    bias: Tensor
    hidden: Tensor


class ExpansionGradient(NamedTuple):
    weight: Tensor
    d_hidden: Tensor
    """Before the ReLU."""


class Norm(NamedTuple):
    """A LayerNorm's parameters, and what its forward pass keeps."""

    weight: Tensor
    bias: Tensor
    normalized: Tensor
    inverse_deviation: Tensor


class Gate(NamedTuple):
    """`opening = sigmoid((x * condition) . weight + bias)` for each of the B * G rows; 0 on padding."""

    x: Tensor
    condition: Tensor
    lengths: Tensor | None
    weight: Tensor
    bias: Tensor
    opening: Tensor
    segments: int
    """G, `unspecialized`."""


class GateGradient(NamedTuple):
    opening: Tensor
    d_logit: Tensor


class Gradients(NamedTuple):
    d_residual: Tensor
    d_inputs: Tensor
    weight_shares: Tensor
    """[programs, D]: each program's share of the gradient of the norm's weight."""
    bias_shares: Tensor


def _holds_products(rows: Tensor) -> bool:
    """A program streams whole matrices past its few rows. That beats cuBLAS only while launches dominate."""
    return rows.element_size() == 2 and rows.shape[1] <= 256 and rows.shape[0] <= 2048  # see the op's trial


def _plan(rows: Tensor) -> tuple[int, dict[str, Any]]:
    count, size = rows.shape
    block_rows = max(1, min(16, 8192 // tile_size(size)))
    return triton.cdiv(count, block_rows), {
        "count": count,
        "SIZE": size,
        "BLOCK_M": block_rows,
        "BLOCK_N": tile_size(size),
        "BLOCK_K": 64,
        "PRECISION": dot_precision(rows),
        "num_warps": 8,
    }


def add_norm(
    *,
    inputs: Tensor,
    linear: Linear,
    residual: Tensor,
    norm: Norm,
    output: Tensor,
    gate: Gate | None = None,
    expansion: Expansion | None = None,
) -> None:
    """`output = norm(linear(inputs) + residual) * gate`."""
    programs, plan = _plan(residual)
    fused = _holds_products(residual)
    if not fused:
        inputs = torch.addmm(linear.bias, inputs, linear.weight.T)
    _add_norm[(programs,)](
        inputs=inputs, linear=linear if fused else None, residual=residual, norm=norm, output=output,
        gate=gate, expansion=expansion if fused else None, INPUTS=inputs.shape[1],
        HIDDEN=len(expansion.weight) if expansion else 0, GATED=gate is not None, **plan,
    )  # fmt: skip
    if expansion and not fused:
        torch.addmm(expansion.bias, output, expansion.weight.T, out=expansion.hidden).relu_()


def add_norm_backward(
    *,
    upstream: Tensor,
    norm: Norm,
    linear_weight: Tensor,
    rectified: Tensor | None = None,
    gate: GateGradient | None = None,
    expansion: ExpansionGradient | None = None,
) -> Gradients:
    """If the inputs were `rectified`, their gradient is that before the ReLU. Fills `gate.d_logit`."""
    programs, plan = _plan(upstream)
    fused = _holds_products(upstream)
    if expansion and not fused:
        upstream = torch.addmm(upstream, expansion.d_hidden, expansion.weight)
    gradients = Gradients(
        d_residual=torch.empty_like(upstream),
        d_inputs=upstream.new_empty(len(upstream), linear_weight.shape[1]),
        weight_shares=upstream.new_empty(programs, upstream.shape[1], dtype=torch.float32),
        bias_shares=upstream.new_empty(programs, upstream.shape[1], dtype=torch.float32),
    )
    _add_norm_backward[(programs,)](
        upstream=upstream, expansion=expansion if fused else None, gate=gate, norm=norm,
        linear_weight=linear_weight if fused else None, rectified=rectified, gradients=gradients,
        INPUTS=linear_weight.shape[1], HIDDEN=len(expansion.weight) if expansion else 0, **plan,
    )  # fmt: skip
    if not fused:
        d_inputs = torch.mm(gradients.d_residual, linear_weight, out=gradients.d_inputs)
        if rectified is not None:
            torch.ops.aten.threshold_backward.grad_input(d_inputs, rectified, 0, grad_input=d_inputs)
    return gradients


def gate_backward(*, gate: Gate, d_logit: Tensor, d_x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`d_x` plus the gate's share, the condition's gradient, and each sample's share of the weight's."""
    batch, segments, size = gate.x.shape
    d_total, d_condition = torch.empty_like(d_x), torch.empty_like(gate.condition)
    d_weights = torch.empty_like(gate.condition, dtype=torch.float32)
    _gate_backward[batch, triton.cdiv(size, 64)](
        gate=gate, d_logit=d_logit, d_x=d_x, d_total=d_total, d_condition=d_condition, d_weights=d_weights,
        SIZE=size, BLOCK_M=tile_size(segments, 64), BLOCK_N=64,
    )  # fmt: skip
    return d_total, d_condition, d_weights


@triton.jit
def _row(vector, columns, size):
    return tl.load(vector + columns, columns < size, 0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    inputs, linear, residual, norm, output, gate, expansion, count,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, GATED: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    real = rows < count
    if linear is None:
        total = load_tile(inputs, rows, real, columns, SIZE).to(tl.float32)
    else:
        total = tl.zeros((BLOCK_M, BLOCK_N), tl.float32)
        for start in range(0, INPUTS, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            weight = tl.trans(load_tile(linear.weight, columns, columns < SIZE, inner, INPUTS))
            total = tl.dot(load_tile(inputs, rows, real, inner, INPUTS), weight, total, PRECISION)
        total += _row(linear.bias, columns, SIZE)
    total += load_tile(residual, rows, real, columns, SIZE).to(tl.float32)

    centered = tl.where((columns < SIZE)[None, :], total - (tl.sum(total, 1) / SIZE)[:, None], 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1) / SIZE + _EPSILON)
    normalized = centered * inverse_deviation[:, None]
    tl.store(norm.inverse_deviation + rows, inverse_deviation, real)
    store_tile(norm.normalized, rows, real, columns, SIZE, normalized)
    result = normalized * _row(norm.weight, columns, SIZE) + _row(norm.bias, columns, SIZE)

    if GATED:  # triton 3.6 cannot compare a tuple that holds None
        segments = size_of(gate.segments)
        samples = rows // segments
        match = load_tile(gate.x, rows, real, columns, SIZE).to(tl.float32) * _row(gate.weight, columns, SIZE)
        match *= load_tile(gate.condition, samples, real, columns, SIZE).to(tl.float32)
        opening = sigmoid(tl.sum(match, 1) + tl.load(gate.bias).to(tl.float32))
        if gate.lengths is not None:
            opening = tl.where(rows % segments < tl.load(gate.lengths + samples, real, 0), opening, 0.0)
        tl.store(gate.opening + rows, opening, real)
        result *= opening[:, None]
    store_tile(output, rows, real, columns, SIZE, result)

    if expansion is not None:
        rounded = result.to(output.dtype.element_ty)
        for start in range(0, HIDDEN, BLOCK_K):
            units = start + tl.arange(0, BLOCK_K)
            weights = tl.trans(load_tile(expansion.weight, units, units < HIDDEN, columns, SIZE))
            hidden = tl.dot(rounded, weights, input_precision=PRECISION) + _row(expansion.bias, units, HIDDEN)
            store_tile(expansion.hidden, rows, real, units, HIDDEN, maximum(hidden, 0.0))


@triton.jit(do_not_specialize=["count"])
def _add_norm_backward(
    upstream, expansion, gate, norm, linear_weight, rectified, gradients, count,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr,
    SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BLOCK_K: tl.constexpr,
    PRECISION: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    rows, columns = program * BLOCK_M + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_N)
    real = rows < count
    d_result = load_tile(upstream, rows, real, columns, SIZE).to(tl.float32)
    if expansion is not None:
        for start in range(0, HIDDEN, BLOCK_K):
            units = start + tl.arange(0, BLOCK_K)
            weights = load_tile(expansion.weight, units, units < HIDDEN, columns, SIZE)
            d_hidden = load_tile(expansion.d_hidden, rows, real, units, HIDDEN)
            d_result = tl.dot(d_hidden, weights, d_result, PRECISION)

    normalized = load_tile(norm.normalized, rows, real, columns, SIZE).to(tl.float32)
    scale = _row(norm.weight, columns, SIZE)
    if gate is not None:
        opening = tl.load(gate.opening + rows, real, 0.0)
        d_opening = tl.sum(d_result * (normalized * scale + _row(norm.bias, columns, SIZE)), 1)
        tl.store(gate.d_logit + rows, d_opening * opening * (1.0 - opening), real)
        d_result *= opening[:, None]
    shares = program * SIZE + columns
    tl.store(gradients.weight_shares + shares, tl.sum(d_result * normalized, 0), columns < SIZE)
    tl.store(gradients.bias_shares + shares, tl.sum(d_result, 0), columns < SIZE)

    d_total = d_result * scale
    d_total -= (tl.sum(d_total, 1)[:, None] + normalized * tl.sum(d_total * normalized, 1)[:, None]) / SIZE
    d_total *= tl.load(norm.inverse_deviation + rows, real, 0.0)[:, None]
    store_tile(gradients.d_residual, rows, real, columns, SIZE, d_total)

    if linear_weight is not None:
        rounded = d_total.to(upstream.dtype.element_ty)
        for start in range(0, INPUTS, BLOCK_K):
            inner = start + tl.arange(0, BLOCK_K)
            weight = load_tile(linear_weight, columns, columns < SIZE, inner, INPUTS)
            d_inputs = tl.dot(rounded, weight, input_precision=PRECISION)
            if rectified is not None:
                shut = load_tile(rectified, rows, real, inner, INPUTS).to(tl.float32) <= 0
                d_inputs = tl.where(shut, 0.0, d_inputs)
            store_tile(gradients.d_inputs, rows, real, inner, INPUTS, d_inputs)


@triton.jit
def _gate_backward(
    gate, d_logit, d_x, d_total, d_condition, d_weights,
    SIZE: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr,
):  # fmt: skip
    sample, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    weight, condition = _row(gate.weight, columns, SIZE), _row(gate.condition + sample * SIZE, columns, SIZE)
    total = tl.zeros((1, BLOCK_N), tl.float32)
    segments = size_of(gate.segments)
    for start in range(0, segments, BLOCK_M):
        positions = start + tl.arange(0, BLOCK_M)
        rows, real = sample * segments + positions, positions < segments
        upstream = tl.load(d_logit + rows, real, 0.0)[:, None]
        total += tl.sum(upstream * load_tile(gate.x, rows, real, columns, SIZE).to(tl.float32), 0)[None, :]
        through_layers = load_tile(d_x, rows, real, columns, SIZE).to(tl.float32)
        store_tile(d_total, rows, real, columns, SIZE, through_layers + upstream * (weight * condition))
    offsets, inside = sample * SIZE + columns[None, :], (columns < SIZE)[None, :]
    tl.store(d_condition + offsets, total * weight, inside)
    tl.store(d_weights + offsets, total * condition, inside)
