"""Residual and LayerNorm, with the linear layers on either side and the gate of eq. 7 in the same launch."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import dot_precision, load_tile, sigmoid, store_tile, tile_size

_EPSILON = tl.constexpr(1e-5)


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


def _holds_products(rows: Tensor) -> bool:
    """A program streams whole matrices past its few rows. That beats cuBLAS only while launches dominate."""
    return rows.element_size() == 2 and rows.shape[1] <= 256 and rows.shape[0] <= 2048


def _plan(rows: Tensor) -> tuple[int, dict[str, Any]]:
    width = tile_size(rows.shape[1])
    tile = max(1, min(16, 8192 // width))
    options = {"SIZE": rows.shape[1], "WIDTH": width, "TILE": tile, "STEP": 64, "num_warps": 8}
    return triton.cdiv(rows.shape[0], tile), options | {"PRECISION": dot_precision(rows)}


def add_norm(
    inputs: Tensor,
    linear: tuple[Tensor, Tensor],
    residual: Tensor,
    norm: Norm,
    output: Tensor,
    gate: Gate | None = None,
    expand: tuple[Tensor, Tensor, Tensor] | None = None,
) -> None:
    """`output = norm(linear(inputs) + residual) * gate`.

    `expand` is (weight, bias, hidden), for `hidden = relu(output @ weight^T + bias)`.
    """
    programs, options = _plan(residual)
    inside = _holds_products(residual)
    if not inside:
        inputs = torch.addmm(linear[1], inputs, linear[0].T)
    _add_norm[(programs,)](
        inputs, linear if inside else None, residual, norm, output, gate, expand if inside else None,
        len(residual), inputs.shape[1], expand[2].shape[1] if expand else 0, gate is not None, **options,
    )  # fmt: skip
    if expand and not inside:
        torch.addmm(expand[1], output, expand[0].T, out=expand[2]).relu_()


def new_norm_sums(rows: Tensor, norms: int) -> Tensor:
    """Room for each program's share of the weight and bias gradients: [programs, norms, 2, D]."""
    return rows.new_empty(_plan(rows)[0], norms, 2, rows.shape[1], dtype=torch.float32)


def add_norm_backward(
    upstream: Tensor,
    norm: Norm,
    norm_sums: Tensor,
    linear_weight: Tensor,
    *,
    rectified: Tensor | None = None,
    gate: tuple[Tensor, Tensor] | None = None,
    expand: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor]:
    """The gradients of `add_norm`'s residual and of its inputs, before their ReLU if they are `rectified`.

    `gate` is (opening, room for its logit's gradient); `expand` is (weight, the gradient before its ReLU).
    """
    programs, options = _plan(upstream)
    inside = _holds_products(upstream)
    if expand and not inside:
        upstream = torch.addmm(upstream, expand[1], expand[0])
    d_residual = torch.empty_like(upstream)
    d_inputs = upstream.new_empty(len(upstream), linear_weight.shape[1])
    _add_norm_backward[(programs,)](
        upstream, expand if inside else None, gate, norm, norm_sums, d_residual,
        (linear_weight, d_inputs) if inside else None, rectified,
        len(upstream), norm_sums.stride(0), d_inputs.shape[1], expand[1].shape[1] if expand else 0, **options,
    )  # fmt: skip
    if not inside:
        torch.mm(d_residual, linear_weight, out=d_inputs)
        if rectified is not None:
            torch.ops.aten.threshold_backward.grad_input(d_inputs, rectified, 0, grad_input=d_inputs)
    return d_residual, d_inputs


