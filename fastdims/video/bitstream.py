"""What a packet's headers say: whether it shows a frame, and what it leaves in force for later packets."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from fastdims.video.picture import Orientation

_START_CODE = b"\0\0\1"
_H264_IDR = 5
_ORIENTATION_MESSAGE = 47  # H.264 and H.265, annex D
# Everything before the first group or picture is the sequence's header.
_MPEG_PICTURE = re.compile(rb"\x00\x00\x01[\x00\xb8]")
_MPEG4_PICTURE = re.compile(rb"\x00\x00\x01[\xb3\xb6]")
_MPEG_SEQUENCE = re.compile(rb"\x00\x00\x01\xb3")
_MPEG4_SEQUENCE = re.compile(rb"\x00\x00\x01[\x20-\x2f]")
_NEXT_START_CODE = re.compile(_START_CODE)


class Header(NamedTuple):
    """A parameter set or sequence header, framed as in the stream."""

    packet: int
    data: bytes
    is_parent: bool  # other headers are parsed in its light, so even a replaced one matters
    replaces_all: bool = False


@dataclass
class History:
    """What packets left in force for those after them. A seek would miss it."""

    headers: list[Header] = field(default_factory=list)
    orientations: list[tuple[int, Orientation]] = field(default_factory=list)  # from that packet on
    opens_with_idr: bool = False  # H.264's first picture, so none that follows refers to anything earlier

    @property
    def headers_change(self) -> bool:
        """Whether any header comes after the first packet."""
        return bool(self.headers) and self.headers[-1].packet > 0

    def headers_until(self, packet: int) -> bytes:
        """The headers that bring a new decoder to the state that it would have at this packet."""
        sent = [header for header in self.headers if header.packet <= packet]
        if sent and sent[-1].replaces_all:
            return sent[-1].data
        latest = {header.data: header for header in sent}
        return b"".join(h.data for h in sent if h.is_parent or latest[h.data] is h)


class Parser:
    """Reads a stream's packets in order. This one is for codecs whose packets each show a frame."""

    def __init__(self) -> None:
        self.history = History()
        self._latest: list[bytes] = []

    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        """Also adds the packet's headers to `history`."""
        return True

    def _record(self, headers: list[Header]) -> None:
        if (data := [header.data for header in headers]) != self._latest:
            self.history.headers += headers
            self._latest = data


class _Vp8(Parser):
    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        return bool(packet[0] & 0x10)  # RFC 6386, 9.1


class _Vp9(Parser):
    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        return _vp9_frame_is_shown(packet[0]) or any(map(_vp9_frame_is_shown, _vp9_first_bytes(packet)))


def _vp9_frame_is_shown(first_byte: int) -> bool:
    """By `show_existing_frame` or `show_frame` (VP9, 6.2). Profile 3 has one more bit before them."""
    return bool(first_byte & (0b0101 if first_byte & 0x30 == 0x30 else 0b1010))


def _vp9_first_bytes(packet: memoryview) -> Iterator[int]:
    """Of each frame of a superframe (VP9, annex B)."""
    marker = packet[-1]
    width, count = (marker >> 3 & 3) + 1, (marker & 7) + 1
    index = packet[-2 - width * count : -1]
    if marker >> 5 == 0b110 and len(index) and index[0] == marker:
        offset = 0
        for entry in range(1, len(index), width):
            yield from packet[offset : offset + 1]
            offset += int.from_bytes(index[entry : entry + width], "little")


class _Av1(Parser):
    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        if keyframe:  # always shown; and a still picture's header is laid out otherwise
            return True
        offset, end = 0, len(packet)
        while offset + 2 < end:  # AV1, 5.3
            header = packet[offset]
            offset += 2 if header & 4 else 1
            size, shift, more = 0, 0, header & 2
            while more and offset < end:
                size |= (packet[offset] & 0x7F) << shift
                more, offset, shift = packet[offset] & 0x80, offset + 1, shift + 7
            # A frame or its header, with `show_existing_frame` or `show_frame`
            if not header & 2 or (header >> 3 in (3, 6) and offset < end and packet[offset] & 0x90):
                return True
            offset += size
        return False


class _Mpeg(Parser):
    def __init__(self, sequence: re.Pattern[bytes], picture: re.Pattern[bytes]) -> None:
        super().__init__()
        self._sequence, self._picture = sequence, picture

    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        picture = self._picture.search(packet) if keyframe else None
        if picture and self._sequence.search(packet, 0, picture.start()):
            self._record(
                [Header(number, bytes(packet[: picture.start()]), is_parent=False, replaces_all=True)]
            )
        return True


@dataclass(frozen=True, kw_only=True)
class _NalSyntax:
    kinds: list[int]  # the unit's type, for each value of its first byte
    slices: range
    parents: tuple[int, ...]  # video and sequence parameter sets
    picture_parameters: int
    messages: int  # SEI
    header_size: int
    length_size_offset: int  # in the MP4 configuration record

    @cached_property
    def is_slice(self) -> list[bool]:
        return [kind in self.slices for kind in self.kinds]

    @cached_property
    def slice_or_parameters(self) -> re.Pattern[bytes]:
        """Most packets have no parameter sets, and one search finds their slice."""
        notable = (*self.slices, *self.parents, self.picture_parameters)
        first_bytes = bytes(byte for byte, kind in enumerate(self.kinds) if kind in notable)
        return re.compile(_START_CODE + b"[" + re.escape(first_bytes) + b"]")


