"""The decoder's recurrence and its gradient by the CPU kernels."""

from typing import Any

from torch import Tensor

from fastdims import native
from fastdims.ops.decoder.bundles import AttentionWeights, DecoderInputs, Gradients, Memory, Trace


def forward(inputs: DecoderInputs, trace: Trace) -> None:
    """Fills `trace`."""
    native.call(
        "decoder_forward",
        **decoder_arguments(inputs.initial, inputs.recurrent, inputs.memory, inputs.weights),
        inputs=inputs.word_gates,
        lengths=inputs.lengths,
        **trace._asdict(),
    )


def backward(
    inputs: DecoderInputs, trace: Trace, *, d_states: Tensor, d_attention: Tensor, gradients: Gradients
) -> None:
    """Fills `gradients`."""
    native.call(
        "decoder_backward",
        **decoder_arguments(inputs.initial, inputs.recurrent, inputs.memory, inputs.weights),
        lengths=inputs.lengths,
        **trace._asdict(),
        d_states=d_states,
        d_attention=d_attention,
        d_gates=gradients.gates,
        d_queries=gradients.queries,
        d_initial=gradients.initial,
        d_values=gradients.values,
        d_keys=gradients.keys,
        d_score=gradients.score,
        d_coverage_weight=gradients.coverage,
    )


def decoder_arguments(
    initial: Tensor, recurrent: Tensor, memory: Memory, weights: AttentionWeights
) -> dict[str, Any]:
    """What training and the search share."""
    return {
        "initial": initial,
        "recurrent": recurrent,
        "values": memory.values,
        "keys": memory.keys,
        "source_lengths": memory.lengths,
        "query": weights.query,
        "query_bias": weights.query_bias,
        "score": weights.score,
        "coverage_weight": weights.coverage,
    }
