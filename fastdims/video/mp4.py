"""What FFmpeg reads from an MP4's boxes and does not hand on."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np


class Box(NamedTuple):
    """A box's name, and the offsets of its contents in the file."""

    name: bytes
    start: int
    stop: int


def _boxes(file: BinaryIO, start: int, stop: int) -> Iterator[Box]:
    """The boxes that begin between two offsets. The last may claim to reach past `stop`."""
    while start + 8 <= stop:
        file.seek(start)
        size, name, long_size = struct.unpack(">I4sQ", file.read(16).ljust(16, b"\0"))
        header, size = (16, long_size) if size == 1 else (8, size or stop - start)
        if size < header:
            return
        yield Box(name, start + header, start + size)
        start += size


def cut_box(file: BinaryIO, size: int) -> int | None:
    """The offset of the box within which a file of this size ends, if it ends within one."""
    offset = 0
    for box in _boxes(file, 0, size):
        if box.stop > size:  # phones append trailers that are no boxes
            return offset if box.name in (b"mdat", b"moof", b"moov") else None
        offset = box.stop
    return offset if 0 < size - offset < 8 else None


def _find(file: BinaryIO, parent: Box, name: bytes, *deeper: bytes) -> Iterator[Box]:
    for box in _boxes(file, parent.start, parent.stop):
        if box.name == name:
            box = box._replace(stop=min(box.stop, parent.stop))
            yield from _find(file, box, *deeper) if deeper else [box]


def display_offsets(path: Path, track: int, samples: int) -> np.ndarray | None:
    """Each sample's display time less its decode time.

    None unless the header lists just these samples, with one description for all of them.
    """
    with path.open("rb") as file:
        movie = next(_find(file, Box(b"", 0, path.stat().st_size), b"moov"), None)
        parts = list(_boxes(file, movie.start, movie.stop)) if movie else []
        tracks = [box for box in parts if box.name == b"trak"]
        if track >= len(tracks) or any(box.name == b"mvex" for box in parts):  # mvex: fragments follow
            return None
        parent = next(_find(file, tracks[track], b"mdia", b"minf", b"stbl"), None)
        tables = {box.name: box for box in _boxes(file, parent.start, parent.stop)} if parent else {}
        if not parent or b"stsd" not in tables:
            return None
        file.seek(tables[b"stsd"].start + 4)
        if int.from_bytes(file.read(4)) != 1:
            return None
        table = tables.get(b"ctts")
        if table is None:
            return np.zeros(samples, dtype=np.int64)
        file.seek(table.start + 8)
        entries = file.read(max(min(table.stop, parent.stop) - table.start - 8, 0) // 8 * 8)
    counts, offsets = np.frombuffer(entries, ">i4").reshape(-1, 2).T
    return np.repeat(offsets, counts) if (counts >= 0).all() and counts.sum() == samples else None
