import itertools
import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.errors import InputError
from fastdims.video import AtTimes, Evenly, EveryNth, SegmentMiddles, Timeline, read_frames
from tests.video.files import GOP, RATE, sequential


def timeline(frames, gop=50):
    return Timeline(np.arange(frames) / RATE, np.arange(frames) % gop + 1, frames / RATE)


@pytest.mark.parametrize(
    ("sampler", "frames", "expected"),
    [
        (EveryNth(), 1500, range(0, 1200, 120)),
        (EveryNth(), 241, [0, 120, 240]),
        (EveryNth(), 1, [0]),
        (EveryNth(30, None), 400, range(0, 400, 30)),
        (Evenly(), 1500, range(75, 1500, 150)),
        (Evenly(), 3, [0, 1, 2]),
        (Evenly(1), 9, [4]),
        (AtTimes([1.0, 0, 0.039, 0.04, 4.0, 1.0]), 100, [25, 0, 0, 1, 99, 25]),
        (AtTimes([]), 100, []),
        (SegmentMiddles([(0, 1), (2, 3)]), 100, [11, 12, 13, 61, 62, 63]),
        (SegmentMiddles([(2, 2), (2, 2.08)]), 100, [50, 50, 50, 50, 51, 51]),
        (SegmentMiddles([(3, 60)], count=1), 100, [87]),
        (Evenly(3, tolerance=1), 300, [50, 150, 250]),
        (EveryNth(120, 3, tolerance=1), 300, [0, 100, 250]),
        (EveryNth(120, 3, tolerance=0.5), 300, [0, 108, 250]),
        (SegmentMiddles([(1, 5), (0.4, 1.6)], tolerance=math.inf), 300, [50, 51, 52, 10, 11, 12]),
    ],
    ids=str,
)
def test_choices(sampler, frames, expected):
    assert list(sampler(timeline(frames))) == list(expected)


@settings(max_examples=60)
@given(
    st.lists(st.integers(0, 24), min_size=1, max_size=3),
    st.integers(1, 12),
    st.sampled_from([0.1, 0.3, math.inf]),
)
def test_a_tolerance_gives_the_cheapest_frames_that_keep_apart(targets, gop, tolerance):
    line, distinct = timeline(25, gop), sorted(set(targets))
    bounds = [-1, *distinct, 25]

    def allowed(frames):
        near = all(abs(f - t) / RATE <= tolerance for f, t in zip(frames, distinct, strict=True))
        return near and all(np.diff(frames) >= np.diff(distinct) / 4)

    windows = [range(before + 1, after) for before, after in zip(bounds, bounds[2:], strict=False)]
    cheapest = min(
        line.costs[list(frames)].sum() for frames in itertools.product(*windows) if allowed(frames)
    )
    chosen = dict(zip(targets, line.cheapest_near(np.array(targets), tolerance), strict=True))
    frames = [chosen[target] for target in distinct]
    assert allowed(frames)
    assert line.costs[frames].sum() == cheapest


def test_the_index_and_time_are_those_of_the_frame_returned(plain):
    frames = read_frames(plain, AtTimes([0.9, 2.3], tolerance=0.5))
    assert frames.indices == [GOP, 3 * GOP]
    assert frames.seconds == pytest.approx([GOP / RATE, 3 * GOP / RATE])
    assert np.array_equal(frames.data, [sequential(plain)[index] for index in frames.indices])


@pytest.mark.parametrize(
    "make",
    [
        lambda: EveryNth(0),
        lambda: EveryNth(limit=0),
        lambda: Evenly(0),
        lambda: Evenly(tolerance=math.nan),
        lambda: AtTimes([1], tolerance=-1),
        lambda: SegmentMiddles([(3, 2)]),
        lambda: AtTimes([math.nan])(timeline(10)),
        lambda: AtTimes([-1])(timeline(10)),
        lambda: SegmentMiddles([(5, 6)])(timeline(10)),
    ],
)
def test_bad_settings(make):
    with pytest.raises(InputError):
        make()
