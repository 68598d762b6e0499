import pytest

from fastdims.video import shots
from tests.video.files import RATE, encode, scene


@pytest.mark.parametrize("batch", [2048, 16, 5])
def test_cuts_and_dissolves_are_found_wherever_the_batches_end(tmp_path, monkeypatch, batch):
    dissolve = [scene(1) + (scene(2) - scene(1)) * step / RATE for step in range(RATE)]
    pictures = [scene(0)] * 2 * RATE + [scene(1)] * 4 * RATE + dissolve + [scene(2)] * 4 * RATE
    monkeypatch.setattr(shots, "_BATCH", batch)
    starts, ends = zip(*shots.detect_shots(encode(tmp_path / "a.mp4", pictures)), strict=True)
    assert starts == pytest.approx([0, 2, 6.5], abs=0.15)
    assert ends == (*starts[1:], 11)
