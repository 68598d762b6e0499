import pytest

from fastdims.video import shots
from tests.video.files import RATE, encode, scene


def test_cuts_and_dissolves_are_found(tmp_path):
    dissolve = [scene(1) + (scene(2) - scene(1)) * step / RATE for step in range(RATE)]
    pictures = [scene(0)] * 2 * RATE + [scene(1)] * 4 * RATE + dissolve + [scene(2)] * 4 * RATE
    starts, ends = zip(*shots.detect_shots(encode(tmp_path / "a.mp4", pictures)), strict=True)
    assert starts == pytest.approx([0, 2, 6.5], abs=0.15)
    assert ends == (*starts[1:], 11)
