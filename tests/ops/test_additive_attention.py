import pytest
import torch

from fastdims.ops import additive_attention as op
from fastdims.ops import additive_attention_torch
from tests.ops.attention_cases import additive_attention


@pytest.mark.parametrize("coverage", [False, True])
def test_equals_the_textbook(backend, device, dtype, coverage):
    additive_attention(device, dtype, coverage=coverage).check(dtype)


@pytest.mark.parametrize(
    "shape",
    [
        {"steps": None},
        {"steps": 2, "source": 21, "size": 150, "lengths": None},
        {"steps": 1, "source": 530, "size": 16, "lengths": (520,)},
        {"steps": 1, "source": 1, "lengths": (1,)},
        {"lengths": (0, 7, 0)},
    ],
    ids=["one query", "wide", "long", "one word", "empty rows"],
)
def test_any_shape(backend, device, shape):
    additive_attention(device, torch.float32, **shape).check(torch.float32)


@pytest.mark.parametrize("queries", [1, 2, 6])
def test_blocks_of_any_size(monkeypatch, queries):
    monkeypatch.setattr(additive_attention_torch, "_FEATURES_ON_CPU", queries * 7 * 24)
    additive_attention("cpu", torch.float64, lengths=(7, 4, 2)).check(torch.float64)


def test_never_holds_every_feature():
    batch, steps, source, size = 4, 20, 200, 128
    shapes = [(batch, steps, size), (batch, source, size), (size,), (batch, source, 8)]
    inputs = [torch.randn(shape, requires_grad=True) for shape in shapes]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
        op(*inputs)[0].sum().backward()
    largest = max(event.self_cpu_memory_usage for event in run.events())
    assert 0 < largest < batch * steps * source * size * 4 / 5


@pytest.mark.cuda
@pytest.mark.parametrize(("steps", "source", "size"), [(30, 100, 128), (1, 400, 512), (4, 4096, 1000)])
def test_full_sizes(device, dtype, steps, source, size):
    additive_attention(device, dtype, steps, source, size, (source, source // 3)).check(dtype)
