"""One step of the DIMS decoder for beam search (eq. 11-16). There is no gradient.

The beams of an article share its memory, and each takes up its parent's state where that lies: nothing is
tiled or reordered beforehand.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastdims.ops.decoder.bundles import AttentionWeights, Carried, Memory, Step, StepWeights
from fastdims.ops.decoder.sequence import decoder_widths, draw_attention
from fastdims.ops.decoder.step_torch import TorchStep
from fastdims.ops.dispatch import accumulator_type, custom_op
from fastdims.ops.trial import Draw
from fastdims.ops.trust import Kernel


class DecoderStepper:
    """Holds the state of B articles with K beams each, and advances it a word at a time.

    Args:
        initial: [B, H + M]. The state before the first step.
        beams: K.
        memory: The articles' values and keys.
        attention: The attention's weights.
        weights: Those of the embedding, the LSTM, the readout and the pointer's gate.
        unknown: The id whose embedding stands for every word outside the vocabulary.
        sigmoid_readout: Whether the readout ends in a sigmoid, and not in a tanh.

    Example:
        >>> stepper = DecoderStepper(initial, 4, memory, attention, weights, unknown=1, sigmoid_readout=False)
        >>> step = stepper(beams.words, beams.parents)
    """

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
        articles, source, exact = len(initial), memory.keys.shape[2], accumulator_type(initial)
        self.kernel = _KERNEL.runs(weights.recurrent, widths, counts={"rows": articles, "source": source})
        self.carried = Carried(
            state=initial[:, None].expand(-1, beams, -1).contiguous(),
            cell=initial.new_zeros(articles, beams, widths["hidden"], dtype=exact),
            coverage=initial.new_zeros(articles, beams, source if widths["covered"] else 0, dtype=exact),
        )
        self._torch_step: TorchStep | None = None

    def __call__(self, words: Tensor, parents: Tensor) -> Step:
        """`words` [B, K] continue the rows `parents` [B, K] of the last step, counted over all articles."""
        step = self._by_kernel(words, parents) if self.kernel else self._in_pytorch(words, parents)
        self.carried = Carried(state=step.state, cell=step.cell, coverage=step.coverage)
        return step

    def _by_kernel(self, words: Tensor, parents: Tensor) -> Step:
        outputs = _decoder_step(
            words=words,
            parents=parents,
            carried=list(self.carried),
            memory=list(self.memory),
            attention=list(self.attention),
            weights=list(self.weights),
            unknown=self.unknown,
            sigmoid_readout=self.sigmoid_readout,
        )
        return Step(*outputs)

    def _in_pytorch(self, words: Tensor, parents: Tensor) -> Step:
        self._torch_step = self._torch_step or TorchStep(
            self.memory,
            self.attention,
            self.weights,
            unknown=self.unknown,
            sigmoid_readout=self.sigmoid_readout,
        )
        return self._torch_step(self.carried, words, parents)


def _empty_step(words: Tensor, carried: list[Tensor], memory: list[Tensor], weights: list[Tensor]) -> Step:
    (articles, beams), (state, cell, coverage) = words.shape, carried
    return Step(
        state=state.new_empty(articles, beams, state.shape[2]),
        cell=cell.new_empty(articles, beams, cell.shape[2]),
        coverage=cell.new_empty(articles, beams, coverage.shape[2]),
        attention=cell.new_empty(articles, beams, Memory(*memory).values.shape[2]),
        hidden=state.new_empty(articles, beams, StepWeights(*weights).readout.shape[0]),
        gate_logit=cell.new_empty(articles, beams),
    )


@custom_op(_empty_step)
def _decoder_step(
    words: Tensor,
    parents: Tensor,
    carried: list[Tensor],
    memory: list[Tensor],
    attention: list[Tensor | None],
    weights: list[Tensor],
    unknown: int,
    sigmoid_readout: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    from fastdims_kernels.decoder import search_step

    step = _empty_step(words, carried, memory, weights)
    search_step.advance(
        words=words,
        parents=parents,
        carried=Carried(*carried),
        memory=Memory(*memory),
        attention=AttentionWeights._make(attention),
        weights=StepWeights(*weights),
        step=step,
        unknown=unknown,
        sigmoid_readout=sigmoid_readout,
    )
    return step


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
