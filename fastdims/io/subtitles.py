"""The formats of subtitle files, each as pysubs2 events. `transcripts.read_transcript` calls this."""

import io
import re
from collections.abc import Iterator, Sequence
from xml.etree import ElementTree

from pysubs2 import SSAEvent, SSAFile
from pysubs2.exceptions import Pysubs2Error
from pysubs2.formats.microdvd import MicroDVDFormat
from pysubs2.formats.subrip import SubripFormat
from pysubs2.formats.substation import EVENT_FIELDS
from pysubs2.formats.ttml import TTMLFormat

from fastdims.errors import InputError
from fastdims.io.segments import clock_seconds

_CLOCK = r"(?:\d{1,4}:)?\d{1,3}:\d{1,2}(?:[.,]\d{1,6})?"
_LONG_CLOCK = r"\d{1,2}:\d\d:\d\d\.\d{2,3}"
_TIMING = re.compile(
    rf"\[({_CLOCK}) *-+> *({_CLOCK})\] *(?P<text>.*)"  # Whisper's console
    rf"|({_CLOCK}) *[-–—]+ ?> *({_CLOCK})(?:\s.*)?"  # SubRip and WebVTT
    rf"|({_LONG_CLOCK}),({_LONG_CLOCK})"  # SBV and SubViewer
)
_MEANT_AS_TIMING = re.compile(r"\[?-?\d+[:.,][^\s-]* *-+>|\d+:\d\d:[\w.]+,\d+:\d\d:[\w.]+$")
_WEBVTT_NOT_CUE = re.compile(r"(?<=\n\n)(?:NOTE|STYLE|REGION)(?=\s)(?:(?!.*-->).*\n)(?:(?!.*-->).+\n)*")
_ASS_OVERRIDE = re.compile(r"(\{[^{}]*\})")
_ASS_DRAWING_MODE = re.compile(r"\\p(\d+)")
_REFUSED = {
    "Scenarist (SCC) captions": r"Scenarist_SCC",
    "MacCaption (MCC) captions": r"File Format=MacCaption",
    "Spruce STL subtitles": r"(?:\$\w+ *=|//).*\n(?:.*\n){0,50}?\d\d:\d\d:\d\d:\d\d\s*,",
    "VobSub subtitles, which are pictures": r"# VobSub",
    "a playlist": r"#EXTM3U",
    "a web page": r"(?i:<!doctype html|<html)",
    "XML, but not TTML": r"<\?xml|<(?:transcript|timedtext|window|USFSubtitles)\b",
}


def parse_subtitles(text: str) -> list[SSAEvent] | None:
    """Parses SubRip, WebVTT, ASS, SSA, TTML, SAMI, SBV, MPL2 or MicroDVD.

    Args:
        text: All of a file, cleaned. Damaged subtitles and other markup raise `InputError`.

    Returns:
        The events, or None if the text is not subtitles. An event's text is SubRip's: it may hold tags and
        entities, and `\\N` ends a line. If every event ends at 0, their times are not known.

    Example:
        >>> [(event.start, event.text) for event in parse_subtitles("[10][30]Hello")]
        [(1000, 'Hello')]
    """
    try:
        if re.search(r"^\[(Script Info|Events)\]", text, re.MULTILINE | re.IGNORECASE):
            return _substation_events(text)
        if text.startswith("<") and re.search(r"<(\w+:)?tt[\s>]", text):
            return _ttml_events(text)
        if text.startswith("<") and re.search(r"<sami\b", text, re.IGNORECASE):
            return _without_overrides(SSAFile.from_string(_one_sami_language(text), "sami").events)
        if re.match(r"\[\d+\]\[\d+\]", text):
            return SSAFile.from_string(text, "mpl2").events
        if re.match(r"\{ *\d+ *\} *\{ *\d+ *\}", text):
            return _microdvd_events(text)
    except InputError:
        raise
    except (Pysubs2Error, ElementTree.ParseError, ValueError, KeyError, NotImplementedError) as error:
        raise InputError(f"its subtitles are damaged ({error!s:.100})") from None
    for name, start in _REFUSED.items():
        if re.match(start, text):
            raise InputError(f"it is {name}; convert it to SRT or WebVTT")
    if text.startswith("WEBVTT") or any(_TIMING.fullmatch(line.strip()) for line in text.splitlines()):
        return _timed_block_events(text)
    return None


def spoken_part(ass_text: str) -> str:
    """Removes the styles, comments and vector drawings from the text of an ASS event.

    Args:
        ass_text: The event's Text field.

    Returns:
        Its words, with `\\N` at each line end.

    Example:
        >>> spoken_part("{a comment}Hello")
        'Hello'
    """
    spoken, is_drawing = [], False
    for part in _ASS_OVERRIDE.split(ass_text):
        if _ASS_OVERRIDE.fullmatch(part):
            for scale in _ASS_DRAWING_MODE.findall(part):
                is_drawing = int(scale) > 0
        elif not is_drawing:
            spoken.append(part)
    return "".join(spoken).replace(r"\h", " ").replace(r"\n", r"\N")


class _Blocks(SubripFormat):
    """SubRip with its times in milliseconds, so that no time in a cue's own text can start another."""

    TIMESTAMP = re.compile(r"\0(\d+)")

    @staticmethod
    def timestamp_to_ms(groups: Sequence[str]) -> int:
        return int("".join(groups))


