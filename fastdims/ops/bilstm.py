"""One bidirectional LSTM layer over padded rows, with the results of `torch.nn.LSTM` on packed ones.

Where the recurrent weights fit on chip, the kernel keeps them there and runs a whole sequence in one launch.
The CPU has kernels of its own. Otherwise cuDNN or oneDNN does the work.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops import plain
from fastdims.ops.bilstm_native import native_bilstm
from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import (
    autocast_inputs,
    custom_op,
    is_exporting,
    register_gradient,
    runs_natively,
    shared_memory,
)
from fastdims.ops.library_lstm import LSTMWeights, by_direction, library_bilstm, new_outputs
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_DIMS = {"weight_ih": "4H I", "weight_hh": "4H H", "bias_ih": "4H", "bias_hh": "4H"}
_WIDEST_IN_REGISTERS = 128  # four 16-bit matrices then take half of a multiprocessor's registers


def bilstm(x: Tensor, lengths: Tensor | None, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """One bidirectional LSTM layer over padded rows.

    Args:
        x: [B, S, I]. Its padding is never read.
        lengths: [B], in any order, clamped to [0, S]; or None for whole rows.
        weights: The eight of a `torch.nn.LSTM` layer: weight_ih [4H, I], weight_hh [4H, H], bias_ih [4H] and
            bias_hh [4H], forward and then reverse.

    Returns:
        The outputs [B, S, 2H], zero on padding, and each direction's last hidden and cell states [B, 2, H].

    Example:
        >>> forward, reverse = torch.nn.LSTM(8, 16, bidirectional=True).all_weights
        >>> outputs, hidden, cell = bilstm(torch.randn(2, 5, 8), torch.tensor([5, 3]), forward + reverse)
    """
    if len(weights) != 8:
        raise ValueError(f"weights must be 8 tensors, not {len(weights)}")
    ahead, reverse = by_direction(weights)
    hidden_size = ahead.weight_hh.shape[-1]
    check = Arguments(**{"H": hidden_size, "4H": 4 * hidden_size})
    check.floating("x", x, "B S I")
    check.integer("lengths", lengths, "B")
    for direction in (ahead, reverse):
        for name, dims in _DIMS.items():
            check.floating(name, getattr(direction, name), dims)
    if x.shape[1] == 0:
        raise ValueError("x must have at least one step")

    if is_exporting():
        return plain.bilstm(x, lengths, weights)
    x, *weights = autocast_inputs(x, *weights)
    if lengths is None:
        lengths = x.new_full(x.shape[:1], x.shape[1], dtype=torch.int64)
    if runs_natively(x):
        return native_bilstm(x, lengths, weights)
    widths, counts = {"inputs": x.shape[2], "hidden": hidden_size}, {"rows": x.shape[0], "steps": x.shape[1]}
    fits_in_registers = x.element_size() == 2 and hidden_size <= _WIDEST_IN_REGISTERS
    if (fits_in_registers or _fits_in_shared_memory(x, hidden_size)) and _KERNEL.runs(x, widths, counts):
        output, hidden, cell, *_ = _bilstm(x, lengths, list(weights), training=torch.is_grad_enabled())
        return output, hidden, cell
    return library_bilstm(x, lengths, weights)


def _fits_in_shared_memory(x: Tensor, hidden_size: int) -> bool:
    """The kernel holds four square weight tiles, and up to 96 rows of states and gates."""
    tile = 1 << (hidden_size - 1).bit_length()
    return (4 * tile + 96) * tile * x.element_size() <= shared_memory(x)


def _allocate_forward(x: Tensor, weights: list[Tensor], training: bool) -> tuple[Tensor, ...]:
    output, hidden, cell = new_outputs(x, weights)
    kept_rows, (_, steps, both_directions) = x.shape[0] if training else 0, output.shape
    gates = x.new_empty(kept_rows, steps, 4 * both_directions)
    cells = x.new_empty(kept_rows, steps, both_directions, dtype=torch.float32)
    return output, hidden, cell, gates, cells, x.new_empty(4 * both_directions, x.shape[2])


def _recurrence(x: Tensor, weights: list[Tensor]) -> dict[str, Any]:
    """The arguments that both of the kernel's passes take."""
    from fastdims_kernels.bilstm import Direction

    ahead, reverse = by_direction(weights)
    return {
        "ahead": Direction(weight_hh=ahead.weight_hh, bias_ih=ahead.bias_ih, bias_hh=ahead.bias_hh),
        "reverse": Direction(weight_hh=reverse.weight_hh, bias_ih=reverse.bias_ih, bias_hh=reverse.bias_hh),
        "in_registers": not _fits_in_shared_memory(x, ahead.weight_hh.shape[1]),
    }


