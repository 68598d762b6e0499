"""Speech recognition by fastdims, and by transformers' pipeline with the same model.

python -m bench.speech CLIPS.jsonl [CONTENDER ...] [--model NAME] [--language CODE] [--minutes N]

Each row of CLIPS.jsonl has `language`, `text`, and `audio`, a file beside it. With `--minutes`, the clips of
the language are joined, round and round, into one file of that length. Both sides search greedily, are told
the language, and are timed once they have loaded and warmed up. Only our time includes reading the file.
"""

from fastdims.memory import tune_memory

tune_memory()

# ruff: noqa: E402
import argparse
import json
import tempfile
import time
import wave
from collections.abc import Callable
from itertools import cycle
from pathlib import Path
from typing import NamedTuple

import cn2an
import jiwer
import numpy as np
import opencc
import transformers

from fastdims.io.transcripts import joined
from fastdims.runtime.device import fastest_dtype, pick_device
from fastdims.settings import DEFAULT_SPEECH_MODEL
from fastdims.speech import Transcriber
from fastdims.speech.audio import RATE, MediaFile
from fastdims.speech.recognizer import STYLES

CHUNKS = {
    "overlapping": {"chunk_length_s": 30, "batch_size": 32},
    "abutting": {"chunk_length_s": 30, "stride_length_s": 0, "batch_size": 32},
    "sequential": {"return_timestamps": True},
    "whole": {"batch_size": 16},
}
"""How the pipeline can take a long file. `whole` is for clips of up to 30 seconds."""


class Recording(NamedTuple):
    path: Path
    samples: np.ndarray
    text: str


Contender = Callable[[list[Recording]], list[str]]


def read_clips(manifest: Path, language: str) -> list[Recording]:
    clips = []
    for row in map(json.loads, manifest.read_text("utf-8").splitlines()):
        if row["language"] == language:
            path = manifest.parent / row["audio"]
            samples = np.concatenate(list(MediaFile(path).audio_tracks()[0].blocks(60 * RATE)))
            clips.append(Recording(path, samples, row["text"]))
    return clips


def join_clips(clips: list[Recording], minutes: float, path: Path) -> Recording:
    chosen, length = [], 0
    for clip in cycle(clips):
        chosen.append(clip)
        if (length := length + len(clip.samples)) >= minutes * 60 * RATE:
            break
    samples = np.concatenate([clip.samples for clip in chosen])
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((samples.clip(-1, 1) * 32767).astype("<i2").tobytes())
    return Recording(path, samples, " ".join(clip.text for clip in chosen))


def ours(model: str, language: str) -> Contender:
    transcriber = Transcriber(model, language=language)
    return lambda recordings: [joined(transcriber(recording.path).cues) for recording in recordings]


def pipeline(model: str, language: str, name: str) -> Contender:
    """`name` is a key of CHUNKS, and any of `+sdpa`, `+timestamps` and `+prompt` (ours, for Mandarin)."""
    chunks, *extras = name.split("+")
    device = pick_device()
    recognize = transformers.pipeline(
        "automatic-speech-recognition",
        model,
        device=device,
        dtype=fastest_dtype(device),
        model_kwargs={"attn_implementation": "sdpa" if "sdpa" in extras else "eager"},
    )
    search = {"language": language, "task": "transcribe", "num_beams": 1}
    chunking = CHUNKS[chunks] | ({"return_timestamps": True} if "timestamps" in extras else {})
    if "prompt" in extras:
        search["prompt_ids"] = recognize.tokenizer.get_prompt_ids(STYLES[language], "pt").to(device)

    def run(recordings: list[Recording]) -> list[str]:
        sounds = [recording.samples for recording in recordings]
        return [result["text"] for result in recognize(sounds, generate_kwargs=search, **chunking)]

    return run


def scorer(model: str, language: str) -> Callable[[str], str]:
    """Gives a text's units, with spaces between: Whisper's normalised words, or Chinese characters."""
    if language != "zh":
        return transformers.AutoTokenizer.from_pretrained(model).normalize
    simplify = opencc.OpenCC("t2s").convert
    return lambda text: " ".join(filter(str.isalnum, cn2an.transform(simplify(text).lower(), "an2cn")))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("clips", type=Path)
    parser.add_argument("contenders", nargs="*", default=["fastdims", "abutting+timestamps"])
    parser.add_argument("--model", default=DEFAULT_SPEECH_MODEL)
    parser.add_argument("--language", default="zh")
    parser.add_argument("--minutes", type=float)
    parser.add_argument("--texts", type=Path, help="a file to which what each contender wrote is appended")
    options = parser.parse_args()
    transformers.logging.set_verbosity_error()
    clips, units = read_clips(options.clips, options.language), scorer(options.model, options.language)
    with tempfile.TemporaryDirectory() as folder:
        long_file = Path(folder, "joined.wav")
        recordings = [join_clips(clips, options.minutes, long_file)] if options.minutes else clips
        references = [units(recording.text) for recording in recordings]
        for name in options.contenders:
            setup = options.model, options.language
            run = ours(*setup) if name == "fastdims" else pipeline(*setup, name)
            run(clips[:1])
            wall, cpu = time.perf_counter(), time.process_time()
            texts = run(recordings)
            wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
            counts = jiwer.process_words(references, [units(text) for text in texts])
            errors = counts.substitutions + counts.deletions + counts.insertions
            print(
                f"{name:22} {wall:6.1f} s, {cpu:6.1f} s of CPU, {errors} errors ({counts.wer:.1%}): "
                f"{counts.substitutions} wrong, {counts.deletions} missing, {counts.insertions} added",
                flush=True,
            )
            if options.texts:
                with options.texts.open("a", encoding="utf-8") as file:
                    print(json.dumps({"contender": name, "texts": texts}, ensure_ascii=False), file=file)


if __name__ == "__main__":
    main()
