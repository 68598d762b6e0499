"""A decoder that can begin at any keyframe, and says which packet each frame came from."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Literal, Self

import av
import numpy as np
from av.codec.hwaccel import HWAccel

from fastdims.video.container import MAX_PIXELS, demux
from fastdims.video.packets import UNKNOWN, Packets

Skip = Literal["DEFAULT", "NONREF", "NONKEY"]
# These have no table of times, so a seek by time is a search that often lands late.
_SEEK_BY_BYTE = ("mpegts", "h264", "hevc", "m4v", "mpegvideo")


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
        self.codec = self._stream.codec_context
        self.codec.thread_count, self.codec.thread_type = self.threads, "FRAME"
        # Strict: where H.264 does not declare how far it reorders, assume the most rather than drop frames.
        self.codec.options = {"max_pixels": str(MAX_PIXELS)} | (
            {"strict": "1"} if self.codec.name == "h264" else {}
        )
        self._untouched = True

    @property
    def pixel_aspect(self) -> float:
        return float(self._stream.sample_aspect_ratio or self.codec.sample_aspect_ratio or 1)

    def read_from(self, start: int) -> Iterator[tuple[int, av.Packet]]:
        """Forget all earlier frames, and give the numbered packets from `start` on."""
        self.faults.clear()
        found = self._seek(start) if start or not self._untouched else None
        if found is None:
            if not self._untouched:
                self._container.close()
                self._open()
            packets = demux(self._container, self._stream)
            if start:
                packets = islice(chain(self._prime(packets), packets), start, None)
            found, self._untouched = packets, False
        return enumerate(found, start)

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
            place = int((table.positions if by_byte else table.stamps)[number])
            if place == UNKNOWN:
                continue
            with suppress(av.FFmpegError):
                self._container.seek(place, stream=self._stream, unsupported_byte_offset=by_byte)
                packets = demux(self._container, self._stream)
                for packet in packets:
                    if packet.pos == position and packet.size == size:
                        return chain([packet], packets)
                    if (packet.pos or 0) > position:
                        break
        return None

    def decode(self, number: int, packet: av.Packet, skip: Skip = "DEFAULT") -> list[av.VideoFrame]:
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
            self.faults.append(self._last)
            return []
        self.faults += [frame.pts or 0 for frame in frames if frame.is_corrupt]
        return frames

    def frames(self, stop: int | None = None) -> Iterator[av.VideoFrame]:
        """A sequential decode of the packets before `stop`."""
        for number, packet in islice(self.read_from(0), stop):
            yield from self.decode(number, packet)
        yield from self.drain()
