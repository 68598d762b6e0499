"""Which packet holds each frame, when it is shown, and where decoding must begin to reach it."""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from fastdims.video.container import MAX_PIXELS, Source
from fastdims.video.decoder import Decoder
from fastdims.video.packets import (
    BROADCAST_FORMATS,
    MAX_GAP,
    REORDERING_CODECS,
    UNKNOWN,
    Packets,
    list_packets,
)
from fastdims.video.samplers import Timeline
from fastdims.video.truncation import without_broken_end

_MAX_REORDERING = 64  # packets; a frame further than this from where it is shown means that the clock jumped
_MAX_SHARING = 8  # frames to a stamp, on average
_HEAD = 24  # packets after the first keyframe, by which a stream that was cut has settled
_PLACEHOLDER_SIZE = 12  # bytes; an MPEG-4 packet this small repeats a frame, or stands for one packed earlier


@dataclass(frozen=True)
class FrameIndex:
    """A video's frames in the order they are shown, as packets."""

    packets: Packets
    order: np.ndarray  # the packet of each frame
    ordered: bool  # if not, `order` is decode order, and frames are told apart by counting them
    verified: bool = False  # `order` comes from decoding the whole video

    @cached_property
    def frame_of(self) -> np.ndarray:
        """The frame of each packet, or -1."""
        frame_of = np.full(len(self.packets), -1)
        frame_of[self.order] = np.arange(len(self.order))
        return frame_of

    @cached_property
    def starts(self) -> np.ndarray:
        """The packets at which decoding may begin."""
        usable = self.packets.keyframes & (self.frame_of >= 0) & self.packets.seekable
        usable[0] = True
        return np.flatnonzero(usable)

    @cached_property
    def start_of(self) -> np.ndarray:
        """For each frame, its entry in `starts`: the last that is both decoded and shown no later."""
        shown_first = np.maximum.accumulate(np.r_[0, self.frame_of[self.starts[1:]]])
        by_display = np.searchsorted(shown_first, np.arange(len(self.order)), "right")
        return np.minimum(by_display, np.searchsorted(self.starts, self.order, "right")) - 1

    @property
    def notes(self) -> list[str]:
        """What a user should know about the file."""
        if not self.packets.ending.early:
            return []
        return [
            f"{self.packets.source.path} ends early, as when a recording or a download is stopped: "
            f"only its first {self.timeline.duration:.1f} s ({len(self.order):,} frames) could be read."
        ]

    @cached_property
    def timeline(self) -> Timeline:
        """When each frame is shown. Where the stamps are missing or jump, a frame lasts its usual time."""
        packets = self.packets
        stamps, broadcast = packets.stamps[self.order], packets.format in BROADCAST_FORMATS
        # In a broadcast stream, equal stamps mean that its clock began again.
        if _display_order(stamps, allow_ties=not broadcast) is None:
            stamps = packets.decode_stamps[np.sort(self.order)]
        else:
            stamps = np.sort(stamps)
        known = stamps != UNKNOWN
        steps = np.diff(stamps) * packets.time_base
        sound = known[:-1] & known[1:] & (steps >= 0)
        if np.count_nonzero(steps) * _MAX_SHARING < len(steps) or not steps.any():
            sound &= steps > 0  # the clock hardly runs
        if broadcast:
            sound &= steps < MAX_GAP
        if sound.all():
            seconds = (stamps - stamps[0]) * packets.time_base
        else:
            seconds = np.r_[0, np.cumsum(np.where(sound, steps, 1 / packets.rate))]
        last_step = steps[-1] if sound[-1:].any() and steps[-1] else 1 / packets.rate
        duration = packets.duration if packets.duration > seconds[-1] else float(seconds[-1] + last_step)
        return Timeline(seconds, self.order - self.starts[self.start_of] + 1, duration)

    @cached_property
    def size(self) -> tuple[int, int]:
        """The first frame's height and width as shown. Only a decoded frame knows its rotation."""
        with Decoder(self.packets) as decoder:
            for frame in decoder.frames(int(self.order[0]) + 1):
                size = decoder.describe(frame).size
                self.packets.source.check_picture(*size)
                return size
        raise _undecodable(self.packets)


