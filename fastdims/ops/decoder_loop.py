"""The decoder's recurrence and its gradient in PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.ops.decoder_attention import Attender, AttentionWeights, Memory, lstm_cell
from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.masks import length_mask

_KEYS_IN_CACHE = 1 << 19  # elements

_sigmoid_backward = torch.ops.aten.sigmoid_backward
_tanh_backward = torch.ops.aten.tanh_backward


class Trace(NamedTuple):
    """Every step's values, each [B, T, ...]."""

    states: Tensor
    attention: Tensor
    gates: Tensor
    cells: Tensor
    queries: Tensor
    coverage: Tensor  # before the step; no columns in a model without it


class Gradients(NamedTuple):
    gates: Tensor  # before their activation
    queries: Tensor
    initial: Tensor
    values: Tensor
    keys: Tensor
    vectors: Tensor  # [2, A]: of the score and coverage weights


def _groups(lengths: Tensor, steps: int, memory: Memory) -> Iterator[tuple[Tensor, list[int], Memory]]:
    """Rows to run together, how many of them are still running at each step, and their memory.

    The CPU takes rows longest first, as many as stay in cache. A GPU takes all, so that nothing is read back.
    """
    groups = [(torch.arange(len(lengths), device=lengths.device), [len(lengths)] * steps)]
    if lengths.is_cpu:
        size = max(8, _KEYS_IN_CACHE // max(1, memory.keys.shape[2:].numel()))
        chunks = lengths.argsort(descending=True, stable=True).split(size)
        groups = [
            (rows, [n for n in length_mask(lengths[rows], steps).sum(0).tolist() if n]) for rows in chunks
        ]
    exact = accumulator_type(memory.keys)
    for rows, running in groups:
        values, keys, source_lengths = (tensor.index_select(0, rows) for tensor in memory)
        yield rows, running, Memory(values.to(exact), keys.to(exact), source_lengths)


def _by_step(tensor: Tensor, rows: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.transpose(0, 1).index_select(1, rows).to(dtype)


def forward(
    inputs: Tensor,
    lengths: Tensor,
    initial: Tensor,
    recurrent: Tensor,
    memory: Memory,
    weights: AttentionWeights,
    trace: Trace,
) -> None:
    """Fill `trace`."""
    steps, exact = inputs.shape[1], accumulator_type(inputs)
    weights = weights.to(exact)
    recurrent, query = recurrent.to(exact).T.contiguous(), weights.query.T.contiguous()
    for rows, running, group in _groups(lengths, steps, memory):
        attend = Attender(group, weights)
        part = Trace(*(field.new_zeros(steps, len(rows), field.shape[2], dtype=exact) for field in trace))
        part = part._replace(gates=_by_step(inputs, rows, exact))
        state, cell = initial[rows].to(exact), torch.zeros_like(part.cells[0])
        for t, n in enumerate(running):
            hidden, cell = lstm_cell(part.gates[t, :n].addmm_(state[:n], recurrent), cell[:n])  # eq. 11
            part.cells[t, :n] = cell
            queries = torch.addmm(weights.query_bias, hidden, query, out=part.queries[t, :n])
            if weights.coverage is not None and t:
                torch.add(part.coverage[t - 1, :n], part.attention[t - 1, :n], out=part.coverage[t, :n])
            attention, context = attend(queries[:, None], part.coverage[t, :n, None])
            part.attention[t, :n] = attention[:, 0]
            state = torch.cat([hidden, context[:, 0]], 1, out=part.states[t, :n])
        padding = ~length_mask(lengths[rows], steps).T[..., None]
        for whole, field in zip(trace, part, strict=True):
            whole.index_copy_(0, rows, field.masked_fill_(padding, 0).transpose(0, 1).to(whole.dtype))


def backward(
    lengths: Tensor,
    recurrent: Tensor,
    memory: Memory,
    weights: AttentionWeights,
    trace: Trace,
    d_states: Tensor,
    d_attention: Tensor,
    gradients: Gradients,
) -> None:
    """Fill `gradients`."""
    steps, exact = d_states.shape[1], accumulator_type(d_states)
    weights, recurrent = weights.to(exact), recurrent.to(exact)
    vectors = torch.zeros_like(gradients.vectors, dtype=exact)
    for rows, running, group in _groups(lengths, steps, memory):
        padding = ~length_mask(lengths[rows], steps).T[..., None]
        upstream = [_by_step(d, rows, exact).masked_fill_(padding, 0) for d in (d_states, d_attention)]
        part = Trace(*(_by_step(field, rows, exact) for field in trace))
        d = _group_backward(running, recurrent, Attender(group, weights), weights, part, *upstream)
        for whole, field in zip(gradients[:-1], d, strict=False):
            whole.index_copy_(0, rows, field.to(whole.dtype))
        vectors += d.vectors
    gradients.vectors.copy_(vectors)


def _group_backward(
    running: list[int],
    recurrent: Tensor,
    attend: Attender,
    weights: AttentionWeights,
    trace: Trace,
    d_states: Tensor,
    d_attention: Tensor,
) -> Gradients:
    """Takes step-major tensors, and adds the recurrence's terms to `d_states` and `d_attention` in place."""
    (_, rows, source), width, keys_width = trace.attention.shape, trace.cells.shape[2], attend.width
    editing = attend.editing_gate(trace.queries)
    d_queries, d_gates = torch.zeros_like(trace.queries), torch.zeros_like(trace.gates)
    d_initial, d_cell = torch.zeros_like(d_states[0]), torch.zeros_like(trace.cells[0])
    d_coverage, vectors = torch.zeros_like(d_attention[0]), d_states.new_zeros(2, keys_width)
    # `d_inner` below leaves out this factor, which is applied to its sums.
    scale = 4 * weights.score
    d_mixed, d_edit = torch.zeros_like(attend.base), torch.zeros_like(attend.base)
    edit = None if attend.edit is None else (attend.edit * (scale / 2)).flatten(1)[:, None]
    through_cell, to_gates, forget = _cell_slopes(trace)

    for t, n in reversed(list(enumerate(running))):
        d_state, attention, gate = d_states[t, :n], trace.attention[t, :n, None], editing[t, :n, None]
        overlap = d_state[:, None, width:].bmm(attend.values[:n].mT)
        d_weight = d_attention[t, :n, None].add_(overlap[..., -source:])
        if edit is not None:
            edited = overlap[..., :source] - overlap[..., source:]
            d_weight.addcmul_(gate, edited)
        if weights.coverage is not None:
            d_weight += d_coverage[:n, None]
        d_score = torch._softmax_backward_data(d_weight, attention, 2, attention.dtype)

        inner = attend.activations(trace.queries[t, :n, None], gate, trace.coverage[t, :n, None])
        vectors[0].addmv_(inner.view(-1, keys_width).T, d_score.view(-1), alpha=2)
        d_inner = _sigmoid_backward.grad_input(d_score[..., None], inner, grad_input=inner)
        d_mixed[:n] += d_inner
        torch.mul(d_inner.sum((1, 2)), scale, out=d_queries[t, :n, :keys_width])
        if edit is not None:
            d_edit[:n].addcmul_(d_inner, gate[..., None])
            d_gate = (attention * edited).sum(2, keepdim=True).baddbmm_(d_inner.view(n, 1, -1), edit[:n].mT)
            d_queries[t, :n, keys_width:] = _sigmoid_backward(d_gate, gate)[:, 0]
        if weights.coverage is not None:
            d_coverage[:n] += d_inner[:, 0] @ (scale * weights.coverage)
            vectors[1].addmv_(d_inner.view(-1, keys_width).T, trace.coverage[t, :n].view(-1))

        d_hidden = torch.addmm(d_state[:, :width], d_queries[t, :n], weights.query)
        d_now = d_cell[:n].addcmul_(d_hidden, through_cell[t, :n])
        torch.mul(torch.cat([d_now, d_now, d_now, d_hidden], 1), to_gates[t, :n], out=d_gates[t, :n])
        d_now *= forget[t, :n]
        (d_states[t - 1] if t else d_initial)[:n].addmm_(d_gates[t, :n], recurrent)

    vectors[1] *= scale
    d_keys = d_mixed if edit is None else torch.cat([d_edit, d_mixed - d_edit], 1)
    mixture = attend.mixture(trace.attention, editing).permute(1, 2, 0)
    d_values = mixture.bmm(d_states[..., width:].transpose(0, 1)).view(
        rows, -1, source, attend.values.shape[2]
    )
    return Gradients(
        d_gates.transpose(0, 1), d_queries.transpose(0, 1), d_initial, d_values, d_keys * scale, vectors
    )


def _cell_slopes(trace: Trace) -> tuple[Tensor, Tensor, Tensor]:
    """For all steps: d hidden / d cell; d (cell, cell, cell, hidden) / d gates; d cell / d earlier cell."""
    enter, forget, candidate, leave = trace.gates.chunk(4, 2)
    squashed, earlier = trace.cells.tanh(), torch.cat([torch.zeros_like(trace.cells[:1]), trace.cells[:-1]])
    to_gates = [
        _sigmoid_backward(candidate, enter),
        _sigmoid_backward(earlier, forget),
        _tanh_backward(enter, candidate),
        _sigmoid_backward(squashed, leave),
    ]
    return _tanh_backward(leave, squashed), torch.cat(to_gates, 2), forget
