"""What the pointer takes from the decoder's states (eq. 16), in one launch, and two for the gradient.

hidden = activation(W dropout(state) + b),    gate_logit = w [state; previous word] + c
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.dispatch import autocast_inputs, custom_op, register_gradient
from fastdims.ops.dropout import dropout as drop
from fastdims.ops.linear import linear
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


class ReadoutWeights(NamedTuple):
    """For states of width D, embeddings of width E and outputs of width O."""

    readout: Tensor  # [O, D]
    readout_bias: Tensor  # [O]
    gate: Tensor  # [1, D + E]
    gate_bias: Tensor  # [1]


def read_out(
    states: Tensor,
    previous: Tensor,
    weights: ReadoutWeights,
    *,
    sigmoid: bool,
    dropout: float = 0.0,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The input of the projection onto the vocabulary, and the logit of generating a word.

    Args:
        states: [B, T, D].
        previous: [B, T, E], the embedding of the word before each step.
        weights: Those of the readout and of the pointer's gate.
        sigmoid: Whether the readout ends in a sigmoid, and not in a tanh.
        dropout: The share of the states that the readout does not see. The gate sees them all.
        lengths: [B], past which the states are zero. The CPU kernels then skip those.

    Returns:
        The readout [B, T, O] and the gate's logit [B, T].

    Example:
        >>> weights = ReadoutWeights(torch.randn(8, 24), torch.zeros(8), torch.randn(1, 30), torch.zeros(1))
        >>> hidden, gate_logit = read_out(torch.randn(2, 5, 24), torch.randn(2, 5, 6), weights, sigmoid=False)
    """
    return _read_with_mask(
        states, previous, weights, sigmoid=sigmoid, dropout=dropout, kept=None, lengths=lengths
    )


def _read_with_mask(
    states: Tensor,
    previous: Tensor,
    weights: ReadoutWeights,
    sigmoid: bool,
    dropout: float,
    kept: Tensor | None,
    lengths: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The two paths draw different masks, so the trial gives both its own as `kept`."""
    states, previous = autocast_inputs(states, previous)
    widths = {
        "state": states.shape[2],
        "embedding": previous.shape[2],
        "output": weights.readout.shape[0],
        "sigmoid": sigmoid,
        "dropout": dropout > 0,
    }
    if states.numel() and _KERNEL.runs(states, widths):
        if dropout and kept is None:
            kept = states.new_empty(states.shape).bernoulli_(1 - dropout)
        weights = ReadoutWeights._make(autocast_inputs(*weights))
        hidden, gate_logit, _ = _read_out(
            states=states, previous=previous, **weights._asdict(), kept=kept, scale=1 / (1 - dropout),
            sigmoid=sigmoid,
        )  # fmt: skip
        return hidden, gate_logit

    dropped = drop(states, dropout, training=dropout > 0) if kept is None else states * kept / (1 - dropout)
    sums = linear(dropped, weights.readout, weights.readout_bias, lengths)
    gate_logit = F.linear(torch.cat([states, previous], 2), weights.gate, weights.gate_bias)
    return sums.sigmoid() if sigmoid else sums.tanh(), gate_logit.squeeze(2)


def _allocate_forward(states: Tensor, readout: Tensor, kept: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    steps = states.shape[:2]
    dropped = states.new_empty((0,) if kept is None else states.shape)
    return states.new_empty(*steps, readout.shape[0]), states.new_empty(steps), dropped


@custom_op(_allocate_forward)
def _read_out(
    states: Tensor,
    previous: Tensor,
    readout: Tensor,
    readout_bias: Tensor,
    gate: Tensor,
    gate_bias: Tensor,
    kept: Tensor | None,
    scale: float,
    sigmoid: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Also returns, for the gradient, the states after dropout."""
    from fastdims_kernels.decoder import readout as kernels

    hidden, gate_logit, dropped = _allocate_forward(states, readout, kept)
    kernels.forward(
        states=states, previous=previous, weights=ReadoutWeights(readout, readout_bias, gate, gate_bias),
        kept=kept, scale=scale, is_sigmoid=sigmoid, hidden=hidden, gate_logit=gate_logit, dropped=dropped,
    )  # fmt: skip
    return hidden, gate_logit, dropped


def _empty_gradients(states: Tensor, previous: Tensor, readout: Tensor, gate: Tensor) -> tuple[Tensor, ...]:
    shapes = states.shape, previous.shape, readout.shape, readout.shape[:1], (gate.shape[1] + 1,)
    return tuple(states.new_empty(shape) for shape in shapes)


@custom_op(_empty_gradients)
def _read_out_backward(
    states: Tensor,
    previous: Tensor,
    readout: Tensor,
    gate: Tensor,
    kept: Tensor | None,
    scale: float,
    sigmoid: bool,
    hidden: Tensor,
    dropped: Tensor,
    d_hidden: Tensor,
    d_gate_logit: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The last has the gradient of the gate's weights, and then that of its bias."""
    from fastdims_kernels.decoder import readout as kernels

    return kernels.backward(
        states=states, previous=previous, readout=readout, gate=gate, kept=kept, scale=scale,
        is_sigmoid=sigmoid, hidden=hidden, dropped=dropped, d_hidden=d_hidden, d_gate_logit=d_gate_logit,
    )  # fmt: skip


def _gradients(
    states: Tensor,
    previous: Tensor,
    readout: Tensor,
    gate: Tensor,
    kept: Tensor | None,
    scale: float,
    sigmoid: bool,
    hidden: Tensor,
    dropped: Tensor,
    d_hidden: Tensor | None,
    d_gate_logit: Tensor | None,
) -> dict[str, Tensor]:
    d_states, d_previous, d_readout, d_readout_bias, d_gate_and_bias = _read_out_backward(
        states=states, previous=previous, readout=readout, gate=gate, kept=kept, scale=scale, sigmoid=sigmoid,
        hidden=hidden, dropped=dropped, d_hidden=torch.zeros_like(hidden) if d_hidden is None else d_hidden,
        d_gate_logit=hidden.new_zeros(hidden.shape[:2]) if d_gate_logit is None else d_gate_logit,
    )  # fmt: skip
    d_gate, d_gate_bias = d_gate_and_bias.split([gate.shape[1], 1])
    d_weights = ReadoutWeights(d_readout, d_readout_bias, d_gate[None], d_gate_bias)
    return {"states": d_states, "previous": d_previous, **d_weights._asdict()}


register_gradient(_read_out, _gradients, outputs=("hidden", "gate_logit", "dropped"))


def _trial(
    draw: Draw, *, state: int, embedding: int, output: int, sigmoid: bool, dropout: bool
) -> Callable[[], Any]:
    rows, steps = 3, 15
    states, previous = draw.normal(rows, steps, state), draw.normal(rows, steps, embedding)
    weights = ReadoutWeights(
        readout=draw.weight(output, state),
        readout_bias=draw.normal(output, scale=0.3),
        gate=draw.weight(1, state + embedding),
        gate_bias=draw.normal(1),
    )
    kept = draw.ids(rows, steps, state, below=2).to(draw.dtype) if dropout else None
    return partial(
        _read_with_mask,
        states,
        previous,
        weights,
        sigmoid=sigmoid,
        dropout=0.5 if dropout else 0.0,
        kept=kept,
    )


_KERNEL = Kernel("readout kernel", _trial)
