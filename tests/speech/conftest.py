import json
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from huggingface_hub import hf_hub_download
from piper import PiperConfig, PiperVoice, SynthesisConfig
from scipy.signal import resample_poly

from tests.speech.sounds import RATE

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


@pytest.fixture(scope="session")
def spoken():
    """The samples of two sentences, by their text."""
    model, config = (hf_hub_download("rhasspy/piper-voices", name) for name in (VOICE, VOICE + ".json"))
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    voice = PiperVoice(
        session=onnxruntime.InferenceSession(model, options),
        config=PiperConfig.from_dict(json.loads(Path(config).read_text("utf-8"))),
    )

    def say(text):
        [sound] = voice.synthesize(text, SynthesisConfig(noise_scale=0, noise_w_scale=0))
        return resample_poly(sound.audio_float_array / 2, RATE, sound.sample_rate).astype(np.float32)

    return {text: say(text) for text in ("The train leaves in the morning.", "Please bring a warm coat.")}