@custom_op(_allocate_forward)
def _bilstm(
    x: Tensor, lengths: Tensor, weights: list[Tensor], training: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Also returns, for the gradient, every step's gates and cell, and both directions' weight_ih."""
    from fastdims_kernels import bilstm as kernels

    output, hidden, cell, gates, cells, input_weight = _allocate_forward(x, weights, training)
    torch.cat([direction.weight_ih for direction in by_direction(weights)], out=input_weight)
    kernels.forward(
        projected=F.linear(x, input_weight),
        lengths=lengths,
        output=output,
        last_hidden=hidden,
        last_cell=cell,
        gates=gates if training else None,
        cells=cells if training else None,
        **_recurrence(x, weights),
    )
    return output, hidden, cell, gates, cells, input_weight


def _gathered_width(x: Tensor, output: Tensor) -> int:
    """Of [x, both earlier hidden states, 1], aligned for tensor cores."""
    return (x.shape[2] + output.shape[2] + 8) // 8 * 8


def _allocate_backward(x: Tensor, output: Tensor) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(4 * output.shape[2], _gathered_width(x, output))


@custom_op(_allocate_backward)
def _bilstm_backward(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    input_weight: Tensor,
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The gradient of x, and that of all weights as one matrix over [x, both earlier hidden states, 1]."""
    from fastdims_kernels import bilstm as kernels

    d_gates, inputs = torch.empty_like(gates), x.new_empty(*x.shape[:2], _gathered_width(x, output))
    kernels.backward(
        lengths=lengths,
        output=output,
        gates=gates,
        cells=cells,
        d_output=d_output,
        d_last_hidden=d_hidden,
        d_last_cell=d_cell,
        d_gates=d_gates,
        **_recurrence(x, weights),
    )
    kernels.gather_inputs(x=x, lengths=lengths, output=output, inputs=inputs)
    return d_gates @ input_weight, d_gates.flatten(0, 1).T @ inputs.flatten(0, 1)


def _gradients(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    input_weight: Tensor,
    output: Tensor,
    gates: Tensor,
    cells: Tensor,
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> dict[str, Any]:
    d_x, d_all = _bilstm_backward(
        x=x, lengths=lengths, weights=weights, input_weight=input_weight, output=output, gates=gates,
        cells=cells, d_output=d_output, d_hidden=d_hidden, d_cell=d_cell,
    )  # fmt: skip
    inputs, width = x.shape[2], output.shape[2] // 2
    d_weights: list[Tensor] = []
    for direction, rows in enumerate(d_all.chunk(2)):
        d_bias, d_recurrent = rows[:, inputs + 2 * width], rows.narrow(1, inputs + direction * width, width)
        d_weights += LSTMWeights(
            weight_ih=rows[:, :inputs], weight_hh=d_recurrent, bias_ih=d_bias, bias_hh=d_bias
        )
    return {"x": d_x, "weights": d_weights}


register_gradient(_bilstm, _gradients, outputs=("output", "hidden", "cell", "gates", "cells", "input_weight"))


def _trial(draw: Draw, *, inputs: int, hidden: int, rows: int = 16, steps: int = 64) -> Callable[[], Any]:
    def direction() -> LSTMWeights:
        return LSTMWeights(
            weight_ih=draw.weight(4 * hidden, inputs),
            weight_hh=draw.weight(4 * hidden, hidden),
            bias_ih=draw.normal(4 * hidden, scale=0.3),
            bias_hh=draw.normal(4 * hidden, scale=0.3),
        )

    weights = [*direction(), *direction()]
    return partial(bilstm, draw.normal(rows, steps, inputs), draw.lengths(rows, steps), weights)


_KERNEL = Kernel("BiLSTM kernel", _trial, timed=True)
