"""Conditional self-attention (eq. 5-7): Transformer layers over segments, gated by the article."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.linear import linear
from fastdims.ops.masks import length_mask
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_LARGEST_KERNEL_HEAD = 128
_FEW_SEGMENTS = 4


class LayerWeights(NamedTuple):
    """One post-LN Transformer layer, in the order of `torch.nn.TransformerEncoderLayer.parameters()`."""

    qkv_weight: Tensor
    qkv_bias: Tensor
    output_weight: Tensor
    output_bias: Tensor
    expand_weight: Tensor
    expand_bias: Tensor
    reduce_weight: Tensor
    reduce_bias: Tensor
    norm1_weight: Tensor
    norm1_bias: Tensor
    norm2_weight: Tensor
    norm2_bias: Tensor


_LAYER_DIMS = ("3D D", "3D", "D D", "D", "F D", "F", "D F", "D", "D", "D", "D", "D")


def conditional_self_attention(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    layers: Sequence[LayerWeights],
    gate_weight: Tensor,
    gate_bias: Tensor,
    heads: int,
) -> Tensor:
    """`layers(x) * sigmoid(linear(x * condition))`, zero on padding.

    A layer is `y = norm1(x + attention(x))`, then `norm2(y + reduce(relu(expand(y))))`.
    x is [B, G, D], condition [B, D], lengths [B], gate_weight [1, D] and gate_bias [1].
    """
    arguments = Arguments()
    arguments.floating("x", x, "B G D")
    arguments.sizes.update({"3D": 3 * x.shape[2], "one": 1})
    arguments.floating("condition", condition, "B D")
    arguments.integer("lengths", lengths, "B")
    arguments.floating("gate_weight", gate_weight, "one D")
    arguments.floating("gate_bias", gate_bias, "one")
    if not layers:
        raise ValueError("layers must hold at least one layer")
    for layer in layers:
        if not _plainly_fits(layer, x):  # a tenth of the time of the checks that can name a fault
            arguments.sizes.pop("F", None)
            for name, weight, dims in zip(LayerWeights._fields, layer, _LAYER_DIMS, strict=True):
                arguments.floating(name, weight, dims)
    if heads < 1 or x.shape[2] % heads:
        raise ValueError(f"heads must divide the size {x.shape[2]}, and {heads} does not")

    x, condition, gate_weight, gate_bias, *weights = autocast_inputs(
        x, condition, gate_weight, gate_bias, *(weight for layer in layers for weight in layer)
    )
    widths = {
        "width": x.shape[2],
        "inner": layers[0].expand_weight.shape[0],
        "heads": heads,
        "layers": len(layers),
        "ragged": lengths is not None,
    }
    fits_on_chip = x.shape[2] // heads <= _LARGEST_KERNEL_HEAD
    if x.numel() and fits_on_chip and _KERNEL.runs(x, widths, counts={"segments": x.shape[1]}):
        return _conditional_self_attention(x, condition, lengths, gate_weight, gate_bias, weights, heads)[-1]
    return _in_pytorch(x, condition, lengths, gate_weight, gate_bias, weights, heads)


def _plainly_fits(layer: LayerWeights, x: Tensor) -> bool:
    dtype, device, size = x.dtype, x.device, x.shape[2]
    if not all(isinstance(w, Tensor) and w.dtype == dtype and w.device == device for w in layer):
        return False
    inner = layer[5].numel()
    shapes = [(3 * size, size), (3 * size,), (size, size), (size,), (inner, size), (inner,), (size, inner)]
    return [weight.shape for weight in layer] == shapes + [(size,)] * 5


def _by_layer(weights: Sequence[Tensor]) -> list[LayerWeights]:
    count = len(LayerWeights._fields)
    return [LayerWeights(*weights[start : start + count]) for start in range(0, len(weights), count)]


def _in_pytorch(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    heads: int,
) -> Tensor:
    batch, segments, size = x.shape
    gate = torch.baddbmm(gate_bias, x, (condition * gate_weight).unsqueeze(2))
    gate = gate.to(accumulator_type(gate)).sigmoid()  # its gradient is a long sum that mostly cancels
    visible = None
    if lengths is not None:
        gate = gate * length_mask(lengths, segments).unsqueeze(2)
        visible = length_mask(lengths.clamp(min=1), segments)[:, None]

    rows = x.flatten(0, 1)
    for layer in _by_layer(weights):
        qkv = linear(rows, layer.qkv_weight, layer.qkv_bias).view(batch, segments, 3, heads, size // heads)
        query, key, value = qkv.unbind(2)
        attended = _attend(query, key, value, visible)
        update = linear(attended.reshape(rows.shape), layer.output_weight, layer.output_bias)
        rows = F.layer_norm(update.add_(rows), (size,), layer.norm1_weight, layer.norm1_bias)
        hidden = linear(rows, layer.expand_weight, layer.expand_bias).relu_()
        update = linear(hidden, layer.reduce_weight, layer.reduce_bias)
        rows = F.layer_norm(update.add_(rows), (size,), layer.norm2_weight, layer.norm2_bias)
    return (rows.view_as(x) * gate).to(x.dtype)


def _attend(query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """All are [B, G, heads, D / heads], but `visible` [B, 1, G]."""
    if query.dtype.itemsize >= 4 and not torch.compiler.is_compiling() and query.shape[1] <= _FEW_SEGMENTS:
        # The library would make a call for each head's tiny matrices.
        scores = (query.unsqueeze(2) * key.unsqueeze(1)).sum(4) * query.shape[3] ** -0.5
        scores = scores if visible is None else scores.where(visible.unsqueeze(3), -torch.inf)
        return (scores.softmax(2).unsqueeze(4) * value.unsqueeze(1)).sum(2)
    query, key, value = (part.transpose(1, 2) for part in (query, key, value))
    mask = None if visible is None else visible.unsqueeze(1)
    return F.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)


def _results_like(x: Tensor, *others: Any) -> list[Tensor]:
    from fastdims_kernels import self_attention as kernels

    return kernels.new_results(x, *others[-2:])


@custom_op(_results_like)
def _conditional_self_attention(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    heads: int,
) -> list[Tensor]:
    """What the backward pass needs, and last the output."""
    from fastdims_kernels import self_attention as kernels

    return kernels.forward(x, condition, lengths, gate_weight, gate_bias, weights, heads)


def _gradients_like(_: Tensor, x: Tensor, condition: Tensor, *others: Any) -> list[Tensor]:
    _, gate_weight, gate_bias, weights, _ = others
    shapes = [tensor.shape for tensor in (x, condition, gate_weight, gate_bias)]
    for layer in _by_layer(weights):
        shapes += [*(weight.shape for weight in layer[:8]), torch.Size((4, x.shape[2]))]
    return [x.new_empty(shape) for shape in shapes]


@custom_op(_gradients_like)
def _conditional_self_attention_backward(
    d_output: Tensor,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    results: list[Tensor],
) -> list[Tensor]:
    from fastdims_kernels import self_attention as kernels

    return kernels.backward(d_output, x, condition, lengths, gate_weight, gate_bias, weights, results)


def _save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    *tensors, weights, _ = inputs
    ctx.weight_count = len(weights)
    # The backward pass never reads the output, which the caller may therefore change in place.
    ctx.save_for_backward(*tensors, *weights, *output[:-1])
    ctx.mark_non_differentiable(*output[:-1])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, upstream: list[Tensor]) -> tuple[Any, ...]:
    (x, condition, lengths, gate_weight, gate_bias, *rest), count = ctx.saved_tensors, ctx.weight_count
    d_x, d_condition, d_gate_weight, d_gate_bias, *stacked = _conditional_self_attention_backward(
        upstream[-1], x, condition, lengths, gate_weight, gate_bias, rest[:count], rest[count:]
    )
    d_weights = []
    for start in range(0, len(stacked), 9):
        d_weights += [*stacked[start : start + 8], *stacked[start + 8].unbind()]
    return d_x, d_condition, None, d_gate_weight, d_gate_bias, d_weights, None


torch.library.register_autograd(_conditional_self_attention, _backward, setup_context=_save)  # type: ignore[arg-type]


def _trial(
    draw: Draw, *, width: int, inner: int, heads: int, layers: int, ragged: bool, segments: int = 2
) -> Callable[[], Any]:
    def layer() -> LayerWeights:
        # Far from zero, so that rounding switches few ReLUs.
        expand_bias = draw.normal(inner, scale=8.0)
        return LayerWeights(
            qkv_weight=draw.weight(3 * width, width),
            qkv_bias=draw.normal(3 * width, scale=0.3),
            output_weight=draw.weight(width, width),
            output_bias=draw.normal(width, scale=0.3),
            expand_weight=draw.weight(inner, width),
            expand_bias=expand_bias,
            reduce_weight=draw.normal(width, inner, scale=0.2 * inner**-0.5),
            reduce_bias=draw.normal(width, scale=0.3),
            norm1_weight=draw.normal(width),
            norm1_bias=draw.normal(width, scale=0.3),
            norm2_weight=draw.normal(width),
            norm2_bias=draw.normal(width, scale=0.3),
        )

    rows = 4
    return partial(
        conditional_self_attention,
        x=draw.normal(rows, segments, width),
        condition=draw.normal(rows, width),
        lengths=draw.lengths(rows, segments) if ragged else None,
        layers=[layer() for _ in range(layers)],
        gate_weight=draw.weight(1, width),
        gate_bias=draw.normal(1),
        heads=heads,
    )


_KERNEL = Kernel("self-attention kernel", _trial)
