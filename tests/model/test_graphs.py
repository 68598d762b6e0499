"""Buckets, static buffers and replay give what eager runs give: in real graphs, or else a stand-in."""

import gc
import weakref
from copy import deepcopy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdims.model import graphs
from fastdims.model.config import EOS
from fastdims.model.predictor import Predictor
from fastdims.ops import use_backend
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep
from tests.oracle import assert_near
from tests.replay import stand_in_for_graphs
from tests.tiny import mixed_batch, twins

pytest.importorskip("triton")


@pytest.fixture
def with_graphs(monkeypatch, device):
    """Gives a TrainingStep or a Predictor graphs over small buckets, whatever its device."""
    if device.type == "cpu":
        stand_in_for_graphs(monkeypatch)
    monkeypatch.setattr(graphs, "_UNITS", graphs._UNITS | {"source": 12, "target": 8})

    def switch(runner):
        runner._run = graphs.Graphs(device)
        return runner

    with use_backend("triton"):
        yield switch


@given(size=st.integers(0, 100_000), unit=st.integers(1, 64))
def test_a_bucket_holds_its_size_with_little_to_spare(size, unit):
    padded = graphs.bucket(size, unit)
    assert size <= padded <= max(2 * unit, 1.5 * (size + unit))
    assert graphs.bucket(padded, unit) == padded


def test_buckets_are_few():
    assert sorted({graphs.bucket(size, 64) for size in range(1, 401)}) == [64, 128, 192, 256, 384, 512]


def test_a_smaller_batch_leaves_nothing_of_a_larger_one():
    model, larger, smaller = (
        twins("coverage", "cpu")[0],
        mixed_batch(rows=8),
        mixed_batch(seed=1).rows(slice(2)),
    )
    smaller = smaller._replace(
        frames=smaller.frames[:, :6], similarity=smaller.similarity[:, :6], cover=smaller.cover % 4
    )
    smaller.frame_count.clamp_(max=6)
    static = larger._make(
        value.new_empty(shape) for value, shape in zip(larger, graphs.padded_shapes(larger), strict=True)
    )
    graphs.load(static, larger)
    graphs.load(static, smaller)
    assert_near(model(static).total, model(smaller).total, torch.float32)


def test_replayed_training_follows_new_batches_and_learning_rates(with_graphs, device):
    model = twins("coverage", device)[0]
    eager, replayed = (
        TrainingStep(deepcopy(model), OptimizerSettings.paper(), device, torch.float32) for _ in range(2)
    )
    with_graphs(replayed)
    for seed, rate in enumerate([0.1, 0.05, 0.0, 0.02]):
        batch = mixed_batch(device, seed)
        eager.set_learning_rate(rate)
        replayed.set_learning_rate(rate)
        with use_backend("torch"):
            (expected,) = eager._step(batch)
        assert_near(replayed(batch), expected, torch.float32)
    assert len(replayed._run._recordings) == 1
    for name, value in eager.state_dict().items():
        assert_near(replayed.state_dict()[name], value, torch.float32, name)


def test_each_replay_draws_new_dropout(with_graphs, device):
    step = TrainingStep(twins("no-video", device, dropout=0.5)[0], OptimizerSettings(), device)
    with_graphs(step).set_learning_rate(0.0)
    assert len({step(mixed_batch(device)).item() for _ in range(4)}) == 4


def test_replayed_search_follows_new_batches(with_graphs, device):
    model, rules = twins("coverage", device)[0], SearchSettings(beams=2, max_length=7, length_penalty=0.0)
    model.decoder.generator.bias.data[EOS] = 4.0
    replayed = Predictor(model, rules, device, torch.float32)
    with_graphs(replayed)
    batches = [mixed_batch(seed=seed).rows(slice(2)) for seed in range(3)]
    for batch, actual in zip(batches, [replayed(batch) for batch in batches], strict=True):
        with use_backend("torch"):
            expected = Predictor(model, rules, "cpu")(batch)
        assert actual.tokens.tolist() == expected.tokens.tolist()
        assert_near(actual.scores, expected.scores, torch.float32)
        assert_near(actual.cover_scores, expected.cover_scores, torch.float32)


def test_replayed_search_follows_weights_loaded_later(with_graphs, device):
    first, later = (twins("coverage", device)[0] for _ in range(2))
    rules, batch = SearchSettings(beams=2, max_length=2), mixed_batch().rows(slice(1))
    replayed = Predictor(first, rules, device, torch.float32)
    with_graphs(replayed)
    replayed(batch), replayed(batch)
    replayed.model.load_state_dict(later.state_dict())
    with use_backend("torch"):
        expected = Predictor(later, rules, "cpu")(batch)
    assert_near(replayed(batch).scores, expected.scores, torch.float32)


def test_nothing_is_collected_during_a_capture(with_graphs, device):
    collecting = []

    def stages(batch):
        collecting.append(gc.isenabled())
        yield batch.source + 1

    run = graphs.Graphs(device)
    for _ in range(3):
        list(run(stages, mixed_batch(device)))
    assert (collecting, gc.isenabled()) == ([True, False], True)


def test_a_runner_is_freed_with_its_last_reference(device):
    model = twins("no-video", device)[0]
    with graphs.no_collection():
        predictor = weakref.ref(Predictor(model, SearchSettings(), device))
        step = weakref.ref(TrainingStep(model, OptimizerSettings(), device))
        assert (predictor(), step()) == (None, None)


@pytest.mark.parametrize("variant", ["paper", "coverage"])
def test_nothing_is_read_back(variant, backend):
    """Meta tensors have no values, so any read raises."""
    model, batch = twins(variant, "cpu")[0], mixed_batch("meta")
    with_shapes = Predictor(model, SearchSettings(max_length=3), "meta")
    with torch.no_grad():
        *_, (progress, covers) = with_shapes._stages(batch)
    assert (progress.unordered.words.shape, covers.shape) == ((3, 1, 3), (3, 7))
    assert TrainingStep(model, OptimizerSettings.paper(), "meta")(batch).shape == ()
