"""List a video's packets without decoding them."""

from array import array
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter

import av
import numpy as np
from av.container import InputContainer

from fastdims.video.container import Source, demux, format_of
from fastdims.video.headers import declared_size, mp4_display_offsets

UNKNOWN = -(2**63)
_KEYFRAME, _DISCARD = 1, 2  # as in FFmpeg's index entries
_NEW_PARAMETERS = 4
_TRANSPORT_PACKET_SIZES = (188, 192, 204)
# These store no display times, and FFmpeg's guesses are often wrong.
_UNTIMED_FORMATS = ("avi", "asf", "h264", "hevc", "m4v", "mpegvideo")


@dataclass(frozen=True)
class Packets:
    """Every array has an entry for each packet, in decode order. A packet's number is its place there."""

    source: Source
    format: str
    codec: str
    positions: np.ndarray  # in the file, or UNKNOWN
    sizes: np.ndarray
    stamps: np.ndarray  # display times if stored, else decode times, else UNKNOWN
    decode_stamps: np.ndarray
    keyframes: np.ndarray  # bool
    shown: np.ndarray  # bool: not cut by an edit list, nor a mere reference for others
    seekable: bool  # decoding can begin elsewhere than at the start
    interlaced: bool
    pixels: int  # to a frame, by the header; 0 if it does not say
    time_base: float
    rate: float
    duration: float  # 0 unless the header's can be trusted

    def __len__(self) -> int:
        return len(self.sizes)


def list_packets(source: Source) -> Packets:
    if declared_size(source.path) > source.size:
        raise source.error("the file is truncated")
    container, stream = source.open()
    with container:
        kind, codec = format_of(container), stream.codec_context
        try:
            table = _read_mp4_table(source, container, stream) if kind == "mov" else None
            positions, sizes, stamps, decode_stamps, flags = (
                _scan(source, container, stream) if table is None else table
            )
        except av.FFmpegError as error:
            raise source.error("the file is truncated or damaged") from error
        if not len(sizes):
            raise source.error("its video stream has no frames")
        if kind == "mpegts" and _ends_in_a_packet(source.size, positions.max()):
            raise source.error("the file is truncated")
        time_base = float(stream.time_base or 0)
        return Packets(
            source,
            kind,
            codec.name,
            positions,
            sizes,
            stamps,
            decode_stamps,
            keyframes=flags & _KEYFRAME != 0,
            shown=flags & _DISCARD == 0,
            seekable=(np.diff(positions[positions >= 0]) >= 0).all() and not (flags & _NEW_PARAMETERS).any(),
            interlaced=codec.field_order > 1,
            pixels=codec.height * codec.width,
            time_base=time_base,
            rate=float(stream.guessed_rate or 25),
            duration=(stream.duration or 0) * time_base if kind == "mov" else 0,
        )


def _ends_in_a_packet(size: int, last_position: int) -> bool:
    return all(size % unit and (size - last_position) % unit for unit in _TRANSPORT_PACKET_SIZES)


def _read_mp4_table(source: Source, container: InputContainer, stream: av.VideoStream) -> np.ndarray | None:
    """The same as `_scan`, from the header alone: time does not grow with the file's size."""
    fields = map(attrgetter("pos", "size", "timestamp", "flags"), stream.index_entries)
    positions, sizes, decode_stamps, flags = (
        np.fromiter(chain.from_iterable(fields), np.int64).reshape(-1, 4).T
    )
    if (positions + sizes > source.size).any():
        raise source.error("the file is truncated")
    # An edit list can drop and repeat samples.
    if not 0 < len(sizes) == stream.frames or not sizes.all() or (np.diff(positions) <= 0).any():
        return None
    offsets = mp4_display_offsets(source.path, stream.index, len(sizes))
    if offsets is None or stream.codec_context.name == "vp8":
        return None
    first = next(demux(container, stream), None)
    if first is None or first.pts is None:
        raise source.error("the file is damaged")
    stamps = decode_stamps + offsets
    return np.stack(
        [positions, sizes, stamps + (first.pts - stamps[0]), decode_stamps, flags & (_KEYFRAME | _DISCARD)]
    )


def _scan(source: Source, container: InputContainer, stream: av.VideoStream) -> np.ndarray:
    """Rows of positions, sizes, stamps, decode stamps and flags, from reading the whole file."""
    kind, codec = format_of(container), stream.codec_context
    timed, is_vp8, extradata = kind not in _UNTIMED_FORMATS, codec.name == "vp8", codec.extradata
    entries, packet = array("q"), None
    for packet in demux(container, stream):
        flags = _KEYFRAME * packet.is_keyframe
        if packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10):  # VP8's show_frame bit
            flags |= _DISCARD
        if kind == "flv" and bytes(packet.get_sidedata("new_extradata")) not in (b"", extradata):
            flags |= _NEW_PARAMETERS  # sent once: a seek would miss them
        row = packet.pos, packet.size, packet.pts if timed else packet.dts, packet.dts, flags
        entries.extend([UNKNOWN if value is None else value for value in row])
    if packet is not None and packet.is_corrupt:
        raise source.error("the file is truncated")
    return np.array(entries).reshape(-1, 5).T.copy()