@lru_cache(maxsize=8)  # a cover is read soon after its candidates
def known_indexes(source: Source) -> list[FrameIndex]:
    """The last is the best."""
    return [_index_packets(without_broken_end(list_packets(source)))]


def index_frames(source: Source) -> FrameIndex:
    """The best index known for the source."""
    return known_indexes(source)[-1]


def reindex_frames(source: Source) -> FrameIndex:
    """Replace an index that proved wrong, so that later reads number the frames as this one does."""
    indexes = known_indexes(source)
    if not indexes[-1].verified:
        indexes.append(_index_by_decoding(indexes[-1].packets))
    return indexes[-1]


def _index_packets(packets: Packets) -> FrameIndex:
    if not len(packets):
        raise _undecodable(packets)
    if _needs_decoding(packets):
        return _index_by_decoding(packets)
    index = _index_by_stamps(packets, packets.shown)
    if not _doubtful_head(index):
        return index
    stop = min(int(packets.keyframes.argmax()) + _HEAD, len(packets))
    with Decoder(packets) as decoder:
        decoded = [frame.pts or 0 for frame in decoder.frames(stop)]
    shown = packets.shown.copy()
    shown[:stop] &= np.isin(np.arange(stop), decoded)
    if (shown != packets.shown)[max(stop - _HEAD // 4, 0) : stop].any():
        return _index_by_decoding(packets)  # packets go on giving no frame: each holds one field, say
    return _index_by_stamps(packets, shown)


def _needs_decoding(packets: Packets) -> bool:
    """Whether only a decoder can tell which packets give frames."""
    if packets.codec == "mpeg4":
        return bool((packets.sizes < _PLACEHOLDER_SIZE).any())
    if packets.codec == "hevc":  # where a recording was joined on mid-way, it drops what lacks references
        return any(
            not packets.keyframes[jump] or (packets.stamps[jump : jump + 2] < packets.stamps[jump]).any()
            for jump in packets.clock_jumps
        )
    return packets.has_lone_fields


def _index_by_decoding(packets: Packets) -> FrameIndex:
    """Slow, but true whatever the packets claim."""
    with Decoder(packets) as decoder:
        order = list(dict.fromkeys(frame.pts for frame in decoder.frames()))
    if not order:
        raise _undecodable(packets)
    return FrameIndex(packets, np.array(order), ordered=True, verified=True)


def _index_by_stamps(packets: Packets, shown: np.ndarray) -> FrameIndex:
    numbers = np.flatnonzero(shown)
    if not len(numbers):
        raise _undecodable(packets)
    order = _display_order(packets.stamps[numbers])
    # Stamps that only rise may be decode times in disguise.
    if order is None or (np.diff(order) > 0).all():
        return FrameIndex(packets, numbers, ordered=False)
    return FrameIndex(packets, numbers[order], ordered=True)


def _display_order(stamps: np.ndarray, allow_ties: bool = False) -> np.ndarray | None:
    """The order that sorts the stamps, if they can be believed."""
    order = np.argsort(stamps, kind="stable")
    distinct = stamps[order[0]] != UNKNOWN and (allow_ties or np.diff(stamps[order]).all())
    return order if distinct and abs(order - np.arange(len(order))).max() <= _MAX_REORDERING else None


def _doubtful_head(index: FrameIndex) -> bool:
    """Whether some of the first packets may give no frame, which would shift every index."""
    packets = index.packets
    if not packets.keyframes[0]:
        return True
    if packets.codec not in REORDERING_CODECS:
        return False
    if packets.history.opens_with_idr and not packets.interlaced:
        return False
    if index.ordered:
        return packets.interlaced or bool((packets.stamps[index.order[0]] < packets.stamps[0]).any())
    return packets.interlaced or packets.format not in ("mov", "matroska", "flv")


def _undecodable(packets: Packets) -> Exception:
    return packets.source.error(
        "no frame can be decoded: it is damaged, truncated or encrypted, "
        f"or past the limit of {MAX_PIXELS:,} pixels"
    )
