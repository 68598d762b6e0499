"""A stopped `--batch` must know its finished rows again."""

import transformers
from huggingface_hub import constants

from fastdims.speech import Transcriber

MODEL = "openai/whisper-tiny"


def test_a_transcribers_identity_is_the_same_before_and_after_its_download(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    before = Transcriber(MODEL).identity
    transformers.WhisperFeatureExtractor.from_pretrained(MODEL)
    assert any(tmp_path.rglob("preprocessor_config.json"))
    assert Transcriber(MODEL).identity == before
