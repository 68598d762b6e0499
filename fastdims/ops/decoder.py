"""The DIMS decoder over a whole summary (eq. 11-15): LSTM cell, editing gate, additive attention, context.

The gradient runs the recurrence backwards by hand. It recomputes the [S, A] activations in place of storing
them, and takes each weight's gradient as one product after the loop. Steps past a row's length cost nothing.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastdims.ops import decoder_loop
from fastdims.ops.checks import Arguments
from fastdims.ops.decoder_attention import AttentionWeights, Memory
from fastdims.ops.dispatch import accumulator_type, autocast_inputs, custom_op
from fastdims.ops.linear import linear
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


def attention_decoder(
    inputs: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: Memory,
    weights: AttentionWeights,
) -> tuple[Tensor, Tensor]:
    """Each step's state [d_t; context_t] [B, T, H + M] and attention [B, T, S], both zero on padding.

    inputs [B, T, 4H] is the previous word's term of the LSTM's gates, with their bias. The state before the
    first step is initial [B, H + M], with a cell of zeros, and recurrent [4H, H + M] gives the state's term.
    """
    check = Arguments()
    check.floating("inputs", inputs, "B T 4H")
    check.integer("lengths", lengths, "B")
    check.floating("initial", initial, "B H+M")
    check_decoder_arguments(check, recurrent, memory, weights)
    inputs, initial, recurrent, values, keys, *rest = autocast_inputs(
        inputs, initial, recurrent, *memory[:2], *(weight for weight in weights if weight is not None)
    )
    counts = {"rows": inputs.shape[0], "steps": inputs.shape[1], "source": values.shape[2]}
    kernel = _KERNEL.runs(recurrent, decoder_widths(memory, weights), counts)
    arguments = (inputs, lengths, initial, recurrent, values, keys, memory.lengths, *[*rest, None][:4])
    return _decode(*arguments, kernel)[:2]


def decoder_widths(memory: Memory, weights: AttentionWeights) -> dict[str, int]:
    return {
        "hidden": weights.query.shape[1],
        "value": memory.values.shape[3],
        "key": memory.keys.shape[3],
        "versions": memory.keys.shape[1],
        "covered": weights.coverage is not None,
    }


def draw_attention(
    draw: Draw, *, rows: int, source: int, hidden: int, value: int, key: int, versions: int, covered: bool
) -> tuple[Memory, AttentionWeights]:
    """For a trial, from `decoder_widths`."""
    memory = Memory(
        values=draw.normal(rows, versions, source, value),
        keys=draw.normal(rows, versions, source, key),
        lengths=draw.lengths(rows, source),
    )
    weights = AttentionWeights(
        query=draw.weight(key + versions - 1, hidden),
        query_bias=draw.normal(key + versions - 1, scale=0.3),
        score=draw.normal(key, scale=key**-0.5),
        coverage=draw.normal(key, scale=0.3) if covered else None,
    )
    return memory, weights


def check_decoder_arguments(
    check: Arguments, recurrent: Tensor, memory: Memory, weights: AttentionWeights
) -> None:
    check.floating("memory.values", memory.values, "B G S M")
    check.floating("memory.keys", memory.keys, "B G S A")
    check.integer("memory.lengths", memory.lengths, "B")
    sizes, width = check.sizes, weights.query.shape[-1]
    if sizes["G"] not in (1, 2):
        raise ValueError(f"memory.values must hold 1 or 2 versions of the article, not {sizes['G']}")
    sizes["A+G-1"] = sizes["A"] + sizes["G"] - 1
    check.floating("weights.query", weights.query, "A+G-1 H")
    check.floating("weights.query_bias", weights.query_bias, "A+G-1")
    check.floating("weights.score", weights.score, "A")
    check.floating("weights.coverage", weights.coverage, "A")
    check.floating("recurrent", recurrent, "4H H+M")
    if recurrent.shape != (4 * width, width + sizes["M"]):
        raise ValueError(f"recurrent must have the shape [4H, H+M] with H={width} and M={sizes['M']}")


def _allocate_forward(inputs: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, initial, _, values, _, _, query, _, _, coverage, _ = arguments
    rows, source, exact = inputs.shape[:2], values.shape[2], accumulator_type(inputs)
    widths = (source, inputs.shape[2], query.shape[1], query.shape[0], 0 if coverage is None else source)
    return inputs.new_empty(*rows, initial.shape[1]), *(
        inputs.new_empty(*rows, w, dtype=exact) for w in widths
    )


@custom_op(_allocate_forward)
def _decode(
    inputs: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage: Tensor | None,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `decoder_loop.Trace`."""
    memory, weights = (
        Memory(values, keys, source_lengths),
        AttentionWeights(query, query_bias, score, coverage),
    )
    arguments = (inputs, lengths, initial, recurrent, *memory, *weights)
    trace = decoder_loop.Trace(*_allocate_forward(*arguments, kernel))
    if kernel:
        from fastdims_kernels import decoder

        decoder.forward(*arguments, *trace)
    else:
        decoder_loop.forward(inputs, lengths, initial, recurrent, memory, weights, trace)
    return trace[:6]


