"""Conditional self-attention (eq. 5-7): Transformer layers over segments, gated by the article."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.dispatch import (
    accumulator_type,
    autocast_inputs,
    custom_op,
    is_exporting,
    register_gradient,
    runs_natively,
)
from fastdims.ops.linear import linear
from fastdims.ops.masks import length_mask
from fastdims.ops.self_attention_native import MOST_SEGMENTS, empty_gradients, native_self_attention
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel

_LARGEST_KERNEL_HEAD = 128
_FEW_SEGMENTS = 4
_MOST_FUSED_ROWS = 2048  # up to which the kernels hold the linear layers too


class LayerWeights(NamedTuple):
    """One post-LN Transformer layer, in the order of `torch.nn.TransformerEncoderLayer.parameters()`.

    Args:
        qkv_weight: [3D, D], with `qkv_bias` [3D]: the packed queries, keys and values.
        output_weight: [D, D], with `output_bias` [D]: the projection after the attention.
        expand_weight: [F, D], with `expand_bias` [F]: the feed-forward layer before the ReLU.
        reduce_weight: [D, F], with `reduce_bias` [D]: the one after it.
        norm1_weight: [D], with `norm1_bias` [D]: the LayerNorm after the attention.
        norm2_weight: [D], with `norm2_bias` [D]: the LayerNorm after the feed-forward layers.

    Example:
        >>> weights = LayerWeights(*torch.nn.TransformerEncoderLayer(16, 2, 32).parameters())
    """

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


_LAYER_DIMS = {
    "qkv_weight": "3D D", "qkv_bias": "3D", "output_weight": "D D", "output_bias": "D",
    "expand_weight": "F D", "expand_bias": "F", "reduce_weight": "D F", "reduce_bias": "D",
    "norm1_weight": "D", "norm1_bias": "D", "norm2_weight": "D", "norm2_bias": "D",
}  # fmt: skip


def conditional_self_attention(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    layers: Sequence[LayerWeights],
    gate_weight: Tensor,
    gate_bias: Tensor,
    heads: int,
) -> Tensor:
    """`layers(x) * sigmoid(linear(x * condition))`.

    A layer is `y = norm1(x + attention(x))`, then `norm2(y + reduce(relu(expand(y))))`.

    Args:
        x: [B, G, D].
        condition: [B, D].
        lengths: [B], or None for whole rows.
        layers: At least one.
        gate_weight: [1, D].
        gate_bias: [1].
        heads: Must divide D.

    Returns:
        [B, G, D], zero on padding.

    Example:
        >>> layers = [LayerWeights(*torch.nn.TransformerEncoderLayer(16, 2, 32).parameters())]
        >>> x, condition, gate = torch.randn(2, 3, 16), torch.randn(2, 16), torch.nn.Linear(16, 1)
        >>> gated = conditional_self_attention(x, condition, None, layers, gate.weight, gate.bias, heads=2)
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
            for name, dims in _LAYER_DIMS.items():
                arguments.floating(name, getattr(layer, name), dims)
    if heads < 1 or x.shape[2] % heads:
        raise ValueError(f"heads must divide the size {x.shape[2]}, and {heads} does not")

    x, condition, gate_weight, gate_bias, *weights = autocast_inputs(
        x, condition, gate_weight, gate_bias, *_flat(layers)
    )
    if is_exporting():  # a look at the sizes would limit the exported graph to them
        return _in_pytorch(x, condition, lengths, gate_weight, gate_bias, weights, heads)
    if x.numel() and runs_natively(x) and x.shape[1] <= MOST_SEGMENTS:
        inner_widths = [layer.expand_weight.shape[0] for layer in layers]
        output, _ = native_self_attention(
            x, condition, lengths, gate_weight, gate_bias, weights, inner_widths, heads
        )
        return output
    widths = {
        "width": x.shape[2],
        "inner": layers[0].expand_weight.shape[0],
        "heads": heads,
        "layers": len(layers),
        "ragged": lengths is not None,
        "many_rows": 1 if x.shape[0] * x.shape[1] > _MOST_FUSED_ROWS else 0,  # bool() would stay a symbol
    }
    fits_on_chip = x.shape[2] // heads <= _LARGEST_KERNEL_HEAD
    if x.numel() and fits_on_chip and _KERNEL.runs(x, widths, counts={"segments": x.shape[1]}):
        output, _, _ = _conditional_self_attention(
            x, condition, lengths, gate_weight, gate_bias, weights, heads
        )
        return output
    return _in_pytorch(x, condition, lengths, gate_weight, gate_bias, weights, heads)


