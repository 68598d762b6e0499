"""List a video's packets without decoding them."""

from array import array
from dataclasses import dataclass, replace
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

import av
import numpy as np
from av.container import InputContainer

from fastdims.video.bitstream import History, NalParser, Parser, parser_for
from fastdims.video.container import Source, demux, format_of
from fastdims.video.endings import Ending, LastPacket, inspect_ending
from fastdims.video.mp4 import display_offsets

UNKNOWN = -(2**63)
REORDERING_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4", "vc1", "wmv3")
BROADCAST_FORMATS = ("mpegts", "mpeg")
MAX_GAP = 10.0  # seconds; a longer gap in a broadcast stream is a jump of its clock
_KEYFRAME, _DISCARD = 1, 2  # as in FFmpeg's index entries
_NO_FRAME, _HALF_FRAME = 4, 8
# These store no display times, and FFmpeg's guesses are often wrong.
_UNTIMED_FORMATS = ("avi", "asf", "h264", "hevc", "m4v", "mpegvideo")
# These can bring the decoder new parameters or a palette beside a packet.
_SIDE_DATA_FORMATS = ("mov", "flv", "avi")
_MIN_SLICE_PACKET = 9  # bytes; a smaller packet may hold only a delimiter
_HEAD_BYTES = 2048  # of a keyframe: enough for the units before its slices


@dataclass(frozen=True)
class Packets:
    """Every array has an entry for each packet, in decode order. A packet's number is its index there."""

    source: Source
    format: str
    codec: str
    positions: np.ndarray  # in the file, or UNKNOWN
    sizes: np.ndarray
    stamps: np.ndarray  # display times if stored, else decode times, else UNKNOWN
    decode_stamps: np.ndarray
    keyframes: np.ndarray  # bool
    shown: np.ndarray  # bool: not cut by an edit list, nor a mere reference for others
    frameless: np.ndarray  # bool: by its own headers it gives no frame
    history: History
    side_data: list[tuple[int, av.packet.PacketSideData]]  # in force from that packet on
    ending: Ending
    seekable: bool  # decoding can begin elsewhere than at the start
    interlaced: bool
    has_lone_fields: bool  # some packets hold half a frame
    pixels: int  # to a frame, by the header; 0 if it does not say
    time_base: float
    rate: float
    duration: float  # 0 unless the header's can be trusted

    def __len__(self) -> int:
        return len(self.sizes)

    @property
    def timed(self) -> bool:
        """Whether every packet has a display time."""
        return self.format not in _UNTIMED_FORMATS and bool((self.stamps != UNKNOWN).all())

    @property
    def clock_jumps(self) -> list[int]:
        """The packets at which a broadcast stream's clock jumps, as where recordings were joined."""
        if self.format not in BROADCAST_FORMATS:
            return []
        stamped = np.flatnonzero(self.decode_stamps != UNKNOWN)
        steps = np.diff(self.decode_stamps[stamped]) * self.time_base
        return stamped[1:][(steps < 0) | (steps >= MAX_GAP)].tolist()

    def without_last(self) -> "Packets":
        """For a file that ends within its last packet."""
        columns = ("positions", "sizes", "stamps", "decode_stamps", "keyframes", "shown", "frameless")
        shorter = {name: getattr(self, name)[:-1] for name in columns}
        return replace(self, **shorter, ending=Ending(early=True, last_packet_whole=True))


class _Table(NamedTuple):
    rows: np.ndarray  # [5, N]: positions, sizes, stamps, decode stamps and flags
    history: History
    side_data: list[tuple[int, av.packet.PacketSideData]]
    cut_short: bool


def list_packets(source: Source) -> Packets:
    """All whole packets of the source's video stream."""
    container, stream = source.open()
    with container:
        container_format, codec = format_of(container), stream.codec_context
        table = _read_mp4_table(source, container, stream) if container_format == "mov" else None
        table = table or _scan(container, stream)
        positions, sizes, stamps, decode_stamps, flags = table.rows
        if not len(sizes):
            raise source.error("its video stream has no whole frame: the file is truncated or empty")
        ending = inspect_ending(
            source, container_format, LastPacket(int(positions.max()), int(sizes[-1]), stream.id)
        )
        if table.cut_short:
            ending = ending._replace(early=True)
        time_base = float(stream.time_base or 0)
        trusts_duration = container_format == "mov" and not ending.early
        in_file_order = bool((np.diff(positions[positions >= 0]) >= 0).all())
        return Packets(
            source=source,
            format=container_format,
            codec=codec.name,
            positions=positions,
            sizes=sizes,
            stamps=stamps,
            decode_stamps=decode_stamps,
            keyframes=flags & _KEYFRAME != 0,
            shown=flags & (_DISCARD | _NO_FRAME) == 0,
            frameless=flags & _NO_FRAME != 0,
            history=table.history,
            side_data=table.side_data,
            ending=ending,
            # Headers that change both within packets and beside them cannot be replayed in their order.
            seekable=in_file_order and not (table.side_data and table.history.headers_change),
            interlaced=codec.field_order > 1,
            has_lone_fields=bool((flags & _HALF_FRAME).any()),
            pixels=codec.height * codec.width,
            time_base=time_base,
            rate=float(stream.guessed_rate or 25),
            duration=(stream.duration or 0) * time_base if trusts_duration else 0,
        )


