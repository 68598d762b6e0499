"""One bidirectional LSTM layer over padded rows, with the results of `torch.nn.LSTM` on packed ones.

Where the recurrent weights fit on chip, the kernel keeps them there and runs a whole sequence in one launch.
Otherwise cuDNN or oneDNN does the work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import autocast_inputs, custom_op, shared_memory
from fastdims.ops.library_lstm import library_bilstm
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_WEIGHTS = {"weight_ih": "4H I", "weight_hh": "4H H", "bias_ih": "4H", "bias_hh": "4H"}


def bilstm(x: Tensor, lengths: Tensor | None, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The outputs [B, S, 2H], zero on padding, and each direction's last hidden and cell states [B, 2, H].

    x [B, S, I], lengths [B] in any order, clamped to [0, S]. `weights` are the eight of a `torch.nn.LSTM`
    layer: weight_ih, weight_hh, bias_ih and bias_hh, forward and then reverse.
    """
    if len(weights) != 8:
        raise ValueError(f"weights must be 8 tensors, not {len(weights)}")
    hidden_size = weights[1].shape[-1]
    check = Arguments(**{"H": hidden_size, "4H": 4 * hidden_size})
    check.floating("x", x, "B S I")
    check.integer("lengths", lengths, "B")
    for (name, dims), weight in zip(list(_WEIGHTS.items()) * 2, weights, strict=True):
        check.floating(name, weight, dims)
    if x.shape[1] == 0:
        raise ValueError("x must have at least one step")

    x, *weights = autocast_inputs(x, *weights)
    if lengths is None:
        lengths = x.new_full(x.shape[:1], x.shape[1], dtype=torch.int64)
    widths, counts = {"inputs": x.shape[2], "hidden": hidden_size}, {"rows": x.shape[0], "steps": x.shape[1]}
    if _fits_on_chip(x, hidden_size) and _KERNEL.runs(x, widths, counts):
        return _bilstm(x, lengths, list(weights))[:3]
    return library_bilstm(x, lengths, weights)


def _fits_on_chip(x: Tensor, hidden_size: int) -> bool:
    """The kernel holds four square weight tiles, and five tiles of 16 rows."""
    tile = 1 << (hidden_size - 1).bit_length()
    return (4 * tile + 5 * 16) * tile * x.element_size() <= shared_memory(x)


def _allocate_forward(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, ...]:
    (batch, steps, _), width = x.shape, weights[1].shape[1]
    return (
        x.new_empty(batch, steps, 2 * width),
        x.new_empty(batch, 2, width),
        x.new_empty(batch, 2, width),
        x.new_empty(batch, steps, 8 * width),
        x.new_empty(batch, steps, 2 * width, dtype=torch.float32),
    )


@custom_op(_allocate_forward)
def _bilstm(
    x: Tensor, lengths: Tensor, weights: list[Tensor]
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also returns every step's gates and cell, for the gradient."""
    from fastdims_kernels import bilstm

    outputs: Any = _allocate_forward(x, lengths, weights)
    projected = F.linear(x, torch.cat([weights[0], weights[4]]))
    bilstm.forward(projected, lengths, *weights[1:4], *weights[5:], *outputs)
    return outputs


def _allocate_backward(x: Tensor, lengths: Tensor, weights: list[Tensor], *_: Any) -> tuple[Tensor, Tensor]:
    width = weights[1].shape[1]
    return x.new_empty(x.shape), x.new_empty(8 * width, _input_width(x.shape[2], width))


def _input_width(inputs: int, hidden_size: int) -> int:
    return (inputs + 2 * hidden_size + 8) // 8 * 8


@custom_op(_allocate_backward)
def _bilstm_backward(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and that of all weights as one matrix over [x, both earlier hidden states, 1]."""
    from fastdims_kernels import bilstm

    d_gates = torch.empty_like(gates)
    inputs = x.new_empty(*x.shape[:2], _input_width(x.shape[2], weights[1].shape[1]))
    saved = (x, lengths, weights[1], weights[5], output, gates, cells)
    bilstm.backward(*saved, d_output, d_hidden, d_cell, d_gates, inputs)
    return d_gates @ torch.cat([weights[0], weights[4]]), d_gates.flatten(0, 1).T @ inputs.flatten(0, 1)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], output[0], *output[3:], *inputs[2])
    ctx.mark_non_differentiable(*output[3:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, *upstream: Tensor | None) -> tuple[Any, ...]:
    x, lengths, output, gates, cells, *weights = ctx.saved_tensors
    d_x, d_all = _bilstm_backward(x, lengths, weights, output, gates, cells, *upstream[:3])
    inputs, width = x.shape[2], weights[1].shape[1]
    d_weights = []
    for direction, rows in enumerate(d_all.chunk(2)):
        d_bias = rows[:, inputs + 2 * width]
        d_weights += [rows[:, :inputs], rows.narrow(1, inputs + direction * width, width), d_bias, d_bias]
    return d_x, None, d_weights


torch.library.register_autograd(_bilstm, _backward, setup_context=_save)


def _trial(draw: Draw, *, inputs: int, hidden: int, rows: int = 16, steps: int = 64) -> Callable[[], Any]:
    weights = []
    for _direction in range(2):
        weights += [draw.weight(4 * hidden, inputs), draw.weight(4 * hidden, hidden)]
        weights += [draw.normal(4 * hidden, scale=0.3), draw.normal(4 * hidden, scale=0.3)]
    return partial(bilstm, draw.normal(rows, steps, inputs), draw.lengths(rows, steps), weights)


_KERNEL = Kernel("BiLSTM kernel", _trial, timed=True)
