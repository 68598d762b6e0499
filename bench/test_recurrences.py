"""The BiLSTM and the decoder's loop, each with its backward."""

import pytest
import torch

from bench import floors
from bench.baseline import recurrent, strong
from bench.baseline.model import State
from bench.measure import Work, graphed, with_backward
from bench.workloads import OP_CONTENDERS
from fastdims.model.config import PAD
from fastdims.nn import BiLSTM
from fastdims.ops.decoder import AttentionWeights, Memory, attention_decoder
from fastdims.ops.masks import length_mask


@pytest.mark.parametrize("contender", [*OP_CONTENDERS, "packed"])
def test_bilstm(workload, contender, contend, device, dtype):
    batch, sizes = workload.batch().to(device), (workload.config.embedding_size, workload.config.hidden_size)
    ours, baseline = (
        m.to(device, dtype)
        for m in (BiLSTM(*sizes), (recurrent if contender == "packed" else strong).BiLSTM(*sizes))
    )
    x = torch.randn(*batch.source.shape, sizes[0], device=device, dtype=dtype)
    weights = [*ours.parameters(), *baseline.parameters()]

    def make_job(lstm):
        return with_backward(lambda x: lstm(x, batch.source_length)[0], x, parameters=weights)

    contend(
        ours,
        baseline,
        make_job,
        Work(floors.BACKWARD * floors.bilstm(int(batch.source_length.sum()), *sizes), 0),
    )


@pytest.mark.parametrize("contender", OP_CONTENDERS)
def test_decoder(workload, contender, measure, device, dtype):
    batch, size = workload.batch().to(device), workload.config.hidden_size
    decoder, lengths = strong.StrongDecoder(workload.config).to(device, dtype), (batch.target != PAD).sum(1)
    step = torch.compile(decoder.step, dynamic=False) if contender == "compiled" else decoder.step
    mask = length_mask(batch.source_length, batch.source.shape[1])

    def ours(inputs, initial, words, aware):
        values = torch.stack([words, aware], 1)
        memory = Memory(values, decoder.keys(values), batch.source_length)
        weights = AttentionWeights(decoder.query.weight, decoder.query.bias, decoder.score, None)
        return attention_decoder(inputs, lengths, initial, decoder.recurrent.weight, memory, weights)

    def baseline(inputs, initial, words, aware):
        hidden, context = initial.split([size, 2 * size], 1)
        state, steps = State(hidden, torch.zeros_like(hidden), context, hidden), []
        article = decoder.article(words, aware, mask)
        for one in inputs.unbind(1):
            state, attention = step(one, state, article)
            steps.append((state.hidden, state.context, attention))
        return [torch.stack(field, 1) for field in zip(*steps, strict=True)]

    shapes = [
        (*batch.target.shape, 4 * size),
        (workload.rows, 3 * size),
        *[(*batch.source.shape, 2 * size)] * 2,
    ]
    inputs = [torch.randn(shape, device=device, dtype=dtype) for shape in shapes]
    function = ours if contender in ("fastdims", "graphed") else baseline
    job = with_backward(function, *inputs, parameters=list(decoder.parameters()))
    work = Work(floors.BACKWARD * floors.decoder(lengths, batch, workload.config), 0)
    measure(graphed(job) if contender in ("compiled", "graphed") else job, work)
