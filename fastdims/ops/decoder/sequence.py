"""The DIMS decoder over a whole summary (eq. 11-15): LSTM cell, editing gate, additive attention, context.

The gradient runs the recurrence backwards by hand. It recomputes the [S, A] activations in place of storing
them, and takes each weight's gradient as one product after the loop. Steps past a row's length cost nothing.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from typing import Any

import torch
from torch import Tensor

from fastdims.ops.checks import Arguments
from fastdims.ops.decoder import sequence_native, sequence_torch
from fastdims.ops.decoder.bundles import AttentionWeights, DecoderInputs, Gradients, Memory, Trace
from fastdims.ops.dispatch import (
    accumulator_type,
    autocast_inputs,
    custom_op,
    register_gradient,
    runs_natively,
)
from fastdims.ops.linear import weight_gradient
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel, fastest

_WIDEST_ROW = {"hidden": 128, "key": 128, "value": 256}
"""With more, a program of `by_row` cannot hold the query's matrix and a tile of the article in registers."""


def attention_decoder(
    inputs: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: Memory,
    weights: AttentionWeights,
) -> tuple[Tensor, Tensor]:
    """Runs the decoder with the true previous words fed in.

    Args:
        inputs: [B, T, 4H]. The previous word's term of the LSTM's gates, with their bias.
        lengths: [B]. How many steps each row takes.
        initial: [B, H + M]. The state before the first step, whose cell is zero.
        recurrent: [4H, H + M]. Gives the state's term of the gates.
        memory: The article's values and keys.
        weights: Those of the attention.

    Returns:
        Each step's state [d_t; context_t] [B, T, H + M] and its attention [B, T, S], both zero on padding.

    Example:
        >>> memory = Memory(torch.randn(2, 1, 9, 16), torch.randn(2, 1, 9, 8), torch.tensor([9, 4]))
        >>> weights = AttentionWeights(torch.randn(8, 8), torch.zeros(8), torch.randn(8), coverage=None)
        >>> inputs, initial, recurrent = torch.randn(2, 5, 32), torch.zeros(2, 24), torch.randn(32, 24)
        >>> states, _ = attention_decoder(inputs, torch.tensor([5, 3]), initial, recurrent, memory, weights)
    """
    check = Arguments()
    check.floating("inputs", inputs, "B T 4H")
    check.integer("lengths", lengths, "B")
    check.floating("initial", initial, "B H+M")
    _check_weights_and_memory(check, recurrent, memory, weights)
    inputs, initial, recurrent = autocast_inputs(inputs, initial, recurrent)
    values, keys = autocast_inputs(memory.values, memory.keys)
    counts = {"rows": inputs.shape[0], "steps": inputs.shape[1], "source": values.shape[2]}
    weights, widths = weights.to(inputs.dtype), decoder_widths(memory, weights)
    fits_a_row = all(widths[name] <= widest for name, widest in _WIDEST_ROW.items())
    kernel = fastest([_BY_ROW, _BY_STEP] if fits_a_row else [_BY_STEP], recurrent, widths, counts)
    outputs = _decode(
        word_gates=inputs,
        lengths=lengths,
        initial=initial,
        recurrent=recurrent,
        memory=[values, keys, memory.lengths],
        query=weights.query,
        query_bias=weights.query_bias,
        score=weights.score,
        coverage_weight=weights.coverage,
        design=None if kernel is None else "by_row" if kernel is _BY_ROW else "by_step",
    )
    trace = Trace(*outputs)
    return trace.states, trace.attention


def decoder_widths(memory: Memory, weights: AttentionWeights) -> dict[str, int]:
    return {
        "hidden": weights.query.shape[1],
        "value": memory.values.shape[3],
        "key": memory.keys.shape[3],
        "versions": memory.keys.shape[1],
        "covered": weights.coverage is not None,
    }


