import os
import shutil

import pytest

from fastdims.video import kept, read_frames, reader


@pytest.fixture
def decodes(monkeypatch):
    calls, decode = [], reader.decode_frames
    monkeypatch.setattr(reader, "decode_frames", lambda *arguments: calls.append(1) or decode(*arguments))
    return calls


def test_a_kept_frame_is_read_again_with_no_decoding(plain, decodes):
    expected = read_frames(plain, [41, 3]).data
    read_frames(plain, [2, 3, 4, 40, 41, 42], size=(8, 8), keep=slice(1, None, 3))
    decodes.clear()
    assert read_frames(plain, [41, 3]).data.equal(expected) and not decodes
    read_frames(plain, [3, 4])
    assert decodes


def test_nothing_is_kept_of_a_changed_file_or_past_the_limit(plain, decodes, tmp_path, monkeypatch):
    path = shutil.copy(plain, tmp_path)
    read_frames(path, [3], keep=slice(None))
    os.utime(path, (0, 0))
    monkeypatch.setattr(kept, "MAX_PIXELS", 1)
    read_frames(path, [3], keep=slice(None))
    read_frames(path, [3])
    assert len(decodes) == 3