def _may_have_palette(codec: av.VideoCodecContext) -> bool:
    return 0 < codec.bits_per_coded_sample <= 8 and codec.name not in REORDERING_CODECS


def _parser(stream: av.VideoStream) -> Parser:
    codec = stream.codec_context
    return parser_for(codec.codec.canonical_name, codec.extradata or b"")


def _read_mp4_table(source: Source, container: InputContainer, stream: av.VideoStream) -> _Table | None:
    """The same as `_scan` from the header and the start of each keyframe; None if they may not tell all."""
    fields = map(attrgetter("pos", "size", "timestamp", "flags"), stream.index_entries)
    entries = np.fromiter(chain.from_iterable(fields), np.int64).reshape(-1, 4)
    positions, sizes, decode_stamps, flags = entries.T
    # An edit list can drop and repeat samples.
    if not 0 < len(sizes) == stream.frames or (np.diff(positions) <= 0).any():
        return None
    if not sizes.all() or positions[-1] + sizes[-1] > source.size:
        return None
    codec, parser = stream.codec_context, _parser(stream)
    # A packet that shows nothing lasts no time, or a tick, in the hands of a muxer that knows no better.
    steps = np.diff(decode_stamps)
    has_instant_packets = len(steps) > 0 and steps.min() <= 1 < steps.max()
    if has_instant_packets or codec.name in ("vp8", "vp9") or _may_have_palette(codec):
        return None
    if isinstance(parser, NalParser) and sizes.min() < _MIN_SLICE_PACKET:
        return None
    offsets = display_offsets(source.path, stream.index, len(sizes))
    if offsets is None:
        return None
    if isinstance(parser, NalParser) or codec.name in ("mpeg1video", "mpeg2video", "mpeg4"):
        with source.path.open("rb", buffering=0) as file:
            for number in np.flatnonzero(flags & _KEYFRAME).tolist():
                file.seek(positions[number])
                head = file.read(min(sizes[number], _HEAD_BYTES))
                parser.shows_frame(number, memoryview(head), keyframe=True)
        if parser.history.headers:  # then any packet may have some
            return None
    first = next(demux(container, stream), None)
    if first is None or first.pts is None:
        raise source.error("the file is damaged")
    stamps = decode_stamps + offsets
    stamps += first.pts - stamps[0]
    rows = np.stack([positions, sizes, stamps, decode_stamps, flags & (_KEYFRAME | _DISCARD)])
    return _Table(rows, parser.history, side_data=[], cut_short=False)


def _scan(container: InputContainer, stream: av.VideoStream) -> _Table:
    """Read the whole file."""
    container_format, codec, parser = format_of(container), stream.codec_context, _parser(stream)
    timed, in_force = container_format not in _UNTIMED_FORMATS, codec.extradata
    side_data_kind: av.packet.PktSideDataT = "palette" if _may_have_palette(codec) else "new_extradata"
    has_side_data = container_format in _SIDE_DATA_FORMATS or side_data_kind == "palette"
    # Where FFmpeg splits the stream into packets itself, a field lasts half as long as a frame.
    may_split_fields = codec.name == "h264" and container_format in ("mpegts", "mpeg", "h264", "wtv")
    entries, durations, side_data = array("q"), array("q"), []
    packet, cut_short = None, False
    try:
        for number, packet in enumerate(demux(container, stream)):
            keyframe = packet.is_keyframe
            flags = _KEYFRAME if keyframe else 0
            if packet.is_discard:
                flags |= _DISCARD
            if not parser.shows_frame(number, memoryview(packet), keyframe):
                flags |= _NO_FRAME
            if has_side_data and packet.has_sidedata(side_data_kind):
                data = packet.get_sidedata(side_data_kind)
                if bytes(data) != in_force:
                    side_data.append((number, data))
                    in_force = bytes(data)
            if may_split_fields:
                durations.append(packet.duration or 0)
            position, decode_stamp = packet.pos, packet.dts
            stamp = packet.pts if timed else decode_stamp
            entries.extend(
                (
                    UNKNOWN if position is None else position,
                    packet.size,
                    UNKNOWN if stamp is None else stamp,
                    UNKNOWN if decode_stamp is None else decode_stamp,
                    flags,
                )
            )
    except av.FFmpegError:
        cut_short = True
    rows = np.array(entries).reshape(-1, 5).T.copy()
    *_, all_flags = rows
    if may_split_fields and codec.field_order > 1 and durations:
        lasting = np.array(durations)
        all_flags[(lasting > 0) & (lasting < 0.6 * lasting.max())] |= _HALF_FRAME
    if packet is not None and packet.is_corrupt:
        rows, cut_short = rows[:, :-1], True
    return _Table(rows, parser.history, side_data, cut_short)