def gate_backward(gate: Gate, d_logit: Tensor, d_x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """`d_x` plus the gate's share, the condition's gradient, and each sample's share of the weight's."""
    batch, size = gate.condition.shape
    d_total, d_condition = torch.empty_like(d_x), torch.empty_like(gate.condition)
    d_weights = torch.empty_like(gate.condition, dtype=torch.float32)
    _gate_backward[batch, triton.cdiv(size, 64)](
        gate, d_logit, d_x, d_total, d_condition, d_weights, size, tile_size(gate.segments, 64), 64
    )
    return d_total, d_condition, d_weights


@triton.jit
def _row(vector, columns, size):
    return tl.load(vector + columns, columns < size, 0.0).to(tl.float32)[None, :]


@triton.jit(do_not_specialize=["count"])
def _add_norm(
    inputs, linear, residual, norm, output, gate, expand, count,
    INPUTS: tl.constexpr, HIDDEN: tl.constexpr, GATED: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    real = rows < count
    if linear is None:
        total = load_tile(inputs, rows, real, columns, SIZE).to(tl.float32)
    else:
        total = tl.zeros((TILE, WIDTH), tl.float32)
        for start in range(0, INPUTS, STEP):
            inner = start + tl.arange(0, STEP)
            weight = tl.trans(load_tile(linear[0], columns, columns < SIZE, inner, INPUTS))
            total = tl.dot(load_tile(inputs, rows, real, inner, INPUTS), weight, total, PRECISION)
        total += _row(linear[1], columns, SIZE)
    total += load_tile(residual, rows, real, columns, SIZE).to(tl.float32)

    centered = tl.where((columns < SIZE)[None, :], total - (tl.sum(total, 1) / SIZE)[:, None], 0.0)
    inverse_deviation = tl.rsqrt(tl.sum(centered * centered, 1) / SIZE + _EPSILON)
    normalized = centered * inverse_deviation[:, None]
    tl.store(norm.inverse_deviation + rows, inverse_deviation, real)
    store_tile(norm.normalized, rows, real, columns, SIZE, normalized)
    result = normalized * _row(norm.weight, columns, SIZE) + _row(norm.bias, columns, SIZE)

    if GATED:  # triton 3.6 cannot compare a tuple that holds None
        samples = rows // gate.segments
        match = load_tile(gate.x, rows, real, columns, SIZE).to(tl.float32) * _row(gate.weight, columns, SIZE)
        match *= load_tile(gate.condition, samples, real, columns, SIZE).to(tl.float32)
        opening = sigmoid(tl.sum(match, 1) + tl.load(gate.bias).to(tl.float32))
        if gate.lengths is not None:
            opening = tl.where(rows % gate.segments < tl.load(gate.lengths + samples, real, 0), opening, 0.0)
        tl.store(gate.opening + rows, opening, real)
        result *= opening[:, None]
    store_tile(output, rows, real, columns, SIZE, result)

    if expand is not None:
        rounded = result.to(output.dtype.element_ty)
        for start in range(0, HIDDEN, STEP):
            units = start + tl.arange(0, STEP)
            expansion = tl.trans(load_tile(expand[0], units, units < HIDDEN, columns, SIZE))
            hidden = tl.dot(rounded, expansion, input_precision=PRECISION) + _row(expand[1], units, HIDDEN)
            store_tile(expand[2], rows, real, units, HIDDEN, tl.maximum(hidden, 0.0))


@triton.jit(do_not_specialize=["count"])
def _add_norm_backward(
    upstream, expand, gate, norm, norm_sums, d_residual, linear, rectified, count,
    SUMS_STRIDE: tl.constexpr, INPUTS: tl.constexpr, HIDDEN: tl.constexpr,
    SIZE: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    program = tl.program_id(0).to(tl.int64)
    rows, columns = program * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)
    real = rows < count
    d_result = load_tile(upstream, rows, real, columns, SIZE).to(tl.float32)
    if expand is not None:
        for start in range(0, HIDDEN, STEP):
            units = start + tl.arange(0, STEP)
            expansion = load_tile(expand[0], units, units < HIDDEN, columns, SIZE)
            d_result = tl.dot(load_tile(expand[1], rows, real, units, HIDDEN), expansion, d_result, PRECISION)

    normalized = load_tile(norm.normalized, rows, real, columns, SIZE).to(tl.float32)
    scale = _row(norm.weight, columns, SIZE)
    if gate is not None:
        opening = tl.load(gate[0] + rows, real, 0.0)
        d_opening = tl.sum(d_result * (normalized * scale + _row(norm.bias, columns, SIZE)), 1)
        tl.store(gate[1] + rows, d_opening * opening * (1.0 - opening), real)
        d_result *= opening[:, None]
    norm_sums += program * SUMS_STRIDE + columns
    tl.store(norm_sums, tl.sum(d_result * normalized, 0), columns < SIZE)
    tl.store(norm_sums + SIZE, tl.sum(d_result, 0), columns < SIZE)

    d_total = d_result * scale
    d_total -= (tl.sum(d_total, 1)[:, None] + normalized * tl.sum(d_total * normalized, 1)[:, None]) / SIZE
    d_total *= tl.load(norm.inverse_deviation + rows, real, 0.0)[:, None]
    store_tile(d_residual, rows, real, columns, SIZE, d_total)

    if linear is not None:
        rounded = d_total.to(d_residual.dtype.element_ty)
        for start in range(0, INPUTS, STEP):
            inner = start + tl.arange(0, STEP)
            weight = load_tile(linear[0], columns, columns < SIZE, inner, INPUTS)
            d_inputs = tl.dot(rounded, weight, input_precision=PRECISION)
            if rectified is not None:
                active = load_tile(rectified, rows, real, inner, INPUTS).to(tl.float32) > 0
                d_inputs = tl.where(active, d_inputs, 0.0)
            store_tile(linear[1], rows, real, inner, INPUTS, d_inputs)


@triton.jit
def _gate_backward(
    gate, d_logit, d_x, d_total, d_condition, d_weights,
    SIZE: tl.constexpr, TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    sample, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    weight, condition = _row(gate.weight, columns, SIZE), _row(gate.condition + sample * SIZE, columns, SIZE)
    total = tl.zeros((1, WIDTH), tl.float32)
    for start in range(0, gate.segments, TILE):
        places = start + tl.arange(0, TILE)
        rows, real = sample * gate.segments + places, places < gate.segments
        upstream = tl.load(d_logit + rows, real, 0.0)[:, None]
        total += tl.sum(upstream * load_tile(gate.x, rows, real, columns, SIZE).to(tl.float32), 0)[None, :]
        through_layers = load_tile(d_x, rows, real, columns, SIZE).to(tl.float32)
        store_tile(d_total, rows, real, columns, SIZE, through_layers + upstream * (weight * condition))
    where, inside = sample * SIZE + columns[None, :], (columns < SIZE)[None, :]
    tl.store(d_condition + where, total * weight, inside)
    tl.store(d_weights + where, total * condition, inside)