_H264 = _NalSyntax(
    kinds=[byte & 31 for byte in range(256)],
    slices=range(1, 6),
    parents=(7,),
    picture_parameters=8,
    messages=6,
    header_size=1,
    length_size_offset=4,
)
_HEVC = _NalSyntax(
    kinds=[byte >> 1 & 63 for byte in range(256)],
    slices=range(32),
    parents=(32, 33),
    picture_parameters=34,
    messages=39,
    header_size=2,
    length_size_offset=21,
)


class NalParser(Parser):
    """For H.264 and HEVC, whose units have either start codes or lengths before them."""

    def __init__(self, codec: str, extradata: bytes) -> None:
        super().__init__()
        self._syntax = syntax = _H264 if codec == "h264" else _HEVC
        self._is_slice = syntax.is_slice
        has_record = len(extradata) > syntax.length_size_offset and not extradata.startswith(
            (b"\0\0\0", _START_CODE)
        )
        self._length_size = (extradata[syntax.length_size_offset] & 3) + 1 if has_record else 0

    def shows_frame(self, number: int, packet: memoryview, keyframe: bool) -> bool:
        """Also adds the packet's parameter sets and orientation to `history`."""
        if not keyframe and self._begins_with_slice(packet):
            return True
        syntax, headers, has_slice, parsed = self._syntax, [], False, 0
        for unit in self._units_to_first_slice(packet):
            kind = syntax.kinds[unit[0]]
            has_slice, parsed = kind in syntax.slices, parsed + len(unit)
            if number == 0 and syntax is _H264 and kind == _H264_IDR:
                self.history.opens_with_idr = True
            elif kind in syntax.parents or kind == syntax.picture_parameters:
                prefix = len(unit).to_bytes(self._length_size) if self._length_size else _START_CODE
                headers.append(Header(number, prefix + bytes(unit), is_parent=kind in syntax.parents))
            elif kind == syntax.messages and keyframe:
                stated = _stated_orientation(bytes(unit[syntax.header_size :]))
                if stated is not None:
                    self.history.orientations.append((number, stated))
        if headers:
            self._record(headers)
        return has_slice or parsed < len(packet) // 2 - 8  # what cannot be parsed is left to the decoder

    def temporal_layer(self, packet: memoryview) -> int:
        """The TemporalId of an HEVC picture (H.265, 7.3.1.2)."""
        for unit in self._units_to_first_slice(packet):
            if self._is_slice[unit[0]] and len(unit) > 1:
                return (unit[1] & 7) - 1
        return 0

    def _begins_with_slice(self, packet: memoryview) -> bool:
        if self._length_size:
            return len(packet) > self._length_size and self._is_slice[packet[self._length_size]]
        match = self._syntax.slice_or_parameters.search(packet)
        return match is not None and self._is_slice[packet[match.end() - 1]]

    def _units_to_first_slice(self, packet: memoryview) -> Iterator[memoryview]:
        """The slice may come with all that follows it, so that its end need not be found."""
        for start, stop in self._by_length(packet) if self._length_size else self._by_start_code(packet):
            if stop > start:
                yield packet[start:stop]
                if self._is_slice[packet[start]]:
                    return

    def _by_length(self, packet: memoryview) -> Iterator[tuple[int, int]]:
        offset = 0
        while (start := offset + self._length_size) < len(packet):
            offset = start + int.from_bytes(packet[offset:start])
            if offset <= len(packet) or self._is_slice[packet[start]]:
                yield start, offset

    def _by_start_code(self, packet: memoryview) -> Iterator[tuple[int, int]]:
        code = _NEXT_START_CODE.search(packet)
        while code and (start := code.end()) < len(packet):
            code = None if self._is_slice[packet[start]] else _NEXT_START_CODE.search(packet, start)
            stop = code.start() if code else len(packet)
            yield (
                start,
                stop - 1 if code and not packet[stop - 1] else stop,
            )  # a start code may have four bytes


def _stated_orientation(messages: bytes) -> Orientation | None:
    """From the display orientation message, if an SEI unit has one."""
    messages, offset = messages.replace(b"\0\0\3", b"\0\0"), 0
    while offset + 2 < len(messages):
        kind, offset = _sei_number(messages, offset)
        size, offset = _sei_number(messages, offset)
        if kind == _ORIENTATION_MESSAGE:
            bits = int.from_bytes(messages[offset : offset + 3].ljust(3, b"\0"))
            cancelled, flip_x, flip_y = (bool(bits >> shift & 1) for shift in (23, 22, 21))
            quarter_turns = round((bits >> 5 & 0xFFFF) / 2**14)
            return Orientation() if cancelled else Orientation(False, flip_y, flip_x).turned(quarter_turns)
        offset += size
    return None


def _sei_number(data: bytes, offset: int) -> tuple[int, int]:
    """A number that is the sum of its bytes, all but the last of which are 255; and the offset after it."""
    stop = offset
    while data[stop : stop + 1] == b"\xff":
        stop += 1
    return sum(data[offset : stop + 1]), stop + 1


def parser_for(codec: str, extradata: bytes) -> Parser:
    """A new parser for a stream, by FFmpeg's canonical name of its codec."""
    if codec in ("h264", "hevc"):
        return NalParser(codec, extradata)
    if codec in ("mpeg1video", "mpeg2video"):
        return _Mpeg(_MPEG_SEQUENCE, _MPEG_PICTURE)
    if codec == "mpeg4":
        return _Mpeg(_MPEG4_SEQUENCE, _MPEG4_PICTURE)
    return {"vp8": _Vp8, "vp9": _Vp9, "av1": _Av1}.get(codec, Parser)()
