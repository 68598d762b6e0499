"""The decoder's recurrence and its gradient in PyTorch. Padding is computed too, so nothing is read back."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder.attention_torch import Attender, lstm_cell, mixture
from fastdims.ops.decoder.bundles import DecoderInputs, Gradients, Trace
from fastdims.ops.dispatch import accumulator_type
from fastdims.ops.masks import length_mask

_sigmoid_backward = torch.ops.aten.sigmoid_backward
_tanh_backward = torch.ops.aten.tanh_backward


def forward(inputs: DecoderInputs, trace: Trace) -> None:
    """Fills `trace`."""
    (rows, steps, _), exact = inputs.word_gates.shape, accumulator_type(inputs.initial)
    weights, recurrent = inputs.weights.to(exact), inputs.recurrent.to(exact)
    attend = Attender(inputs.memory, weights)
    state = inputs.initial.to(exact)
    cell, coverage = (state.new_zeros(rows, field.shape[2]) for field in (trace.cells, trace.coverage))
    history = []
    for word_gates in inputs.word_gates.to(exact).unbind(1):
        gates = torch.addmm(word_gates, state, recurrent.T)
        hidden, cell = lstm_cell(gates, cell)  # eq. 11
        query = F.linear(hidden, weights.query, weights.query_bias)
        attention, context = (part.squeeze(1) for part in attend(query[:, None], coverage[:, None]))
        state = torch.cat([hidden, context], 1)
        history.append(Trace(state, attention, gates, cell, query, coverage, contexts=state[:, :0]))
        if weights.coverage is not None:
            coverage = coverage + attention
    padding = ~length_mask(inputs.lengths, steps)[..., None]
    for field, *by_step in zip(trace, *history, strict=True):
        if by_step:
            field.copy_(torch.stack(by_step, 1)).masked_fill_(padding, 0)


def backward(
    inputs: DecoderInputs, trace: Trace, *, d_states: Tensor, d_attention: Tensor, gradients: Gradients
) -> None:
    """Fills `gradients`."""
    (rows, steps, source), exact = trace.attention.shape, trace.attention.dtype
    weights, recurrent = inputs.weights.to(exact), inputs.recurrent.to(exact)
    attend, width = Attender(inputs.memory, weights), trace.cells.shape[2]
    padding = ~length_mask(inputs.lengths, steps)[..., None]
    # These two are copies, to which the loop adds the recurrence's terms.
    d_states, d_attention = (d.to(exact).masked_fill(padding, 0) for d in (d_states, d_attention))
    d_queries, d_gates = torch.empty_like(trace.queries), torch.empty_like(trace.gates)
    d_initial, d_keys = d_states.new_zeros(inputs.initial.shape), d_states.new_zeros(inputs.memory.keys.shape)
    d_score_weight, d_coverage_weight = d_states.new_zeros(2, rows, 1, attend.width)
    d_cell, d_covered = d_states.new_zeros(rows, width), d_states.new_zeros(rows, 1, source)

    # `d_inner` below leaves out this factor, which is applied to its sums.
    scale = weights.score
    edit = None if attend.edit is None else (attend.edit * scale).flatten(1)[:, None].mT
    to_coverage = None if weights.coverage is None else scale * weights.coverage
    editing_gates = attend.editing_gate(trace.queries)
    through_cell, to_gates, forget_gates = _cell_slopes(trace)

    for step in reversed(range(steps)):
        now = slice(step, step + 1)
        gate, attention, coverage = editing_gates[:, now], trace.attention[:, now], trace.coverage[:, now]
        overlap = d_states[:, now, width:].bmm(attend.values.mT)  # eq. 15
        d_weight = d_attention[:, now] + overlap[..., -source:]
        if edit is not None:
            edited = overlap[..., :source] - overlap[..., source:]
            d_weight.addcmul_(gate, edited)
        if to_coverage is not None:
            d_weight += d_covered
        d_score = torch._softmax_backward_data(d_weight, attention, 2, exact)  # eq. 14

        inner, d_query = (
            attend.activations(trace.queries[:, now], gate, coverage).squeeze(1),
            d_queries[:, step],
        )
        d_score_weight.baddbmm_(d_score, inner)
        d_inner = _tanh_backward.grad_input(d_score.mT, inner, grad_input=inner)
        d_keys[:, -1].add_(d_inner)
        torch.mul(d_inner.sum(1), scale, out=d_query[:, : attend.width])
        if edit is not None:  # eq. 12-13
            d_keys[:, 0].addcmul_(d_inner, gate)
            d_gate = attention.bmm(edited.mT).baddbmm_(d_inner.flatten(1)[:, None], edit)
            d_query[:, attend.width :] = _sigmoid_backward(d_gate, gate).squeeze(1)
        if to_coverage is not None:
            d_covered += (d_inner @ to_coverage)[:, None]
            d_coverage_weight.baddbmm_(coverage, d_inner)

        d_hidden = torch.addmm(d_states[:, step, :width], d_query, weights.query)  # eq. 11
        d_cell.addcmul_(d_hidden, through_cell[:, step])
        torch.mul(torch.cat([d_cell, d_cell, d_cell, d_hidden], 1), to_gates[:, step], out=d_gates[:, step])
        d_cell *= forget_gates[:, step]
        (d_states[:, step - 1] if step else d_initial).addmm_(d_gates[:, step], recurrent)

    if edit is not None:
        d_keys[:, 1].sub_(d_keys[:, 0])
    shares, d_contexts = (
        t.to(gradients.values.dtype) for t in (mixture(trace.attention, editing_gates), d_states[..., width:])
    )
    torch.bmm(shares.mT, d_contexts, out=gradients.values.flatten(1, 2))
    gradients.gates.copy_(d_gates)
    gradients.queries.copy_(d_queries)
    gradients.initial.copy_(d_initial)
    gradients.keys.copy_(d_keys.mul_(scale))
    gradients.score.copy_(d_score_weight.sum((0, 1)))
    gradients.coverage.copy_(scale * d_coverage_weight.sum((0, 1)))


def _cell_slopes(trace: Trace) -> tuple[Tensor, Tensor, Tensor]:
    """For all steps: d hidden / d cell; d (cell, cell, cell, hidden) / d gates; d cell / d earlier cell."""
    input_gate, forget_gate, candidate, output_gate = trace.gates.chunk(4, 2)
    squashed, earlier_cells = trace.cells.tanh(), F.pad(trace.cells, (0, 0, 1, 0))[:, :-1]
    to_gates = [
        _sigmoid_backward(candidate, input_gate),
        _sigmoid_backward(earlier_cells, forget_gate),
        _tanh_backward(input_gate, candidate),
        _sigmoid_backward(squashed, output_gate),
    ]
    return _tanh_backward(output_gate, squashed), torch.cat(to_gates, 2), forget_gate
