"""One step of the decoder as the paper writes it, for `torch.export` and ONNX. See `ops.plain`."""

import torch
from torch import Tensor
from torch.nn import functional as F

from fastdims.ops.decoder.bundles import AttentionWeights, Carried, Memory, Step, StepWeights
from fastdims.ops.masks import length_mask
from fastdims.ops.plain import additive_weights, lstm_cell


def decoder_step(
    *,
    words: Tensor,
    carried: Carried,
    memory: Memory,
    attention: AttentionWeights,
    weights: StepWeights,
    unknown: int,
    sigmoid_readout: bool,
) -> Step:
    """As a call of `DecoderStepper` in which every beam continues itself. The coverage is [B, K, S]."""
    embedded = F.embedding(words.where(words < weights.embedding.shape[0], unknown), weights.embedding)
    gates = F.linear(embedded, weights.inputs, weights.inputs_bias) + F.linear(
        carried.state, weights.recurrent
    )
    hidden, cell = lstm_cell(gates, carried.cell)  # eq. 11
    query, width = F.linear(hidden, attention.query, attention.query_bias), attention.score.shape[0]
    shares = torch.ones_like(query[..., :1])
    if query.shape[2] > width:
        editing_gate = query[..., width:].sigmoid()  # eq. 12
        shares = torch.cat([editing_gate, 1 - editing_gate], 2)
    keys = (shares[..., None, None] * memory.keys[:, None]).sum(2)  # eq. 13
    attended = additive_weights(
        inner=query[..., None, :width] + keys,
        vector=attention.score,
        mask=length_mask(memory.lengths, keys.shape[2]),
        coverage=carried.coverage,
        coverage_weight=attention.coverage,
    )  # eq. 14
    context = (shares.mT[..., None] * (attended[:, None] @ memory.values)).sum(1)  # eq. 15
    state = torch.cat([hidden, context], 2)
    readout = F.linear(state, weights.readout, weights.readout_bias)
    return Step(
        state=state,
        cell=cell,
        coverage=carried.coverage + attended,
        attention=attended,
        hidden=readout.sigmoid() if sigmoid_readout else readout.tanh(),  # eq. 16
        gate_logit=F.linear(torch.cat([state, embedded], 2), weights.gate, weights.gate_bias).squeeze(2),
    )