def _plainly_fits(layer: LayerWeights, x: Tensor) -> bool:
    dtype, device, size = x.dtype, x.device, x.shape[2]
    if not all(isinstance(w, Tensor) and w.dtype == dtype and w.device == device for w in layer):
        return False
    inner = layer.expand_bias.numel()
    shapes = [(3 * size, size), (3 * size,), (size, size), (size,), (inner, size), (inner,), (size, inner)]
    return [weight.shape for weight in layer] == shapes + [(size,)] * 5


def _by_layer(tensors: Sequence[Tensor], bundle: Any = LayerWeights) -> list[Any]:
    """A custom op takes and gives flat lists. This makes one named tuple of each layer's part."""
    count = len(bundle._fields)
    return [bundle._make(tensors[start : start + count]) for start in range(0, len(tensors), count)]


def _flat(layers: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    return [tensor for layer in layers for tensor in layer]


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


def _allocate_forward(x: Tensor, weights: list[Tensor], heads: int) -> tuple[Tensor, Tensor, list[Tensor]]:
    from fastdims_kernels.self_attention import new_kept

    opening = x.new_empty(x.shape[0] * x.shape[1], dtype=torch.float32)
    return x.new_empty(x.shape), opening, _flat(new_kept(x, _by_layer(weights), heads))


@custom_op(_allocate_forward)
def _conditional_self_attention(
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    heads: int,
) -> tuple[Tensor, Tensor, list[Tensor]]:
    """The output and, for the gradient, the gate's opening and what the layers keep."""
    from fastdims_kernels import self_attention as kernels

    output, opening, kept = _allocate_forward(x, weights, heads)
    kernels.forward(
        x=x,
        condition=condition,
        lengths=lengths,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        layers=_by_layer(weights),
        output=output,
        opening=opening,
        all_kept=_by_layer(kept, kernels.Kept),
    )
    return output, opening, kept


@custom_op(empty_gradients)
def _conditional_self_attention_backward(
    d_output: Tensor,
    x: Tensor,
    condition: Tensor,
    lengths: Tensor | None,
    gate_weight: Tensor,
    gate_bias: Tensor,
    weights: list[Tensor],
    opening: Tensor,
    kept: list[Tensor],
) -> tuple[Tensor, Tensor, Tensor, Tensor, list[Tensor]]:
    from fastdims_kernels import self_attention as kernels

    gradients = kernels.backward(
        d_output=d_output,
        x=x,
        condition=condition,
        lengths=lengths,
        gate_weight=gate_weight,
        gate_bias=gate_bias,
        layers=_by_layer(weights),
        opening=opening,
        all_kept=_by_layer(kept, kernels.Kept),
    )
    return gradients._replace(layers=_flat(gradients.layers))


register_gradient(
    _conditional_self_attention,
    _conditional_self_attention_backward,
    outputs=("output", "opening", "kept"),
    gradients=("x", "condition", "gate_weight", "gate_bias", "weights"),
)


def _trial(
    draw: Draw,
    *,
    width: int,
    inner: int,
    heads: int,
    layers: int,
    ragged: bool,
    many_rows: bool = False,
    segments: int = 2,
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

    rows = _MOST_FUSED_ROWS // segments + 1 if many_rows else min(4, max(1, _MOST_FUSED_ROWS // segments))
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
