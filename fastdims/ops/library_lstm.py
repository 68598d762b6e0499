"""cuDNN's or oneDNN's bidirectional LSTM over padded rows, which is several times as fast as packed ones.

One more input feature marks the padding. Its weights shut the input and output gates and open the forget
gate, so that padding changes nothing.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdims.ops.dispatch import custom_op
from fastdims.ops.masks import length_mask

_SATURATING = 1e4
_MARK_WIDTH = 8  # keeps the rows aligned for tensor cores


def library_bilstm(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """The compiler would unroll torch's LSTM anew for every length, so it gets an opaque op."""
    return (_opaque_bilstm if torch.compiler.is_compiling() else _run)(x, lengths, weights)


def _run(x: Tensor, lengths: Tensor, weights: Sequence[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    batch, steps, _ = x.shape
    hidden_size = weights[1].shape[1]
    padding = ~length_mask(lengths, steps)[..., None]
    marked = torch.cat([x.masked_fill(padding, 0), padding.expand(-1, -1, _MARK_WIDTH).to(x.dtype)], 2)
    mark = x.new_full((4, hidden_size, _MARK_WIDTH), -_SATURATING / _MARK_WIDTH)
    mark[1].neg_()
    weights = [w if i % 4 else torch.cat([w, mark.flatten(0, 1)], 1) for i, w in enumerate(weights)]
    if x.is_cuda:
        weights = _in_cudnn_order(weights)

    start = x.new_zeros(2, batch, hidden_size)
    with torch.autocast("cuda", enabled=False):  # which would make cuDNN's inputs fp16
        output, hidden, cell = torch.lstm(
            marked, (start, start), weights, True, 1, 0.0, torch.is_grad_enabled(), True, True
        )
    output = output.masked_fill(padding, 0)
    last = (lengths.long() - 1).clamp(0, steps - 1)[:, None, None].expand(-1, 1, hidden_size)
    hidden = torch.cat([output[..., :hidden_size].gather(1, last), output[:, :1, hidden_size:]], 1)
    return output, hidden, cell.transpose(0, 1)


def _in_cudnn_order(weights: list[Tensor]) -> list[Tensor]:
    """Views of one buffer that holds the matrices and then the biases, so that cuDNN need not repack them."""
    order = [0, 1, 4, 5, 2, 3, 6, 7]
    parts = torch.cat([weights[i].flatten() for i in order]).split([weights[i].numel() for i in order])
    return [parts[order.index(i)].view_as(weight) for i, weight in enumerate(weights)]


def _allocate_forward(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, ...]:
    (batch, steps, _), width = x.shape, weights[1].shape[1]
    return x.new_empty(batch, steps, 2 * width), x.new_empty(batch, 2, width), x.new_empty(batch, 2, width)


@custom_op(_allocate_forward)
def _opaque_bilstm(x: Tensor, lengths: Tensor, weights: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    output, hidden, cell = _run(x, lengths, weights)
    return output.contiguous(), hidden.contiguous(), cell.contiguous()


@custom_op(lambda x, lengths, weights, upstream: [tensor.new_empty(tensor.shape) for tensor in (x, *weights)])
def _opaque_bilstm_backward(
    x: Tensor, lengths: Tensor, weights: list[Tensor], upstream: list[Tensor]
) -> list[Tensor]:
    """Runs the forward pass again: an op cannot return the library's workspace."""
    autograd_on = torch._C._SetExcludeDispatchKeyGuard(torch._C.DispatchKey.AutogradFunctionality, False)
    with autograd_on, torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in (x, *weights)]
        gradients = torch.autograd.grad(_run(leaves[0], lengths, leaves[1:]), leaves, upstream)
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in gradients]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0], inputs[1], *inputs[2])


def _backward(ctx: Any, *upstream: Tensor) -> tuple[Any, ...]:
    x, lengths, *weights = ctx.saved_tensors
    d_x, *d_weights = _opaque_bilstm_backward(x, lengths, weights, list(upstream))
    return d_x, None, d_weights


torch.library.register_autograd(_opaque_bilstm, _backward, setup_context=_save)
