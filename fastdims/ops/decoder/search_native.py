"""A whole beam search with the DIMS decoder, in one call of the CPU kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fastdims import native
from fastdims.ops.decoder.bundles import AttentionWeights, Memory, StepWeights
from fastdims.ops.decoder.sequence_native import decoder_arguments
from fastdims.settings import SearchSettings


def native_search(
    initial: Tensor,
    memory: Memory,
    attention: AttentionWeights,
    weights: StepWeights,
    settings: SearchSettings,
    *,
    vocabulary_weight: Tensor,
    vocabulary_bias: Tensor | None,
    source_ids: Tensor,
    unknown: int,
    sigmoid_readout: bool,
    bos: int,
    eos: int,
    pad: int,
    never: Sequence[int],
    repeatable: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The words [B, n_best, max_length] and their scores [B, n_best], best first.

    The arguments are those of `DecoderStepper`, `pointer_generator_topk` and `search_stages`, whose work this
    does. An article with no words gets no hypothesis.
    """
    scores = initial.new_empty(len(initial), settings.n_best)
    words = initial.new_empty(*scores.shape, settings.max_length, dtype=torch.int64)
    native.call(
        "search",
        **decoder_arguments(initial, weights.recurrent, memory, attention) | weights._asdict(),
        weight=vocabulary_weight,
        bias=vocabulary_bias,
        source_ids=source_ids,
        unknown=unknown,
        sigmoid_readout=sigmoid_readout,
        beams=settings.beams,
        min_length=settings.min_length,
        length_penalty=settings.length_penalty,
        no_repeat_ngram=settings.no_repeat_ngram,
        bos=bos,
        eos=eos,
        pad=pad,
        never=never,
        repeatable=repeatable,
        words=words,
        scores=scores,
    )
    return words, scores
