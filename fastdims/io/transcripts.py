"""What is said in a video: from plain text, SRT, WebVTT, ASS, or the video's own subtitle stream."""

import io
import re
from bisect import bisect_right
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.errors import InputError
from fastdims.io.text import read_text
from fastdims.text.words import clean

_TIMING_WITH_TEXT = re.compile(r"^\s*(\d+[:.,]\S*\s*-+>.*)\n(?= ?\n?\S)(?!\n)", re.MULTILINE)
_CLOSED = re.compile(r"[.!?。！？][\"'”’)]*$")
_LONGEST_SENTENCE = 250  # characters
_MARKUP = re.compile(r"\{\\[^}]*\}|</?[a-zA-Z][^>]*>")


class Cue(NamedTuple):
    text: str
    seconds: float | None = None
    """The middle of its time on screen; None in plain text."""


def read_transcript(path: Path | str) -> list[Cue]:
    """The content tells the format, whatever the file is called."""
    import av

    text = clean(read_text(path))
    timings = {timing.strip() for timing in _TIMING_WITH_TEXT.findall(text)}
    if text.startswith("[Script Info]"):
        form = "ass"
    elif text.startswith("WEBVTT"):
        form = "webvtt"
    elif timings or Path(path).suffix.lower() in (".srt", ".vtt"):
        form = "srt"
    else:
        return plain_cues(text)
    try:
        with av.open(io.BytesIO(text.encode()), format=form) as container:
            cues, read = _cues(container, container.streams.subtitles[0], origin=0)
    except av.FFmpegError as error:
        raise InputError(f"{path}: not readable as {form} subtitles ({error.strerror})") from None
    if read < len(timings):  # FFmpeg passes over a cue that it cannot parse, or stops there
        raise InputError(
            f"{path}: only {read} of its {len(timings)} cues are valid {form}; check their times"
        )
    if not cues:
        raise InputError(f"{path}: holds no subtitles")
    return cues


def read_subtitle_stream(video: Path | str) -> list[Cue]:
    """Of the text streams an English one, else the default one, else the first. Empty if there is none."""
    import av

    def preference(stream: Any) -> tuple[bool, bool, bool]:
        flags = av.stream.Disposition
        english = (stream.language or "").startswith("en")
        return not stream.disposition & flags.forced, english, bool(stream.disposition & flags.default)

    try:
        with av.open(f"file:{video}") as container:
            streams = [
                s for s in container.streams.subtitles if s.codec_context and s.codec_context.codec.text_sub
            ]
            origin = (container.start_time or 0) / av.time_base
            return _cues(container, max(streams, key=preference), origin)[0] if streams else []
    except av.FFmpegError as error:
        raise InputError(f"{video}: cannot read its subtitles ({error.strerror})") from None


def plain_cues(text: str) -> list[Cue]:
    """A cue a word: speech recognisers often write no capitals or full stops to split by."""
    return [Cue(word) for word in text.split()]


def joined(cues: Sequence[Cue]) -> str:
    return " ".join(cue.text for cue in cues)


def by_segment(cues: Sequence[Cue], segments: Sequence[tuple[float, float]]) -> list[str]:
    """Gives each sentence, whole, to the segment that it ends in or before. Plain text is spread evenly."""
    ends = sorted(end for _, end in segments)
    shares: list[list[Cue]] = [[] for _ in segments]
    start = 0
    for place, cue in enumerate(cues, 1):
        sentence = cues[start:place]
        if _CLOSED.search(cue.text) or len(joined(sentence)) > _LONGEST_SENTENCE or place == len(cues):
            seconds = (place - 0.5) / len(cues) * ends[-1] if cue.seconds is None else cue.seconds
            shares[min(bisect_right(ends, seconds), len(ends) - 1)] += sentence
            start = place
    return [joined(share) for share in shares]


def _cues(container: Any, stream: Any, origin: float) -> tuple[list[Cue], int]:
    """The cues, and how many the stream held."""
    cues, read = [], 0
    shown: list[str] = []
    shown_until = 0.0
    for packet in container.demux(stream):
        if packet.pts is None:
            continue
        read += 1
        start, duration = (float(time * packet.time_base) for time in (packet.pts, packet.duration or 0))
        text = "\n".join(part.dialogue.decode(errors="replace") for part in packet.decode())
        lines = [" ".join(line.split()) for line in _MARKUP.sub("", text).splitlines() if line.strip()]
        # Rolling captions, such as YouTube's automatic ones, show each line in two or three cues running.
        rolling = start <= shown_until + 0.05 and lines[:1] == shown[-1:]
        if new := lines[1:] if rolling else lines:
            cues.append(Cue(" ".join(new), start + duration / 2 - origin))
        shown, shown_until = lines or shown, start + duration
    return cues, read
