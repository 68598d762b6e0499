"""The decoder's recurrence and its gradient in PyTorch."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.ops.decoder.attention_torch import Attender, lstm_cell, mixture
from fastdims.ops.decoder.bundles import AttentionWeights, DecoderInputs, Gradients, Memory, Trace
from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.products import row_products

_KEYS_IN_CACHE = 1 << 18  # elements

_sigmoid_backward = torch.ops.aten.sigmoid_backward
_tanh_backward = torch.ops.aten.tanh_backward


class _Group(NamedTuple):
    """Rows that run together. Their steps are packed: all the first ones, then all the second ones."""

    rows: Tensor
    running: list[int]
    """How many of the rows take each step."""
    indices: Tensor
    """Of each packed step, among the B * T."""
    padding: Tensor | None
    """[indices, 1]: the steps past a row's length, where they are not left out."""
    memory: Memory

    def cleared(self, packed: Tensor) -> Tensor:
        return packed if self.padding is None else packed.masked_fill_(self.padding, 0)

    def pack(self, field: Tensor) -> Tensor:
        return field.flatten(0, 1).index_select(0, self.indices).to(self.memory.keys.dtype)

    def unpack(self, packed: Tensor, field: Tensor) -> None:
        field.flatten(0, 1).index_copy_(0, self.indices, packed.to(field.dtype))

    def steps(self, *packed: Tensor) -> list[tuple[Tensor, ...]]:
        return list(zip(*(field.split(self.running) for field in packed), strict=True))


