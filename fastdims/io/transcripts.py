"""What is said in a video: from a subtitle file, a speech recogniser's output, or the video's own track."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from fastdims.errors import InputError
from fastdims.io.articles import unescape
from fastdims.io.records import fields
from fastdims.io.segments import Segment, clock_seconds, has_times, segment_of
from fastdims.io.tables import JSON_SUFFIXES, TABLE_SUFFIXES, NoHeader, looks_like_json, read_values
from fastdims.io.text import read_text
from fastdims.text.words import clean

_SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa", ".sbv", ".ttml", ".dfxp", ".smi", ".sami", ".sub")
_TEXT_COLUMNS = ("text", "transcript", "content", "sentence", "word")
_TABLE_HEADER = re.compile(r'"?start"?([\t,;])"?end"?\1', re.IGNORECASE)
_CLOSED = re.compile(r"[.!?。！？][\"'”’)]*$")
_LONGEST_SENTENCE = 250  # characters

# Only the tags of SubRip and WebVTT, so that "List<String>" and "a <b and c> d" are kept.
_MARKUP = re.compile(
    r"\{\\[^{}]*\}|\{[YyCcFfSs]:[^{}]*\}|<rt>[^<]*|<[\d:.]{5,}>"
    r"|(?i:</? ?(?:[ibusc]|em|strong|font|span|ruby|rt|v|lang)(?:\.[^\s<>]+)? ?>|<(?:font|span)\s[^<>]*>)"
    r"|<(?:v|lang)(?:\.[^\s<>]+)?\s[^<>]*>"
)
_LINE_END = re.compile(r"\\N|\n|<br ?/?>", re.IGNORECASE)
_STAMP = r"(?:\d{1,2}:)?\d{1,3}:\d\d(?:[.,]\d{1,3})?"
_STAMPED_LINE = re.compile(rf"[\[(]({_STAMP})[\])]:?(.*)|({_STAMP})(?::|\s+-\s|\s|$)(.*)")
_LYRICS_HEADER = re.compile(r"\[[a-z]+:[^\]]*\]")


class Cue(NamedTuple):
    """A stretch of speech.

    Attributes:
        text: Its words, on one line and with no markup.
        start: In seconds from the video's start, or None if the transcript has no times.
        end: Likewise.

    Example:
        >>> Cue("Bring a coat.", start=4, end=6).seconds
        5.0
    """

    text: str
    start: float | None = None
    end: float | None = None

    @property
    def seconds(self) -> float | None:
        """The middle of its time, if that is known."""
        return self.start if self.start is None or self.end is None else (self.start + self.end) / 2


def read_transcript(path: Path | str) -> list[Cue]:
    """Reads a transcript. Its content tells the format, whatever the file is called.

    Args:
        path: Subtitles (SRT, WebVTT, ASS, TTML and others), JSON or a table with times, or plain text.

    Returns:
        The cues. A line that rolling captions show several times comes once. Plain text gives a cue a word.

    Example:
        >>> read_transcript("talk.srt")  # doctest: +SKIP
        [Cue(text='The ferry leaves at noon.', start=1.0, end=3.0)]
    """
    from fastdims.io.subtitles import parse_subtitles

    text, suffix = clean(read_text(path)), Path(path).suffix.lower()
    if looks_like_json(text) or suffix in (*JSON_SUFFIXES, *TABLE_SUFFIXES) or _TABLE_HEADER.match(text):
        cues = _cues_of_rows(path)
    else:
        try:
            events = parse_subtitles(text)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None
        if events is None and suffix not in _SUBTITLE_SUFFIXES:
            return _stamped_cues(text) or plain_cues(text)
        if events is None:
            cues = _stamped_cues(text)
        elif any(event.end for event in events):
            cues = _said_once(Cue(event.text, event.start / 1000, event.end / 1000) for event in events)
        else:
            cues = _said_once(Cue(event.text) for event in events)
    if not cues:
        raise InputError(f"{path}: holds no subtitles")
    return cues


def read_subtitle_stream(video: Path | str, length: int | None = None) -> list[Cue]:
    """Reads the text subtitles inside a video: an English track, else the default one, else the first.

    Args:
        video: The video file.
        length: Read only this many bytes of it.

    Returns:
        The cues, timed from its first picture, or none if it has no text track.

    Example:
        >>> read_subtitle_stream("talk.mkv")  # doctest: +SKIP
        [Cue(text='The ferry leaves at noon.', start=1.0, end=3.0)]
    """
    import av

    from fastdims.io.media import clock_origin, open_container

    def preference(stream: Any) -> tuple[bool, bool, bool]:
        flags = av.stream.Disposition
        english = (stream.language or "").startswith("en")
        return not stream.disposition & flags.forced, english, bool(stream.disposition & flags.default)

    try:
        with open_container(video, length=length) as container:
            streams = [stream for stream in container.streams.subtitles if _may_hold_text(stream)]
            if not streams:
                return []
            with open_container(video, length=length) as pictures:
                origin = clock_origin(pictures)
            return _said_once(_track_cues(container.demux(max(streams, key=preference)), origin))
    except av.FFmpegError as error:
        raise InputError(f"{video}: cannot read its subtitles ({error.strerror})") from None


def plain_cues(text: str) -> list[Cue]:
    """Makes a cue of each word, since speech recognisers often write no full stops to split by.

    Args:
        text: A transcript with no times.

    Returns:
        Cues with no times.

    Example:
        >>> [cue.text for cue in plain_cues("so we chop")]
        ['so', 'we', 'chop']
    """
    return [Cue(word) for word in text.split()]


def joined(cues: Sequence[Cue]) -> str:
    """Gives the text of a transcript.

    Args:
        cues: The transcript.

    Returns:
        Its words on one line.

    Example:
        >>> joined([Cue("Bring"), Cue("a coat.")])
        'Bring a coat.'
    """
    return " ".join(cue.text for cue in cues)


def by_segment(cues: Sequence[Cue], segments: Sequence[Segment]) -> list[str]:
    """Gives each sentence, whole, to the segment that it ends in or before.

    Args:
        cues: The transcript. If it has no times, it is spread evenly.
        segments: (start, end) in seconds, in order of time.

    Returns:
        What is said in each segment.

    Example:
        >>> by_segment([Cue("Chop.", 1, 2), Cue("Fry.", 6, 7)], [(0, 5), (5, 9)])
        ['Chop.', 'Fry.']
    """
    ends = sorted(end for _, end in segments)
    shares: list[list[Cue]] = [[] for _ in segments]
    first = 0
    for count, cue in enumerate(cues, 1):
        sentence = cues[first:count]
        if _CLOSED.search(cue.text) or len(joined(sentence)) > _LONGEST_SENTENCE or count == len(cues):
            seconds = (count - 0.5) / len(cues) * ends[-1] if cue.seconds is None else cue.seconds
            shares[min(bisect_right(ends, seconds), len(ends) - 1)] += sentence
            first = count
    return [joined(share) for share in shares]


def _said_once(captions: Iterable[Cue]) -> list[Cue]:
    """Removes markup, and the lines that rolling or highlighted captions keep on the screen."""
    cues: list[Cue] = []
    shown: list[str] = []
    shown_until = 0.0
    for caption in captions:
        lines = [_spoken_line(line) for line in _LINE_END.split(caption.text)]
        if not (lines := [line for line in lines if line]):
            shown_until = caption.end or shown_until
            continue
        pause = float("inf") if caption.start is None else caption.start - shown_until
        if new := _new_lines(shown, lines, pause):
            cues.append(caption._replace(text=" ".join(new)))
        elif lines == shown:
            cues[-1] = cues[-1]._replace(end=max(cues[-1].end or 0, caption.end or 0))
        shown, shown_until = lines, caption.end or 0
    return cues


def _spoken_line(line: str) -> str:
    return " ".join(clean(unescape(_MARKUP.sub("", line))).split())


def _new_lines(shown: list[str], lines: list[str], pause: float) -> list[str]:
    """The part of a caption that was not on the screen `pause` seconds before it."""
    is_continuous = pause <= 0.05
    for kept in range(min(len(shown), len(lines), 8), 0, -1):
        # After a pause the same words are said again, unless more lines roll up under them.
        if shown[-kept:] == lines[:kept] and (is_continuous or (kept < len(lines) and len(shown) > 1)):
            return lines[kept:]
        grows = shown[-kept:-1] == lines[: kept - 1] and lines[kept - 1].startswith(shown[-1] + " ")
        if grows and is_continuous and not _CLOSED.search(shown[-1]):  # captions that come word by word
            return [lines[kept - 1].removeprefix(shown[-1] + " "), *lines[kept:]]
    return lines


def _may_hold_text(stream: Any) -> bool:
    """FFmpeg has no codec for WebVTT as mkvmerge stores it."""
    return stream.codec_context is None or bool(stream.codec_context.codec.text_sub)


def _track_cues(packets: Iterable[Any], origin: float) -> Iterator[Cue]:
    from fastdims.io.subtitles import spoken_part

    for packet in packets:
        if packet.pts is None:
            continue
        codec = packet.stream.codec_context
        if codec is None or codec.name in ("srt", "subrip", "webvtt"):
            # These packets are the text itself, from which FFmpeg would drop anything in angle brackets.
            text = bytes(packet).decode(errors="replace")
            if codec is None and not "".join(text.replace("\ufffd", "\0").split()).isprintable():
                return
        else:
            events = (part.ass.decode(errors="replace") for part in packet.decode())
            text = "\n".join(spoken_part(event.split(",", 8)[-1]) for event in events)
        start = float(packet.pts * packet.time_base) - origin
        end = start + float((packet.duration or 0) * packet.time_base)
        yield Cue(text, round(max(start, 0.0), 3), round(max(end, 0.0), 3))


def _stamped_cues(text: str) -> list[Cue]:
    """Text with a time before its lines, as LRC and a transcript copied from YouTube have. Else nothing."""
    lines = [
        line for line in map(str.strip, text.splitlines()) if line and not _LYRICS_HEADER.fullmatch(line)
    ]
    starts: list[float] = []
    spoken: list[list[str]] = [[]]
    for line in lines:
        if stamped := _STAMPED_LINE.fullmatch(line):
            stamp, line = (group for group in stamped.groups() if group is not None)
            if starts:  # what comes before the first time goes with it
                spoken.append([])
            starts.append(clock_seconds(stamp))
        spoken[-1].append(line.replace("|", " "))
    if len(starts) < max(2, len(lines) / 4):
        return []
    cues = (
        Cue(_spoken_line(" ".join(parts)), start, max(start, end))
        for parts, (start, end) in zip(spoken, pairwise([*starts, starts[-1]]), strict=True)
    )
    return [cue for cue in cues if cue.text]


def _cues_of_rows(path: Path | str) -> list[Cue]:
    """JSON or a table of text and times, as Whisper and most speech recognisers write."""

    def is_cue(names: Collection[str]) -> bool:
        is_timed = has_times(names) or "start" in names or "timestamp" in names or "offsets" in names
        return is_timed and any(name in names for name in _TEXT_COLUMNS)

    try:
        rows = read_values(path, is_cue)
    except NoHeader:
        raise InputError(f"{path}: a transcript's table needs columns called start, end and text") from None
    cues = [cue for where, row in rows.items() for cue in _cues_of_row(row, where)]
    return [cue for cue in _in_seconds(cues) if cue.text]


def _in_seconds(cues: list[Cue]) -> list[Cue]:
    """Whisper's TSV counts whole milliseconds without saying so. No real cue lasts over 200 seconds."""
    times = [(cue.start or 0, cue.end or 0) for cue in cues]
    are_whole = all(start % 1 == end % 1 == 0 for start, end in times)
    if not are_whole or sum(end - start for start, end in times) <= 200 * len(times):
        return cues
    return [Cue(cue.text, start / 1000, end / 1000) for cue, (start, end) in zip(cues, times, strict=True)]


def _cues_of_row(value: Any, where: str) -> list[Cue]:
    row: dict[str, Any] = {"text": value} if isinstance(value, str) else fields(value, where)
    text = next((row[name] for name in _TEXT_COLUMNS if name in row), None)
    if not isinstance(text, str):
        raise InputError(f"{where}: no text; a transcript in JSON has rows with start, end and text")
    if isinstance(row.get("offsets"), dict):  # whisper.cpp
        row = {f"{name}_ms": time for name, time in row["offsets"].items()}
    elif (
        isinstance(row.get("timestamp"), list) and row["timestamp"]
    ):  # transformers; the last end may be null
        row = {"start": row["timestamp"][0], "end": row["timestamp"][-1] or row["timestamp"][0]}
    if has_times(row):
        return [Cue(_spoken_line(text), *segment_of(row, where))]
    if "start" in row:
        start, _ = segment_of([row["start"]] * 2, where)
        _, duration = segment_of([0, row.get("duration") or 0], where)
        return [Cue(_spoken_line(text), start, start + duration)]
    return plain_cues(_spoken_line(text))
