from itertools import pairwise

import numpy as np
import pytest

from fastdims.concepts import segments
from fastdims.concepts.segments import single_frames, with_short_shots_joined
from tests.video.files import encode, x264


def test_only_a_surplus_of_shots_is_joined_and_the_shortest_first():
    few = [(0.0, 1.0), (1.0, 2.0), (2.0, 30.0)]
    assert with_short_shots_joined(few) == few
    shots = list(pairwise(np.cumsum([0, *[2, 2, 11] * 480]).tolist()))  # two hours
    assert with_short_shots_joined(shots) == list(pairwise(np.cumsum([0, *[4, 11] * 480]).tolist()))


@pytest.mark.parametrize(("max_pixels", "expected"), [(1e9, [20, 50]), (0, [25, 50])])
def test_a_single_frame_is_the_middle_one_unless_that_costs_too_much(
    tmp_path, monkeypatch, max_pixels, expected
):
    levels = [np.full((36, 64, 3), 4 * index) for index in range(60)]
    video = encode(tmp_path / "a.mp4", levels, **x264("scenecut=0:qp=1", gop=25))
    monkeypatch.setattr(segments, "_MAX_PIXELS_FOR_MIDDLES", max_pixels)
    frames = single_frames(video, [(0, 1.6), (1.6, 2.4)], short_side=18)
    assert [round(frame.float().mean().item() / 4) for frame in frames] == expected