def _check_weights_and_memory(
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


def _path(design: str | None, initial: Tensor) -> Any:
    if design is not None:
        return import_module(f"fastdims_kernels.decoder.{design}")
    return sequence_native if runs_natively(initial) else sequence_torch


def _empty_trace(
    word_gates: Tensor,
    memory: list[Tensor],
    query: Tensor,
    coverage_weight: Tensor | None,
    design: str | None,
) -> Trace:
    (rows, steps, gates), (queries, hidden) = word_gates.shape, query.shape
    source, value = Memory(*memory).values.shape[2:]
    exact = partial(word_gates.new_empty, rows, steps, dtype=accumulator_type(word_gates))
    return Trace(
        states=word_gates.new_empty(rows, steps, hidden + value),
        attention=exact(source),
        gates=exact(gates),
        cells=exact(hidden),
        queries=exact(queries),
        coverage=exact(0 if coverage_weight is None else source),
        contexts=exact(0 if design is None else value),
    )


@custom_op(_empty_trace)
def _decode(
    word_gates: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: list[Tensor],
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    design: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights = AttentionWeights(query, query_bias, score, coverage_weight)
    inputs = DecoderInputs(word_gates, lengths, initial, recurrent, Memory(*memory), weights)
    trace = _empty_trace(word_gates, memory, query, coverage_weight, design)
    _path(design, initial).forward(inputs, trace)
    return trace


def _empty_gradients(word_gates: Tensor, initial: Tensor, memory: list[Tensor], query: Tensor) -> Gradients:
    values, keys, _ = memory
    return Gradients(
        gates=initial.new_empty(word_gates.shape),
        queries=initial.new_empty(*word_gates.shape[:2], query.shape[0]),
        initial=initial.new_empty(initial.shape),
        values=initial.new_empty(values.shape),
        keys=initial.new_empty(keys.shape),
        score=initial.new_empty(keys.shape[3]),
        coverage=initial.new_empty(keys.shape[3]),
    )


@custom_op(_empty_gradients)
def _decode_backward(
    word_gates: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: list[Tensor],
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    trace: list[Tensor],
    d_states: Tensor,
    d_attention: Tensor,
    design: str | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    weights = AttentionWeights(query, query_bias, score, coverage_weight)
    inputs = DecoderInputs(word_gates, lengths, initial, recurrent, Memory(*memory), weights)
    gradients = _empty_gradients(word_gates, initial, memory, query)
    filled = _path(design, initial).backward(
        inputs, Trace(*trace), d_states=d_states, d_attention=d_attention, gradients=gradients
    )
    return filled or gradients  # the kernels make the two vectors themselves


def _backward(
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: list[Tensor],
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    design: str | None,
    states: Tensor,
    attention: Tensor,
    gates: Tensor,
    cells: Tensor,
    queries: Tensor,
    coverage: Tensor,
    contexts: Tensor,
    d_states: Tensor | None,
    d_attention: Tensor | None,
) -> dict[str, Any]:
    outputs = _decode_backward(
        word_gates=gates,  # only their shape is needed
        lengths=lengths,
        initial=initial,
        recurrent=recurrent,
        memory=memory,
        query=query,
        query_bias=query_bias,
        score=score,
        coverage_weight=coverage_weight,
        trace=list(Trace(states, attention, gates, cells, queries, coverage, contexts)),
        d_states=torch.zeros_like(states) if d_states is None else d_states,
        d_attention=torch.zeros_like(attention) if d_attention is None else d_attention,
        design=design,
    )
    d = Gradients(*outputs)
    earlier_states = torch.cat([initial[:, None], states[:, :-1]], 1)
    return {
        "word_gates": d.gates,
        "initial": d.initial,
        "recurrent": weight_gradient(d.gates, earlier_states, lengths),
        "memory": [d.values, d.keys, None],
        "query": weight_gradient(d.queries, states[..., : query.shape[1]], lengths),
        "query_bias": d.queries.sum((0, 1)),
        "score": d.score,
        "coverage_weight": d.coverage,
    }


register_gradient(_decode, _backward, outputs=Trace._fields)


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


def _trial(
    draw: Draw, *, rows: int = 16, steps: int = 16, source: int = 128, **widths: Any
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


_BY_ROW = Kernel("decoder kernel by row", _trial, timed=True)
_BY_STEP = Kernel("decoder kernel by step", _trial, timed=True)
