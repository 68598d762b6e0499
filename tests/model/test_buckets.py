"""Padding to a bucket changes no result, and nothing in a step stands in the way of a graph."""

import weakref

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from fastdims.model import buckets
from fastdims.model.predictor import Predictor
from fastdims.runtime.capture import no_collection
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep
from tests.oracle import assert_near
from tests.tiny import mixed_batch, twins


@given(size=st.integers(0, 100_000), unit=st.integers(1, 64))
def test_a_bucket_holds_its_size_with_little_to_spare(size, unit):
    padded = buckets.bucket(size, unit)
    assert size <= padded <= max(2 * unit, 1.5 * (size + unit))
    assert buckets.bucket(padded, unit) == padded


def test_buckets_are_few():
    assert sorted({buckets.bucket(size, 64) for size in range(1, 401)}) == [64, 128, 192, 256, 384, 512]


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
        value.new_empty(shape) for value, shape in zip(larger, buckets.padded_shapes(larger), strict=True)
    )
    buckets.load(static, larger)
    buckets.load(static, smaller)
    assert_near(model(static).total, model(smaller).total, torch.float32)


def test_a_runner_is_freed_with_its_last_reference(device):
    model = twins("no-video", device)[0]
    with no_collection():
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
