import copy
import pickle

import numpy as np

from fastdims.video import drawing, read_frames
from fastdims.video.convert import to_rgb
from tests.video.files import sequential


def test_kept_frames_can_be_shown_at_another_size(plain):
    kept = read_frames(plain, [2, 3, 4, 40, 41, 42], size=(8, 8), keep=slice(1, None, 3)).kept
    assert kept.keys() == {3, 41}
    assert np.array_equal(to_rgb(kept[41], kept[41].size), sequential(plain)[41])


def test_nothing_is_kept_unasked_or_past_the_limit(plain, monkeypatch):
    assert not read_frames(plain, [3]).kept
    monkeypatch.setattr(drawing, "MAX_KEPT_PIXELS", 64 * 96)
    assert not read_frames(plain, [3, 4], keep=slice(None)).kept


def test_frames_can_be_pickled_and_copied(plain):
    frames = read_frames(plain, [3], keep=slice(None))
    for twin in (pickle.loads(pickle.dumps(frames)), copy.deepcopy(frames)):
        assert twin.data.equal(frames.data)
        assert twin.kept == {3: None}
