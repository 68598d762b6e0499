from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.covers.candidates import MAX_FRAMES, spread_frames, window_around
from fastdims.video import Timeline


def timeline(count, keyframe_every):
    """At 25 frames a second."""
    return Timeline(np.arange(count) / 25, np.arange(count) % keyframe_every + 1, count / 25)


def shots_of(lengths):
    return [range(first, stop) for first, stop in pairwise(np.cumsum([0, *lengths]).tolist())]


def decoded(frames, keyframe_every):
    return len({before for frame in frames for before in range(frame - frame % keyframe_every, frame + 1)})


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 400), min_size=1, max_size=30), st.sampled_from([1, 50, 250]))
def test_every_shot_is_looked_at_however_dear(lengths, keyframe_every):
    shots, video = shots_of(lengths), timeline(sum(lengths), keyframe_every)
    frames = spread_frames(video, shots, at_least=1, usual_cost=400, max_cost=np.inf)
    assert frames == sorted(set(frames))
    assert all(any(frame in shot for frame in frames) for shot in shots)


@pytest.mark.parametrize("hours", [1, 5])
def test_the_work_does_not_grow_with_the_length(hours):
    video = timeline(hours * 90_000, keyframe_every=250)
    frames = spread_frames(video, shots_of([90] * 1000 * hours), at_least=1, usual_cost=200, max_cost=1000)
    assert len(frames) == MAX_FRAMES and decoded(frames, 250) <= 1000
    assert np.diff([0, *frames, len(video)]).max() < len(video) / 50


def test_a_video_with_one_keyframe_is_seen_to_its_end():
    frames = spread_frames(timeline(5000, 5000), [range(5000)], at_least=1, usual_cost=100, max_cost=500)
    assert {frame // 500 for frame in frames} == set(range(10))


@pytest.mark.parametrize(
    ("shot", "frame", "first"),
    [(range(250), 100, 75), (range(95, 250), 100, 95), (range(110), 100, 55), (range(500), 250, 250)],
    ids=["in the middle", "after a cut", "before a cut", "after a keyframe"],
)
def test_a_window_stays_in_its_shot_and_is_cheap_to_reach(shot, frame, first):
    assert window_around(timeline(500, 250), shot, frame) == list(range(first, first + 51, 5))
