"""One step of the DIMS decoder for beam search (eq. 11-16), in two launches. There is no gradient.

The beams of an article share its memory, and each takes up its parent's state where that lies: nothing is
tiled or reordered beforehand.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder import decoder_widths, draw_attention
from fastdims.ops.decoder_attention import Attender, AttentionWeights, Memory, lstm_cell
from fastdims.ops.dispatch import accumulator_type, custom_op
from fastdims.ops.products import project
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


class StepWeights(NamedTuple):
    embedding: Tensor  # [V, E]
    inputs: Tensor  # [4H, E]
    inputs_bias: Tensor
    recurrent: Tensor  # [4H, H + M]
    readout: Tensor  # [D, H + M]
    readout_bias: Tensor
    gate: Tensor  # [1, H + M + E]
    gate_bias: Tensor


class Step(NamedTuple):
    """Each field is [B, K, ...]."""

    state: Tensor  # [d_t; context_t]
    cell: Tensor
    coverage: Tensor  # no columns in a model without it
    attention: Tensor
    hidden: Tensor  # eq. 16
    gate_logit: Tensor


class DecoderStepper:
    """Holds the state of B articles with K beams each."""

    def __init__(
        self,
        initial: Tensor,
        beams: int,
        memory: Memory,
        attention: AttentionWeights,
        weights: StepWeights,
        *,
        unknown: int,
        sigmoid_readout: bool,
    ) -> None:
        self.memory, self.attention, self.weights = memory, attention, weights
        self.unknown, self.sigmoid_readout = unknown, sigmoid_readout
        widths = decoder_widths(memory, attention) | {
            "embedding": weights.embedding.shape[1],
            "output": weights.readout.shape[0],
            "beams": beams,
            "sigmoid": sigmoid_readout,
        }
        counts = {"rows": len(initial), "source": memory.keys.shape[2]}
        self.kernel = _KERNEL.runs(weights.recurrent, widths, counts)
        rows, exact = (len(initial), beams), accumulator_type(initial)
        covered = 0 if attention.coverage is None else memory.keys.shape[2]
        self.carried = (
            initial[:, None].expand(-1, beams, -1).contiguous(),
            initial.new_zeros(*rows, attention.query.shape[1], dtype=exact),
            initial.new_zeros(*rows, covered, dtype=exact),
        )
        self._attender: Attender | None = None

    def keep(self, articles: Tensor) -> None:
        """Go on with these articles alone. The next step's parents still count rows as before."""
        self.memory, self._attender = Memory._make(tensor[articles] for tensor in self.memory), None

    def __call__(self, words: Tensor, parents: Tensor) -> Step:
        """`words` [B, K] continue the rows `parents` [B, K] of the last step, counted over all articles."""
        if self.kernel:
            inputs = (*self.carried, words, parents, *self.memory, *self.attention, list(self.weights))
            step = Step(*_decoder_step(*inputs, self.unknown, self.sigmoid_readout))
        else:
            step = self._in_pytorch(words, parents)
        self.carried = step[:3]
        return step

    def _in_pytorch(self, words: Tensor, parents: Tensor) -> Step:
        weights, rows = self.weights, words.shape
        state, cell, coverage = (
            field.flatten(0, 1).index_select(0, parents.view(-1)) for field in self.carried
        )
        exact, coverage = cell.dtype, coverage.unflatten(0, rows)
        if self._attender is None:
            values, keys, lengths = self.memory
            self._attender = Attender(
                Memory(values.to(exact), keys.to(exact), lengths), self.attention.to(exact)
            )

        embedded = F.embedding(
            words.where(words < len(weights.embedding), self.unknown).view(-1), weights.embedding
        )
        gates = project(embedded, weights.inputs, weights.inputs_bias).add_(project(state, weights.recurrent))
        hidden, cell = lstm_cell(gates.to(exact), cell)
        query = project(hidden.to(state.dtype), self.attention.query, self.attention.query_bias)
        attention, context = self._attender(query.to(exact).unflatten(0, rows), coverage)
        state = torch.cat([hidden, context.flatten(0, 1)], 1).to(state.dtype)
        readout = project(state, weights.readout, weights.readout_bias)
        return Step(
            state.unflatten(0, rows),
            cell.unflatten(0, rows),
            coverage if self.attention.coverage is None else coverage + attention,
            attention,
            (readout.sigmoid_() if self.sigmoid_readout else readout.tanh_()).unflatten(0, rows),
            F.linear(torch.cat([state, embedded], 1), weights.gate, weights.gate_bias).view(rows),
        )


def _allocate(
    state: Tensor, cell: Tensor, coverage: Tensor, words: Tensor, *arguments: Any
) -> tuple[Tensor, ...]:
    values, weights = arguments[1], StepWeights(*arguments[8])
    return (
        *(field.new_empty(*words.shape, field.shape[2]) for field in (state, cell, coverage)),
        cell.new_empty(*words.shape, values.shape[2]),
        state.new_empty(*words.shape, weights.readout.shape[0]),
        cell.new_empty(words.shape),
    )


@custom_op(_allocate)
def _decoder_step(
    state: Tensor,
    cell: Tensor,
    coverage: Tensor,
    words: Tensor,
    parents: Tensor,
    values: Tensor,
    keys: Tensor,
    source_lengths: Tensor,
    query: Tensor,
    query_bias: Tensor,
    score: Tensor,
    coverage_weight: Tensor | None,
    weights: list[Tensor],
    unknown: int,
    sigmoid_readout: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from fastdims_kernels import decoder_step

    inputs = (state, cell, coverage, words, parents, values, keys, source_lengths)
    attention = (query, query_bias, score, coverage_weight)
    outputs: Any = _allocate(*inputs, *attention, weights)
    decoder_step.step(*inputs, *attention, *weights, *outputs, unknown, sigmoid_readout)
    return outputs


def _trial(
    draw: Draw,
    *,
    embedding: int,
    output: int,
    beams: int,
    sigmoid: bool,
    rows: int = 16,
    source: int = 64,
    **widths: Any,
) -> Callable[[], Any]:
    memory, attention = draw_attention(draw, rows=rows, source=source, **widths)
    gates, state, vocabulary = 4 * widths["hidden"], widths["hidden"] + widths["value"], 50
    weights = StepWeights(
        embedding=draw.normal(vocabulary, embedding),
        inputs=draw.weight(gates, embedding),
        inputs_bias=draw.normal(gates, scale=0.3),
        recurrent=draw.weight(gates, state),
        readout=draw.weight(output, state),
        readout_bias=draw.normal(output, scale=0.3),
        gate=draw.weight(1, state + embedding),
        gate_bias=draw.normal(1),
    )
    initial, words = draw.normal(rows, state, scale=0.5), draw.ids(2, rows, beams, below=vocabulary + 10)
    parents = draw.ids(rows, beams, below=beams) + beams * torch.arange(rows, device=draw.device)[:, None]

    @torch.no_grad()
    def two_steps() -> list[Step]:
        stepper = DecoderStepper(
            initial, beams, memory, attention, weights, unknown=1, sigmoid_readout=sigmoid
        )
        return [stepper(last_words, parents) for last_words in words]

    return two_steps


_KERNEL = Kernel("search step kernel", _trial, timed=True)
