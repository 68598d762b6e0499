from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fastdims.speech.voice import FRAME, VoiceDetector
from tests.speech.sounds import noise, windows_of


def test_the_voice_detector_agrees_with_sileros_own_graph(spoken):
    samples = np.concatenate([noise(1), *spoken.values()])
    frames = samples[: len(samples) // FRAME * FRAME].reshape(-1, FRAME)
    graph = Path(find_spec("silero_vad").origin).parent / "data" / "silero_vad.onnx"
    session, state, expected = onnxruntime.InferenceSession(graph), np.zeros((2, 1, 128), np.float32), []
    for index in range(len(frames)):
        heard = np.pad(samples, (64, 0))[None, index * FRAME : (index + 1) * FRAME + 64]
        chance, state = session.run(None, {"input": heard, "state": state, "sr": np.array(16_000)})
        expected.append(chance.item())
    detector = VoiceDetector()
    chances = np.concatenate([detector(block) for block in np.split(frames, [1, 50])])
    assert chances == pytest.approx(expected, abs=1e-4)
    assert chances[:30].max() < 0.3 < 0.9 < chances.max()


@given(st.lists(st.integers(1, 30) | st.integers(1, 1200), min_size=2, max_size=12), st.integers(5, 600))
def test_windows_hold_all_the_speech_and_its_margins_once(runs, block_frames):
    is_speech = np.repeat(np.arange(len(runs)) % 2, runs)
    is_word = np.repeat([index % 2 and run >= 4 for index, run in enumerate(runs)], runs)
    expected = [index for index in range(len(is_word)) if is_word[max(index - 10, 0) : index + 11].any()]
    found = windows_of(is_speech, block_frames)
    kept = [index for window in found for index in window.frames["index"]]
    assert kept == expected[: len(kept)]
    assert not is_word[expected[len(kept) :]].any()  # a last margin alone is no window
    assert all(22 < window.seconds <= 30 for window in found[:-1])


def test_a_window_ends_in_a_pause_and_knows_the_times_of_its_speech():
    first, second = windows_of(np.repeat([0, 1, 0, 1, 0, 1], [1000, 400, 5000, 400, 15, 300]), 512)
    assert 6800 < second.frames["index"][0] < 6815
    assert first.span(0, 13.3) == (32, 44.8)
    assert first.span(13.5, 30) == (204.8, 217.6)
