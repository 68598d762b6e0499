"""cuDNN's or oneDNN's bidirectional LSTM over padded rows, which is several times as fast as packed ones.

One more input feature marks the padding. Its weights shut the input and output gates and open the forget
gate, so that padding changes nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.ops.dispatch import custom_op, register_gradient
from fastdims.ops.masks import length_mask

_SATURATING = 1e4
_FORGET_GATE = 1  # of torch's input, forget, cell and output gates
_MARK_WIDTH = 8  # keeps the rows aligned for tensor cores

# Up to these hidden sizes torch asks cuDNN for its persistent kernel (`use_rnn_persist_small_h` in RNN.cpp).
_PERSISTENT_IN_TRAINING, _PERSISTENT_IN_INFERENCE = 128, 192


class LSTMWeights(NamedTuple):
    """One direction of a `torch.nn.LSTM` layer."""

    weight_ih: Tensor
    weight_hh: Tensor
    bias_ih: Tensor
    bias_hh: Tensor


def by_direction(weights: Sequence[Tensor]) -> tuple[LSTMWeights, LSTMWeights]:
    """A bidirectional layer's eight weights, as those that read ahead and those that read in reverse."""
    count = len(LSTMWeights._fields)
    return LSTMWeights._make(weights[:count]), LSTMWeights._make(weights[count:])


def new_outputs(x: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """Room for the outputs, the last hidden states and the last cells."""
    (batch, steps, _), (ahead, _) = x.shape, by_direction(weights)
    width = ahead.weight_hh.shape[1]
    return x.new_empty(batch, steps, 2 * width), x.new_empty(batch, 2, width), x.new_empty(batch, 2, width)


def library_bilstm(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The compiler would unroll torch's LSTM anew for every length, so it gets an opaque op."""
    return (_opaque_bilstm if torch.compiler.is_compiling() else _run)(x, lengths, weights)


def _run(x: Tensor, lengths: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    (batch, steps, _), (ahead, reverse) = x.shape, by_direction(weights)
    hidden_size = ahead.weight_hh.shape[1]
    dtype = _library_type(x, hidden_size)
    padding = ~length_mask(lengths, steps)[..., None]
    marked = torch.cat([x.masked_fill(padding, 0), padding.expand(-1, -1, _MARK_WIDTH).to(dtype)], 2)
    mark = x.new_full((4, hidden_size, _MARK_WIDTH), -_SATURATING / _MARK_WIDTH)
    mark[_FORGET_GATE].neg_()
    ahead, reverse = (
        direction._replace(weight_ih=torch.cat([direction.weight_ih, mark.flatten(0, 1)], 1))
        for direction in (ahead, reverse)
    )
    if x.is_cuda:
        ahead, reverse = _in_cudnn_order(ahead, reverse, dtype)

    start = marked.new_zeros(2, batch, hidden_size)
    with torch.autocast("cuda", enabled=False):  # which would make cuDNN's inputs fp16
        output, _, cell = torch.lstm(
            input=marked,
            hx=(start, start),
            params=[*ahead, *reverse],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=torch.is_grad_enabled(),
            bidirectional=True,
            batch_first=True,
        )
    output = output.to(x.dtype).masked_fill(padding, 0)
    last = (lengths.long() - 1).clamp(0, steps - 1)[:, None, None].expand(-1, 1, hidden_size)
    hidden = torch.cat([output[..., :hidden_size].gather(1, last), output[:, :1, hidden_size:]], 1)
    return output, hidden, cell.to(x.dtype).transpose(0, 1)


def _library_type(x: Tensor, hidden_size: int) -> torch.dtype:
    """cuDNN has no persistent kernel for bf16, and would launch at every step.

    It has one for fp16 and one for fp32. Only fp32 has bf16's range, which unscaled gradients need.
    """
    largest = _PERSISTENT_IN_TRAINING if torch.is_grad_enabled() else _PERSISTENT_IN_INFERENCE
    return torch.float32 if x.is_cuda and x.dtype == torch.bfloat16 and hidden_size <= largest else x.dtype


def _in_cudnn_order(
    ahead: LSTMWeights, reverse: LSTMWeights, dtype: torch.dtype
) -> tuple[LSTMWeights, LSTMWeights]:
    """Views of one buffer that holds the matrices and then the biases, so that cuDNN need not repack them."""
    ordered = {
        (direction, name): getattr(weights, name)
        for names in (("weight_ih", "weight_hh"), ("bias_ih", "bias_hh"))
        for direction, weights in (("ahead", ahead), ("reverse", reverse))
        for name in names
    }
    buffer = torch.cat([weight.flatten() for weight in ordered.values()]).to(dtype)
    parts = buffer.split([weight.numel() for weight in ordered.values()])
    views = {key: part.view_as(ordered[key]) for key, part in zip(ordered, parts, strict=True)}
    return (
        LSTMWeights._make(views["ahead", name] for name in LSTMWeights._fields),
        LSTMWeights._make(views["reverse", name] for name in LSTMWeights._fields),
    )


@custom_op(new_outputs)
def _opaque_bilstm(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    output, hidden, cell = _run(x, lengths, weights)
    return output.contiguous(), hidden.contiguous(), cell.contiguous()


@custom_op(lambda x, weights: [tensor.new_empty(tensor.shape) for tensor in (x, *weights)])
def _opaque_bilstm_backward(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> list[Tensor]:
    """The gradients of x and the weights. It runs forward again: an op cannot return cuDNN's workspace."""
    autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd_on, torch.enable_grad():
        x, *weights = (tensor.detach().clone().requires_grad_() for tensor in (x, *weights))
        outputs = _run(x, lengths, weights)
        upstream = [
            torch.zeros_like(output) if gradient is None else gradient
            for output, gradient in zip(outputs, (d_output, d_hidden, d_cell), strict=True)
        ]
        gradients = torch.autograd.grad(outputs, [x, *weights], upstream)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _gradients(
    x: Tensor,
    lengths: Tensor,
    weights: list[Tensor],
    d_output: Tensor | None,
    d_hidden: Tensor | None,
    d_cell: Tensor | None,
) -> dict[str, Tensor | list[Tensor]]:
    d_x, *d_weights = _opaque_bilstm_backward(
        x=x, lengths=lengths, weights=weights, d_output=d_output, d_hidden=d_hidden, d_cell=d_cell
    )
    return {"x": d_x, "weights": d_weights}


register_gradient(_opaque_bilstm, _gradients, outputs=("output", "hidden", "cell"))
