"""Replayed graphs give what eager runs give."""

import gc
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy

import pytest
import torch

from fastdims.model import buckets, graphs
from fastdims.model.config import EOS
from fastdims.model.predictor import Predictor
from fastdims.ops import use_backend
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep
from tests.oracle import assert_near
from tests.tiny import mixed_batch, twins

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _small_buckets_and_no_checks(monkeypatch):
    monkeypatch.setattr(buckets, "_UNITS", buckets._UNITS | {"source": 12, "target": 8})
    monkeypatch.setenv("FASTDIMS_KERNELS", "on")
    monkeypatch.setenv("FASTDIMS_GRAPHS", "on")


def test_replayed_training_follows_new_batches_and_learning_rates(device):
    model = twins("coverage", device)[0]
    eager, replayed = (
        TrainingStep(deepcopy(model), OptimizerSettings.paper(), device, torch.float32) for _ in range(2)
    )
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


def test_each_replay_draws_new_dropout(device):
    step = TrainingStep(twins("no-video", device, dropout=0.5)[0], OptimizerSettings(), device)
    step.set_learning_rate(0.0)
    assert len({step(mixed_batch(device)).item() for _ in range(4)}) == 4


def test_replayed_search_follows_new_batches(device):
    model, rules = twins("coverage", device)[0], SearchSettings(beams=2, max_length=7, length_penalty=0.0)
    model.decoder.generator.bias.data[EOS] = 4.0
    replayed = Predictor(model, rules, device, torch.float32)
    batches = [mixed_batch(seed=seed).rows(slice(2)) for seed in range(3)]
    for batch, actual in zip(batches, [replayed(batch) for batch in batches], strict=True):
        with use_backend("torch"):
            expected = Predictor(model, rules, "cpu")(batch)
        assert actual.tokens.tolist() == expected.tokens.tolist()
        assert_near(actual.scores, expected.scores, torch.float32)
        assert_near(actual.cover_scores, expected.cover_scores, torch.float32)


def test_replayed_search_follows_weights_loaded_later(device):
    first, later = (twins("coverage", device)[0] for _ in range(2))
    rules, batch = SearchSettings(beams=2, max_length=2), mixed_batch().rows(slice(1))
    replayed = Predictor(first, rules, device, torch.float32)
    replayed(batch), replayed(batch)
    replayed.model.load_state_dict(later.state_dict())
    with use_backend("torch"):
        expected = Predictor(later, rules, "cpu")(batch)
    assert_near(replayed(batch).scores, expected.scores, torch.float32)


def test_replays_run_one_stage_ahead_of_a_caller_who_sees_each_as_it_was(device):
    counter = torch.zeros(1, device=device)

    def stages(batch):
        counter.zero_()
        for _ in range(4):
            yield counter.add_(1)

    run, batch = graphs.Graphs(device, "a count", "of stages"), mixed_batch(device)
    list(run(stages, batch))
    assert [(result.item(), counter.item()) for result in run(stages, batch)] == [
        (1, 2),
        (2, 3),
        (3, 4),
        (4, 4),
    ]
    assert next(run(stages, batch)).item() == 1
    with torch.cuda.stream(torch.cuda.Stream(device)):
        assert [result.item() for result in run(stages, batch)] == [1, 2, 3, 4]


def test_nothing_is_collected_during_a_capture(device):
    collecting = []

    def stages(batch):
        collecting.append(gc.isenabled())
        yield batch.source + 1

    run = graphs.Graphs(device, "a sum", "of ids")
    for _ in range(3):
        list(run(stages, mixed_batch(device)))
    assert (collecting, gc.isenabled()) == ([True, False], True)


@pytest.mark.parametrize("first_in_inference_mode", [True, False])
def test_calls_inside_and_outside_inference_mode_mix(device, first_in_inference_mode):
    model, rules, batch = twins("no-video", "cpu")[0], SearchSettings(beams=2, max_length=2), mixed_batch()
    expected = Predictor(model, rules)(batch)
    with torch.inference_mode(first_in_inference_mode):
        predictor = Predictor(model, rules, device, torch.float32)
    for call in range(4):
        with torch.inference_mode(call % 2 != first_in_inference_mode), use_backend("torch"):
            assert predictor(batch).tokens.tolist() == expected.tokens.tolist()


def test_threads_share_a_predictor(device):
    model, rules = twins("no-video", "cpu")[0], SearchSettings(beams=2, max_length=3)
    batches = [mixed_batch(seed=seed) for seed in range(8)]
    with use_backend("torch"), ThreadPoolExecutor(4) as threads:
        predictions = list(threads.map(Predictor(model, rules, device, torch.float32), batches))
    for actual, batch in zip(predictions, batches, strict=True):
        assert_near(actual.scores, Predictor(model, rules)(batch).scores, torch.float32)


def test_a_second_shape_takes_the_memory_of_the_first(device, monkeypatch):
    monkeypatch.setattr(graphs, "_LARGE_POOL", 2**25)

    def stages(batch):
        yield torch.empty(2**28, dtype=torch.uint8, device=device)[:1].fill_(1) * batch.source_length.sum()

    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    run, before = graphs.Graphs(device, "a sum", "of lengths"), torch.cuda.memory_reserved()
    for rows in (3, 3, 3, 8, 8, 3, 8):
        batch = mixed_batch(rows=rows)
        assert [result.item() for result in run(stages, batch)] == [batch.source_length.sum()]
    assert torch.cuda.max_memory_reserved() - before < 1.15 * 2**28
