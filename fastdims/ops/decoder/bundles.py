"""The tensors that travel together from the decoder's ops to their kernels and their PyTorch paths.

B articles have S source positions, T summary steps and K beams. H is the width of the LSTM, M of a value,
A of a key, E of an embedding and D of the readout. G is 2 where the editing gate mixes in a video-aware
version of the article, and otherwise 1.
"""

from typing import NamedTuple

import torch
from torch import Tensor


class Memory(NamedTuple):
    """What the decoder attends to.

    The editing gate commutes with the key projection, W (g h + (1 - g) h') = g W h + (1 - g) W h', so both
    versions of the article are projected once, outside the loop over steps.
    """

    values: Tensor  # [B, G, S, M]
    keys: Tensor  # [B, G, S, A]
    lengths: Tensor  # [B]


class AttentionWeights(NamedTuple):
    query: Tensor  # [A + G - 1, H]; the row after the first A is the editing gate's
    query_bias: Tensor  # [A + G - 1]
    score: Tensor  # [A]
    coverage: Tensor | None  # [A]

    def to(self, dtype: torch.dtype) -> "AttentionWeights":
        return AttentionWeights._make(None if weight is None else weight.to(dtype) for weight in self)


class DecoderInputs(NamedTuple):
    """The arguments of `attention_decoder`."""

    word_gates: Tensor  # [B, T, 4H]
    lengths: Tensor  # [B]
    initial: Tensor  # [B, H + M]
    recurrent: Tensor  # [4H, H + M]
    memory: Memory
    weights: AttentionWeights


class Trace(NamedTuple):
    """Every step's values. `states` has the inputs' type, and the rest fp32 or wider.

    `states` and `attention` are zero on padding. The rest is for the same path's backward pass alone.
    """

    states: Tensor  # [B, T, H + M]
    attention: Tensor  # [B, T, S]
    gates: Tensor  # [B, T, 4H], activated
    cells: Tensor  # [B, T, H]
    queries: Tensor  # [B, T, A + G - 1]
    coverage: Tensor  # [B, T, S], before the step; no columns in a model without it
    contexts: Tensor  # [B, T, M], before their rounding; no columns but for the Triton kernels


class Gradients(NamedTuple):
    """In the inputs' type, and zero on padding."""

    gates: Tensor  # [B, T, 4H], before their activation
    queries: Tensor  # [B, T, A + G - 1]
    initial: Tensor  # [B, H + M]
    values: Tensor  # [B, G, S, M]
    keys: Tensor  # [B, G, S, A]
    score: Tensor  # [A]
    coverage: Tensor  # [A], of the coverage weight; zeros in a model without it


class StepWeights(NamedTuple):
    embedding: Tensor  # [V, E]
    inputs: Tensor  # [4H, E]
    inputs_bias: Tensor  # [4H]
    recurrent: Tensor  # [4H, H + M]
    readout: Tensor  # [D, H + M]
    readout_bias: Tensor  # [D]
    gate: Tensor  # [1, H + M + E]
    gate_bias: Tensor  # [1]


class Carried(NamedTuple):
    """What a search step takes from the one before. `cell` and `coverage` are fp32 or wider."""

    state: Tensor  # [B, K, H + M]: [d_t; context_t]
    cell: Tensor  # [B, K, H]
    coverage: Tensor  # [B, K, S]; no columns in a model without it


class Step(NamedTuple):
    """What a search step gives: the fields of `Carried`, and the pointer's inputs."""

    state: Tensor
    cell: Tensor
    coverage: Tensor
    attention: Tensor  # [B, K, S]
    hidden: Tensor  # [B, K, D], eq. 16
    gate_logit: Tensor  # [B, K]


class Rules(NamedTuple):
    """What one round of beam search goes by."""

    step: int  # from 0
    eos: int
    pad: int
    min_length: int
    length_penalty: float
    no_repeat_ngram: int


class Standing(NamedTuple):
    """What each round of beam search updates in place. L is the longest summary.

    Of `banned`, the first L columns are words that would repeat an n-gram, column L is the end mark while it
    is too early, and column L + 1 is a word that would stutter. No round changes the columns after them.
    """

    banned: Tensor  # [B, K, N], -1 where there is none
    finished_scores: Tensor  # [B, n_best], in no order
    finished_words: Tensor  # [B, n_best, L]
    done: Tensor  # [B]: no beam can better the finished hypotheses any more


class Selection(NamedTuple):
    """The beams that go on after a round, best first."""

    totals: Tensor  # [B, K]: log-probabilities so far
    history: Tensor  # [B, K, L]
    words: Tensor  # [B, K]: the last ones
    parents: Tensor  # [B, K]: rows of the round before, out of B * K
