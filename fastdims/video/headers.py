"""The few facts that FFmpeg reads from a file's headers and does not hand on."""

import os
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import numpy as np

Span = tuple[int, int]
_ASF_HEADER, _ASF_PROPERTIES = b"\x30\x26\xb2\x75", b"\xa1\xdc\xab\x8c"  # how their GUIDs begin
_HEVC_SLICE = re.compile(rb"\x00\x00\x01[\x00-\x3f](.)", re.DOTALL)


def _boxes(file: BinaryIO, span: Span, *path: bytes) -> Iterator[Span]:
    """The contents of the MP4 boxes at `path` within `span`."""
    position, end = span
    while position + 8 <= end:
        file.seek(position)
        size, name, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        header, size = (16, long_size) if size == 1 else (8, size or end - position)
        if size < header:
            return
        if name == path[0]:
            contents = position + header, min(position + size, end)
            yield from _boxes(file, contents, *path[1:]) if path[1:] else [contents]
        position += size


def mp4_display_offsets(path: Path, track: int, samples: int) -> np.ndarray | None:
    """Each sample's display time less its decode time; None unless the header lists just these samples."""
    with path.open("rb") as file:
        movie = next(_boxes(file, (0, path.stat().st_size), b"moov"), (0, 0))
        tracks = list(_boxes(file, movie, b"trak"))
        if track >= len(tracks) or any(_boxes(file, movie, b"mvex")):  # mvex: fragments follow
            return None
        table = next(_boxes(file, tracks[track], b"mdia", b"minf", b"stbl", b"ctts"), None)
        if table is None:
            return np.zeros(samples, dtype=np.int64)
        file.seek(table[0] + 8)
        entries = file.read(max(table[1] - table[0] - 8, 0) // 8 * 8)
    counts, offsets = np.frombuffer(entries, ">i4").reshape(-1, 2).T
    return np.repeat(offsets, counts) if (counts >= 0).all() and counts.sum() == samples else None


def declared_size(path: Path) -> float:
    """The least size in bytes that a Matroska, AVI, FLV, ASF or GIF file should have, or 0."""
    with path.open("rb") as file:
        head = file.read(1024)
        if head.startswith(b"GIF8"):  # it ends with a trailer
            size = file.seek(-1, os.SEEK_END) + 1
            return size if file.read() in (b";", b"\0") else size + 1
    if head.startswith(_ASF_HEADER):
        return int.from_bytes(head.partition(_ASF_PROPERTIES)[2][36:44], "little")
    if head.startswith(b"RIFF"):
        size = int.from_bytes(head[4:8], "little")
        return size if size < 2**32 - 1 else 0
    if head.startswith(b"FLV"):
        number = head.partition(b"\x08filesize\x00")[2][:8]
        return struct.unpack(">d", number)[0] if len(number) == 8 else 0
    before, segment, rest = head.partition(b"\x18\x53\x80\x67")
    if not head.startswith(b"\x1a\x45\xdf\xa3") or not rest or not rest[0]:
        return 0
    length = 9 - rest[0].bit_length()
    unknown = 2 ** (7 * length) - 1  # what a live recording writes
    size = int.from_bytes(rest[:length]) & unknown
    return 0 if size == unknown else len(before) + len(segment) + length + size


def hevc_temporal_layer(packet: memoryview, extradata: bytes) -> int:
    """The TemporalId of the picture in a packet (H.265, 7.3.1.2)."""
    if len(extradata) < 23 or extradata[:3] in (b"\0\0\0", b"\0\0\1"):
        match = _HEVC_SLICE.search(packet)
        return (match[1][0] & 7) - 1 if match else 0
    prefix, position = (extradata[21] & 3) + 1, 0
    while position + prefix + 2 <= len(packet):
        if packet[position + prefix] < 0x40:
            return (packet[position + prefix + 1] & 7) - 1
        position += prefix + int.from_bytes(packet[position : position + prefix])
    return 0
