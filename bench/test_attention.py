"""The three kinds of attention, each with its backward pass."""

import pytest
import torch

import fastdims.nn
from bench.baseline import attention as textbook
from bench.floors import BACKWARD
from bench.measure import Work, with_backward
from bench.workloads import OP_CONTENDERS
from fastdims import ops

SIZE = 256
pytestmark = [pytest.mark.parametrize("contender", OP_CONTENDERS), pytest.mark.usefixtures("contender")]


def shapes(**named):
    return pytest.mark.parametrize("shape", named.values(), ids=list(named))


@pytest.fixture
def sizes(shape, tiny):
    return [min(size, 4) for size in shape] if tiny else shape


@pytest.fixture
def random(device, dtype):
    return lambda *shape: torch.randn(shape, device=device, dtype=dtype)


def lengths(rows, longest, device):
    """From the longest down to three quarters of it."""
    return torch.linspace(longest, 0.75 * longest, rows, device=device).ceil().long()


def time_module(contend, name, settings, inputs, products):
    """The floor reads weights and inputs twice and writes their gradients. Outputs have the inputs' size."""
    ours, theirs = (getattr(home, name)(*settings).to(inputs[0]) for home in (fastdims.nn, textbook))
    moved = 3 * sum(weight.nbytes for weight in ours.parameters()) + 5 * sum(x.nbytes for x in inputs)

    def job(module):
        return with_backward(module, *inputs, parameters=list(module.parameters()))

    contend(ours, theirs, job, Work(2 * BACKWARD * products, moved))


@shapes(paper=(16, 2), batch256=(256, 2), segments1000=(4, 1000))
def test_conditional_self_attention(sizes, contend, random, device):
    rows, segments = sizes
    counts = lengths(rows, segments, device)
    products = 2 * int((counts * (8 * SIZE**2 + 2 * counts * SIZE)).sum())
    inputs = (random(rows, segments, SIZE), random(rows, SIZE), counts)
    time_module(contend, "ConditionalSelfAttention", (SIZE,), inputs, products)


@pytest.mark.parametrize("normalize", ["softmax", "none"])
@shapes(paper=(16, 100, 2), batch256=(256, 100, 2), segments1000=(4, 1000, 1000))
def test_co_attention(sizes, normalize, contend, random, device):
    rows, words, segments = sizes
    word_counts, segment_counts = lengths(rows, words, device), lengths(rows, segments, device)
    pairs = 3 * word_counts * segment_counts
    if normalize == "none":
        pairs = pairs.minimum(2 * (word_counts + segment_counts) * SIZE)
    products = SIZE * int((pairs + 2 * segment_counts * SIZE).sum())
    inputs = (random(rows, words, SIZE), random(rows, segments, SIZE), word_counts, segment_counts)
    time_module(contend, "CoAttention", (SIZE, normalize), inputs, products)


@shapes(paper=(16, 30, 100, 128), step=(16, 1, 400, 512))
def test_additive_attention(sizes, contend, random, device):
    """With coverage."""
    rows, steps, words, size = sizes
    mask = torch.arange(words, device=device) < lengths(rows, words, device)[:, None]
    scoring = (random(rows, steps, size), random(rows, words, size), random(size) / size**0.5)
    inputs = (*scoring, random(rows, words, size), mask, random(rows, steps, words), random(size))
    work = Work(2 * BACKWARD * 2 * steps * int(mask.sum()) * size, 3 * sum(x.nbytes for x in inputs))
    contend(ops.additive_attention, textbook.additive_attention, lambda op: with_backward(op, *inputs), work)
