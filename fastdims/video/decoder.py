"""A decoder that can begin at any keyframe, and says which packet each frame came from."""

import struct
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import itemgetter
from typing import Literal, Self, TypeVar, cast

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.sidedata.sidedata import Type

from fastdims.video.color import unreadable_colors
from fastdims.video.container import MAX_PIXELS, demux
from fastdims.video.packets import UNKNOWN, Packets
from fastdims.video.picture import DecodedFrame, Orientation, side_data

T = TypeVar("T")
Skip = Literal["DEFAULT", "NONREF", "NONKEY"]
# These have no table of times, so a seek by time is a search that often lands late.
_SEEK_BY_BYTE = ("mpegts", "h264", "hevc", "m4v", "mpegvideo")
# FFmpeg's own decoders ignore the transparency that WebM stores beside each packet.
_ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
_COLOR_TAGS = ("colorspace", "color_range", "color_trc", "color_primaries")


class HardwareMismatchError(Exception):
    """The hardware's frame is not the one that software gives."""


class Decoder:
    """The `pts` of each frame that it returns is the number of the frame's packet."""

    def __init__(self, packets: Packets, threads: int = 1, hwaccel: HWAccel | None = None) -> None:
        self.packets, self.threads, self.hwaccel = packets, threads, hwaccel
        self.faults: list[int] = []  # the packets since `read_from` that decoded badly or not at all
        self._last = 0
        self._open()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._container.close()

    def _open(self) -> None:
        self._container, self._stream = self.packets.source.open(self.hwaccel)
        self.codec = declared = self._stream.codec_context
        self._container_data = declared.coded_side_data
        metadata = {key.lower(): value for key, value in self._stream.metadata.items()}
        if declared.name in _ALPHA_DECODERS and metadata.get("alpha_mode") == "1":
            self.codec = cast(
                av.VideoCodecContext, av.CodecContext.create(_ALPHA_DECODERS[declared.name], "r")
            )
            for tag in _COLOR_TAGS:
                setattr(self.codec, tag, getattr(declared, tag))
        self.codec.thread_count, self.codec.thread_type = self.threads, "FRAME"
        self.codec.options = {"max_pixels": str(MAX_PIXELS)}
        if self.codec.name == "h264":
            # Where it does not declare how far it reorders, assume the most rather than drop frames.
            self.codec.options["strict"] = "1"
        self._untouched = True

    def _reopen(self) -> None:
        self._container.close()
        self._open()

    def describe(self, frame: av.VideoFrame) -> DecodedFrame:
        """One of this decoder's frames, cropped in place, with what the file says of how to show it."""
        if reason := unreadable_colors(frame, self._container_data.get("dovi_conf")):
            raise self.packets.source.error(reason)
        crop = self._container_data.get("frame_cropping")
        # NVDEC pads a picture to even sizes, and its surfaces cannot be cropped at any offset.
        if frame.sw_format and (crop or (frame.height, frame.width) != (self.codec.height, self.codec.width)):
            raise HardwareMismatchError
        if crop:
            _crop(frame, *struct.unpack("<4I", crop))
        pixel_aspect = float(self._stream.sample_aspect_ratio or self.codec.sample_aspect_ratio or 1)
        return DecodedFrame(frame, pixel_aspect, self._orientation(frame))

    def _orientation(self, frame: av.VideoFrame) -> Orientation:
        """A stream states it once and it holds, but FFmpeg marks only the frame that came with it."""
        if matrix := side_data(frame, Type.DISPLAYMATRIX) or self._container_data.get("display_matrix"):
            return Orientation.of_matrix(matrix)
        return _in_force(self.packets.history.orientations, frame.pts or 0) or Orientation()

    def read_from(self, start: int) -> Iterator[tuple[int, av.Packet]]:
        """Forget all earlier frames, and give the numbered packets from `start` on."""
        self.faults.clear()
        table = self.packets
        if not self._untouched and (table.history.headers_change or table.side_data):
            self._reopen()  # it may hold parameters from later in the stream
        packets = self._seek(start) if start or not self._untouched else None
        if packets is None:
            if not self._untouched:
                self._reopen()
            packets, self._untouched = demux(self._container, self._stream), False
            if start:
                packets = islice(chain(self._prime(packets), packets), start, None)
        if start:
            packets = chain([self._with_state(start, first) for first in islice(packets, 1)], packets)
        return zip(range(start, len(table)), packets, strict=False)

    def _with_state(self, number: int, packet: av.Packet) -> av.Packet:
        """The packet, with the parameters that those before it would have left in the decoder."""
        if headers := self.packets.history.headers_until(number):
            original, packet = packet, av.Packet(len(headers) + packet.size)
            packet.update(headers + bytes(original))
            packet.is_keyframe = original.is_keyframe
        if data := _in_force(self.packets.side_data, number):
            packet.set_sidedata(data)
        return packet

    def _prime(self, packets: Iterator[av.Packet]) -> list[av.Packet]:
        """Parse the first packet, which alone names the encoder: FFmpeg works round old encoders' faults."""
        first = list(islice(packets, 1))
        if self.codec.name in ("h264", "mpeg4"):
            self.codec.skip_frame = "ALL"
            for packet in [*first, None]:
                with suppress(av.FFmpegError):
                    self.codec.decode(packet)
            self.codec.flush_buffers()
        return first

    def _seek(self, start: int) -> Iterator[av.Packet] | None:
        """A container's seek is only a hint: the packet is known by its position and size."""
        table = self.packets
        position, size = int(table.positions[start]), int(table.sizes[start])
        if not table.seekable or position == UNKNOWN:
            return None
        if self._untouched:
            self._prime(demux(self._container, self._stream))
            self._untouched = False
        earlier = np.flatnonzero(table.keyframes[:start])
        by_byte = table.format in _SEEK_BY_BYTE
        for number in (start, *earlier[-1:], *earlier[-4:-3]):
            target = int((table.positions if by_byte else table.stamps)[number])
            if target == UNKNOWN:
                continue
            with suppress(av.FFmpegError):
                self._container.seek(target, stream=self._stream, unsupported_byte_offset=by_byte)
                packets = demux(self._container, self._stream)
                for packet in packets:
                    if packet.pos == position and packet.size == size:
                        return chain([packet], packets)
                    if (packet.pos or 0) > position:
                        break
        return None

    def decode(self, number: int, packet: av.Packet, skip: Skip = "DEFAULT") -> list[av.VideoFrame]:
        """The frames that this packet releases."""
        packet.pts, packet.dts, self._last = number, None, number
        self.codec.skip_frame = skip
        return self._receive(packet)

    def drain(self) -> list[av.VideoFrame]:
        """The frames held back for reordering."""
        return self._receive(None)

    def _receive(self, packet: av.Packet | None) -> list[av.VideoFrame]:
        try:
            frames = [frame for frame in self.codec.decode(packet) if frame.pts is not None]
        except av.FFmpegError:
            if self.hwaccel:
                raise
            if not self.packets.frameless[self._last] or self.codec.name not in ("h264", "hevc"):
                self.faults.append(self._last)  # these two complain of a packet that has only headers
            return []
        self.faults += [frame.pts or 0 for frame in frames if frame.is_corrupt]
        return frames

    def frames(self, stop: int | None = None) -> Iterator[av.VideoFrame]:
        """A sequential decode of the packets before `stop`."""
        for number, packet in islice(self.read_from(0), stop):
            yield from self.decode(number, packet)
        yield from self.drain()


def _in_force(changes: list[tuple[int, T]], packet: int) -> T | None:
    """The last of the (packet, value) changes that came no later than this packet."""
    count = bisect_right(changes, packet, key=itemgetter(0))
    if not count:
        return None
    _, value = changes[count - 1]
    return value


def _crop(frame: av.VideoFrame, top: int, bottom: int, left: int, right: int) -> None:
    if top + bottom >= frame.height or left + right >= frame.width:
        return
    if left % 2 and len(frame.planes) == 1 and not frame.format.is_rgb:  # packed pixels come in pairs
        left, right = left - 1, right + 1
    frame.crop_top, frame.crop_bottom, frame.crop_left, frame.crop_right = top, bottom, left, right
    frame.apply_cropping(unaligned=True)