def _groups(lengths: Tensor, steps: int, memory: Memory) -> Iterator[_Group]:
    """The CPU takes rows longest first, as many as stay in cache, and skips padding.

    A GPU takes every step of every row, so that nothing is read back.
    """
    exact, times = accumulator_type(memory.keys), torch.arange(steps, device=lengths.device)[:, None]
    size = max(8, _KEYS_IN_CACHE // max(1, memory.keys.shape[2:].numel()) if lengths.is_cpu else len(lengths))
    for rows in lengths.argsort(descending=True, stable=True).split(size):
        indices, running = rows * steps + times, [len(rows)] * steps
        taken, padding = times < lengths[rows], None
        if lengths.is_cpu:
            indices, running = indices[taken], [n for n in taken.sum(1).tolist() if n]
        else:
            padding = ~taken.reshape(-1, 1)
        if indices.numel():
            values, keys, source_lengths = (tensor.index_select(0, rows) for tensor in memory)
            own = Memory(values.to(exact), keys.to(exact), source_lengths)
            yield _Group(rows, running, indices.flatten(), padding, own)


def forward(inputs: DecoderInputs, trace: Trace) -> None:
    """Fill `trace`."""
    steps, exact = inputs.word_gates.shape[1], accumulator_type(inputs.initial)
    weights = inputs.weights.to(exact)
    recurrent, query = inputs.recurrent.to(exact).T.contiguous(), weights.query.T.contiguous()
    for field in trace:
        field.zero_()
    for group in _groups(inputs.lengths, steps, inputs.memory):
        attend, gates = Attender(group.memory, weights), group.pack(inputs.word_gates)
        part = Trace(*(gates.new_empty(len(gates), field.shape[2]) for field in trace))._replace(gates=gates)
        state = inputs.initial[group.rows].to(exact)
        cell, coverage = (
            state.new_zeros(len(state), field.shape[1]) for field in (part.cells, part.coverage)
        )
        for now in map(Trace._make, group.steps(*part)):
            if (n := len(now.gates)) < len(state):
                state, cell, coverage = state[:n], cell[:n], coverage[:n]
            hidden, cell = lstm_cell(now.gates.addmm_(state, recurrent), cell)  # eq. 11
            torch.addmm(weights.query_bias, hidden, query, out=now.queries)
            attention, context = attend(now.queries[:, None], coverage[:, None])
            state = torch.cat([hidden, context.squeeze(1)], 1, out=now.states)
            now.cells.copy_(cell)
            now.attention.copy_(attention.squeeze(1))
            if weights.coverage is not None:
                coverage = now.coverage.copy_(coverage) + now.attention
        for packed, field in zip(part, trace, strict=True):
            group.unpack(group.cleared(packed), field)


def backward(
    inputs: DecoderInputs, trace: Trace, *, d_states: Tensor, d_attention: Tensor, gradients: Gradients
) -> None:
    """Fill `gradients`. Of `inputs.word_gates` only the shape holds."""
    steps, exact, memory = d_states.shape[1], accumulator_type(d_states), inputs.memory
    weights, recurrent = inputs.weights.to(exact), inputs.recurrent.to(exact)
    d_contexts = d_states.new_zeros(*d_states.shape[:2], memory.values.shape[3], dtype=exact)
    d_score, d_coverage = torch.zeros_like(weights.score), torch.zeros_like(weights.score)
    for field in (gradients.gates, gradients.queries, gradients.initial, gradients.keys):
        field.zero_()
    for group in _groups(inputs.lengths, steps, inputs.memory):
        d = _group_backward(
            group,
            recurrent,
            weights,
            trace=Trace._make(map(group.pack, trace)),
            d_states=group.cleared(group.pack(d_states)),
            d_attention=group.cleared(group.pack(d_attention)),
        )
        group.unpack(d.gates, gradients.gates)
        group.unpack(d.queries, gradients.queries)
        group.unpack(d.values, d_contexts)
        for part, field in ((d.initial, gradients.initial), (d.keys, gradients.keys)):
            field.index_copy_(0, group.rows, part.to(field.dtype))
        d_score += d.score
        d_coverage += d.coverage
    gradients.score.copy_(d_score)
    gradients.coverage.copy_(d_coverage)
    shares = mixture(trace.attention, trace.queries[..., memory.keys.shape[3] :].sigmoid())
    dtype = gradients.values.dtype
    torch.bmm(shares.mT.to(dtype), d_contexts.to(dtype), out=gradients.values.flatten(1, 2))


def _group_backward(
    group: _Group,
    recurrent: Tensor,
    weights: AttentionWeights,
    trace: Trace,
    d_states: Tensor,
    d_attention: Tensor,
) -> Gradients:
    """Takes packed steps, and adds the recurrence's terms to `d_states` and `d_attention` in place.

    In place of the values' gradient, it gives that of each step's context.
    """
    attend, rows = Attender(group.memory, weights), len(group.rows)
    source, width, keys_width = trace.attention.shape[1], trace.cells.shape[1], attend.width
    d_queries, d_gates = torch.empty_like(trace.queries), torch.empty_like(trace.gates)
    d_initial, d_keys = d_states.new_zeros(rows, d_states.shape[1]), torch.zeros_like(group.memory.keys)
    # `d_inner` below leaves out this factor, which is applied to its sums.
    scale = 4 * weights.score
    edit = None if attend.edit is None else (attend.edit * (scale / 2)).flatten(1)[:, None].mT
    to_coverage = None if weights.coverage is None else scale * weights.coverage
    d_score_weight, d_coverage_weight = d_states.new_zeros(2, rows, 1, keys_width)
    d_cells, d_covered = d_states.new_zeros(rows, width), d_states.new_zeros(rows, 1, source)

    by_row = (trace.queries, attend.editing_gate(trace.queries), trace.attention, trace.coverage, d_attention)
    of_attention = group.steps(*(field[:, None] for field in (*by_row, d_states[:, width:])))
    of_cell = group.steps(d_states[:, :width], d_queries, d_gates, *_cell_slopes(trace, group.running))
    d_earlier = [d_initial, *d_states.split(group.running)]
    for t, n in reversed(list(enumerate(group.running))):
        query, gate, attention, coverage, d_weight, d_context = of_attention[t]
        overlap = d_context.bmm(attend.values[:n].mT)
        d_weight += overlap[..., -source:]
        if edit is not None:
            edited = overlap[..., :source] - overlap[..., source:]
            d_weight.addcmul_(gate, edited)
        if to_coverage is not None:
            d_weight += d_covered[:n]
        d_score = torch._softmax_backward_data(d_weight, attention, 2, attention.dtype)

        d_hidden, d_query, d_step, through_cell, to_gates, forget_gate = of_cell[t]
        inner = attend.activations(query, gate, coverage).squeeze(1)
        d_score_weight[:n].baddbmm_(d_score, inner)
        d_inner = _sigmoid_backward.grad_input(d_score.mT, inner, grad_input=inner)
        d_keys[:n, -1].add_(d_inner)
        torch.mul(d_inner.sum(1), scale, out=d_query[:, :keys_width])
        if edit is not None:
            d_keys[:n, 0].addcmul_(d_inner, gate)
            d_gate = attention.bmm(edited.mT).baddbmm_(d_inner.view(n, 1, -1), edit[:n])
            d_query[:, keys_width:] = _sigmoid_backward(d_gate, gate).squeeze(1)
        if to_coverage is not None:
            d_covered[:n].add_(row_products(d_inner, to_coverage))
            d_coverage_weight[:n].baddbmm_(coverage, d_inner)

        d_hidden = torch.addmm(d_hidden, d_query, weights.query)
        d_cell = d_cells[:n].addcmul_(d_hidden, through_cell)
        torch.mul(torch.cat([d_cell, d_cell, d_cell, d_hidden], 1), to_gates, out=d_step)
        d_cell *= forget_gate
        d_earlier[t][:n].addmm_(d_step, recurrent)

    if edit is not None:
        d_keys[:, 1].sub_(d_keys[:, 0])
    return Gradients(
        gates=d_gates,
        queries=d_queries,
        initial=d_initial,
        values=d_states[:, width:],
        keys=d_keys.mul_(scale),
        score=2 * d_score_weight.sum((0, 1)),
        coverage=scale * d_coverage_weight.sum((0, 1)),
    )


def _cell_slopes(trace: Trace, running: list[int]) -> tuple[Tensor, Tensor, Tensor]:
    """For all steps: d hidden / d cell; d (cell, cell, cell, hidden) / d gates; d cell / d earlier cell."""
    input_gate, forget_gate, candidate, output_gate = trace.gates.chunk(4, 1)
    cells, squashed = trace.cells.split(running), trace.cells.tanh()
    earlier = [cell[:n] for cell, n in zip((torch.zeros_like(cells[0]), *cells), running, strict=False)]
    to_gates = [
        _sigmoid_backward(candidate, input_gate),
        _sigmoid_backward(torch.cat(earlier), forget_gate),
        _tanh_backward(input_gate, candidate),
        _sigmoid_backward(squashed, output_gate),
    ]
    return _tanh_backward(output_gate, squashed), torch.cat(to_gates, 1), forget_gate