def _allocate_backward(initial: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    _, _, values, keys, _, _, _, _, _, trace, *_ = arguments
    saved = decoder_loop.Trace(*trace)
    shapes = (
        saved.gates.shape,
        saved.queries.shape,
        initial.shape,
        values.shape,
        keys.shape,
        (2, keys.shape[3]),
    )
    return tuple(initial.new_empty(shape) for shape in shapes)


@custom_op(_allocate_backward)
def _decode_backward(
    initial: Tensor,
    lengths: Tensor,
    recurrent: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage: Tensor | None,
    trace: list[Tensor],
    d_states: Tensor,
    d_attention: Tensor,
    kernel: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The fields of `decoder_loop.Gradients`."""
    memory, weights = (
        Memory(values, keys, source_lengths),
        AttentionWeights(query, query_bias, score, coverage),
    )
    gradients = decoder_loop.Gradients(
        *_allocate_backward(initial, lengths, recurrent, *memory, *weights, trace)
    )
    if kernel:
        from fastdims_kernels import decoder_backward

        saved = (recurrent, lengths, *memory, query, score, coverage, *trace[1:])
        decoder_backward.backward(*saved, d_states, d_attention, *gradients)
    else:
        saved_trace = decoder_loop.Trace(*trace)
        decoder_loop.backward(
            lengths, recurrent, memory, weights, saved_trace, d_states, d_attention, gradients
        )
    return gradients[:6]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[1:11], *output)
    ctx.kernel = inputs[11]
    ctx.mark_non_differentiable(*output[2:])
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_states: Tensor | None, d_attention: Tensor | None, *_: None) -> tuple[Any, ...]:
    lengths, initial, *rest = ctx.saved_tensors
    trace = decoder_loop.Trace(*rest[8:])
    d_states = torch.zeros_like(trace.states) if d_states is None else d_states
    d_attention = torch.zeros_like(trace.attention) if d_attention is None else d_attention
    d = decoder_loop.Gradients(
        *_decode_backward(initial, lengths, *rest[:8], list(trace), d_states, d_attention, ctx.kernel)
    )
    earlier = torch.cat([initial[:, None], trace.states[:, :-1]], 1)
    d_recurrent = linear(d.gates.flatten(0, 1).T, earlier.flatten(0, 1).T)
    d_query = d.queries.flatten(0, 1).T @ trace.states.flatten(0, 1)[:, : trace.cells.shape[2]]
    d_weights = (d_query, d.queries.sum((0, 1)), d.vectors[0], None if rest[7] is None else d.vectors[1])
    return d.gates, None, d.initial, d_recurrent, d.values, d.keys, None, *d_weights, None


torch.library.register_autograd(_decode, _backward, setup_context=_save)


def _trial(
    draw: Draw, *, rows: int = 16, steps: int = 16, source: int = 64, **widths: Any
) -> Callable[[], Any]:
    memory, weights = draw_attention(draw, rows=rows, source=source, **widths)
    gates, state = 4 * widths["hidden"], widths["hidden"] + widths["value"]
    return partial(
        attention_decoder,
        inputs=draw.normal(rows, steps, gates),
        lengths=draw.lengths(rows, steps),
        initial=draw.normal(rows, state, scale=0.5),
        recurrent=draw.weight(gates, state),
        memory=memory,
        weights=weights,
    )


_KERNEL = Kernel("decoder kernel", _trial, timed=True)
