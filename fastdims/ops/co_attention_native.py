"""Co-attention by the CPU kernels."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastdims import native
from fastdims.ops.dispatch import custom_op, register_gradient, runs_natively

_LONGEST_SHORT_SIDE, _LARGEST_PRODUCT = 64, 1 << 25


def suits_cpu_kernels(long: Tensor, short: Tensor) -> bool:
    """One thread takes a whole row of the batch, with products that are not cut to fit the cache."""
    (_, many, size), few = long.shape, short.shape[1]
    return runs_natively(long) and 0 < few <= _LONGEST_SHORT_SIDE and many * few * size <= _LARGEST_PRODUCT


class _Results(NamedTuple):
    """Both outputs, then what the gradient needs."""

    long_output: Tensor
    short_output: Tensor
    projected: Tensor
    keys: Tensor
    over_short: Tensor
    over_long: Tensor


class Gradients(NamedTuple):
    long: Tensor
    long_weight: Tensor
    long_bias: Tensor
    short: Tensor
    short_weight: Tensor
    short_bias: Tensor


def _empty_results(long: Tensor, short: Tensor) -> _Results:
    scores = (*short.shape[:2], long.shape[1])
    return _Results(
        long_output=long.new_empty(long.shape),
        short_output=short.new_empty(short.shape),
        projected=short.new_empty(short.shape),
        keys=short.new_empty(short.shape),
        over_short=long.new_empty(scores),
        over_long=long.new_empty(scores),
    )


@custom_op(_empty_results)
def native_co_attention(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    """Returns the `_Results`."""
    results = _empty_results(long, short)
    native.call(
        "co_attention_forward",
        long=long, long_weight=long_weight, long_bias=long_bias, long_lengths=long_lengths,
        short=short, short_weight=short_weight, short_bias=short_bias, short_lengths=short_lengths,
        softmax=softmax, **results._asdict(),
    )  # fmt: skip
    return results


def empty_gradients(long: Tensor, short: Tensor) -> Gradients:
    size = long.shape[2]
    return Gradients._make(
        side.new_empty(shape) for side in (long, short) for shape in (side.shape, (size, size), (size,))
    )


@custom_op(empty_gradients)
def _native_co_attention_backward(
    long: Tensor, long_weight: Tensor, long_bias: Tensor, long_lengths: Tensor | None,
    short: Tensor, short_weight: Tensor, short_bias: Tensor, short_lengths: Tensor | None, softmax: bool,
    projected: Tensor, keys: Tensor, over_short: Tensor, over_long: Tensor,
    d_long_output: Tensor | None, d_short_output: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    gradients = empty_gradients(long, short)
    native.call(
        "co_attention_backward",
        long=long, long_weight=long_weight, long_bias=long_bias, long_lengths=long_lengths,
        short=short, short_weight=short_weight, short_bias=short_bias, short_lengths=short_lengths,
        softmax=softmax, projected=projected, keys=keys, over_short=over_short, over_long=over_long,
        d_long_output=torch.zeros_like(long) if d_long_output is None else d_long_output,
        d_short_output=torch.zeros_like(short) if d_short_output is None else d_short_output,
        **{f"d_{name}": gradient for name, gradient in gradients._asdict().items()},
    )  # fmt: skip
    return gradients


register_gradient(
    native_co_attention, _native_co_attention_backward, outputs=_Results._fields, gradients=Gradients._fields
)