def _timed_block_events(text: str) -> list[SSAEvent]:
    """Rewrites the formats that put text under a line of times as the strict SubRip that pysubs2 reads."""
    is_webvtt = text.startswith("WEBVTT")
    if is_webvtt:
        text = _WEBVTT_NOT_CUE.sub(lambda block: "\n" * block[0].count("\n"), text + "\n")
    lines = [line.strip() for line in text.split("\n")]
    strict: list[str] = []
    is_numbered: bool | None = None
    for index, line in enumerate(lines):
        if timing := _TIMING.fullmatch(line):
            follows_number = bool(strict) and strict[-1].isdecimal()
            is_numbered = follows_number if is_numbered is None else is_numbered
            follows_line = index > 1 and lines[index - 1] and not _TIMING.fullmatch(lines[index - 1])
            follows_name = follows_line and not lines[index - 2] and (is_webvtt or follows_number)
            if follows_name or (follows_number and is_numbered):
                strict.pop()
            start, end, *_ = (clock for clock in timing.groups() if clock)
            strict += ["", "0", f"\0{clock_seconds(start) * 1000:.0f} \0{clock_seconds(end) * 1000:.0f}"]
            strict += filter(None, [timing["text"]])
        elif _MEANT_AS_TIMING.match(line):
            raise InputError(f"line {index + 1} does not give two valid times: {line!r:.60}")
        elif line:
            strict.append(line.replace("[br]", r"\N"))
    subtitles = SSAFile()
    # The last cue is followed by a number too, or pysubs2 would take its own last line for one.
    _Blocks.from_file(subtitles, io.StringIO("\n".join([*strict, "", "0"])), "srt", keep_html_tags=True)
    return subtitles.events


def _substation_events(text: str) -> list[SSAEvent]:
    """pysubs2 expects the usual ten fields, whatever the file's own Format line says."""
    usual = order = EVENT_FIELDS["ass"]
    dialogue = []
    for line in text.split("\n"):
        kind, _, values = line.strip().partition(":")
        if kind == "Format" and "text" in values.lower():
            order = [name.strip().lower() for name in values.split(",")]
        elif kind == "Dialogue":
            given = dict(zip(order, values.split(",", len(order) - 1), strict=False))
            if "text" not in given:
                raise InputError(f"a Dialogue line has too few fields: {line!r:.60}")
            kept = (given[name] if name in ("start", "end", "text") else "0" for name in usual)
            dialogue.append("Dialogue: " + ",".join(kept))
    events = SSAFile.from_string("\n".join(dialogue), "ass").events
    return sorted(_without_overrides(events), key=lambda event: event.start)


def _microdvd_events(text: str) -> list[SSAEvent]:
    """It counts frames, so its times are known only if its first line states the frame rate."""
    stated = re.match(r"\{[01]\}\{[01]\}(\d+(?:\.\d+)?)(?:\n|$)", text)
    rate = float(stated[1]) if stated else 25
    cues = io.StringIO(text[stated.end() :] if stated else text)
    MicroDVDFormat.from_file(subtitles := SSAFile(), cues, "microdvd", fps=rate)
    events = subtitles.events
    return _without_overrides(events if stated else [SSAEvent(0, 0, event.text) for event in events])


def _without_overrides(events: list[SSAEvent]) -> list[SSAEvent]:
    return [SSAEvent(start=event.start, end=event.end, text=spoken_part(event.text)) for event in events]


def _one_sami_language(text: str) -> str:
    """SAMI holds each language in paragraphs of its own class. English is kept, or else the first."""
    paragraph = re.compile(r"<p\s[^<>]*class=[\"']?([\w-]+).*?(?=<p\s|</?sync|</body|\Z)", re.I | re.DOTALL)
    classes = [name.lower() for name in paragraph.findall(text)]
    kept = next((name for name in classes if name.startswith("en")), classes[0] if classes else "")
    return paragraph.sub(lambda found: found[0] if found[1].lower() == kept else "", text)


def _ttml_events(text: str) -> list[SSAEvent]:
    """pysubs2's own reader passes over nested divisions, and knows no `dur`, frames, ticks or DFXP."""
    root = ElementTree.fromstring(text)
    parameters = {_local_name(name): value for name, value in root.attrib.items()}
    numerator, denominator = map(int, re.findall(r"\d+", parameters.get("frameRateMultiplier", "1 1")))
    frame_rate = float(parameters.get("frameRate", 30)) * numerator / denominator
    rates = {"f": frame_rate, "t": float(parameters.get("tickRate", 1))}

    def milliseconds(time: str) -> int:
        if counted := re.fullmatch(r"([\d.]+)([ft]?)", time):
            return round(1000 * float(counted[1]) / rates.get(counted[2], 1))
        if with_frames := re.fullmatch(r"(\d+:\d\d:\d\d):([\d.]+)", time):
            return milliseconds(with_frames[1]) + milliseconds(with_frames[2] + "f")
        return TTMLFormat.timestamp_to_ms(time)

    def events(element: ElementTree.Element, origin: int, end: int | None) -> Iterator[SSAEvent]:
        start = origin + milliseconds(element.get("begin") or "0s")
        if element.get("end"):
            end = origin + milliseconds(element.attrib["end"])
        elif element.get("dur"):
            end = start + milliseconds(element.attrib["dur"])
        if _local_name(element.tag) == "p":
            yield SSAEvent(start=start, end=end or start, text=_ttml_text(element))
        elif _local_name(element.tag) in ("tt", "body", "div"):
            for child in element:
                yield from events(child, start, end)

    try:
        return list(events(root, 0, None))
    except (RecursionError, ZeroDivisionError) as error:
        raise ValueError(error) from None


def _ttml_text(element: ElementTree.Element) -> str:
    parts = [element.text or ""]
    for child in element:
        name = _local_name(child.tag)
        parts += [r"\N" if name == "br" else _ttml_text(child) if name == "span" else "", child.tail or ""]
    return "".join(parts).replace("\n", " ")


def _local_name(name: str) -> str:
    return name.rpartition("}")[2]
