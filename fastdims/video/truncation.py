"""What is left of a video that ends early: the frames that the whole file would begin with."""

from dataclasses import replace

import av
import numpy as np

from fastdims.video.decoder import Decoder, Skip
from fastdims.video.packets import REORDERING_CODECS, Packets

_TAIL = 32  # packets, within which a codec reorders frames
_PADDING = b"\xff" * 16
_GAP = 1.5  # of the usual time between frames


def without_broken_end(packets: Packets) -> Packets:
    """Less a last packet that the file holds only part of, and the frames shown after one that is lost."""
    # A decoder does not notice every cut, so it is asked only when the container seems whole.
    if not packets.ending.last_packet_whole and (packets.ending.early or _last_is_damaged(packets)):
        packets = packets.without_last()
    if not packets.ending.early or packets.codec not in REORDERING_CODECS or len(packets) < 2:
        return packets
    lost = _after_a_gap(packets) if packets.timed else _held_back(packets)
    shown, stamps = packets.shown.copy(), packets.stamps.copy()
    shown[lost] = False
    if lost and not packets.timed:  # these stamps count packets, so those that are left close ranks
        later = min(lost) + np.flatnonzero(shown[min(lost) :])
        stamps[later] = packets.stamps[min(lost) :][: len(later)]
    return replace(packets, shown=shown, stamps=stamps) if shown.any() else packets


def _last_start(packets: Packets) -> int:
    """A keyframe far enough back that the last packets are not the leading pictures of an open GOP."""
    keyframes = np.flatnonzero(packets.keyframes[:-4])
    return int(keyframes[-1]) if len(keyframes) and packets.seekable else 0


def _last_is_damaged(packets: Packets) -> bool:
    picture = _last_picture(packets, padding=b"")
    if picture is None:
        return True
    # A decoder reads on past a small cut without complaint, but then what follows the cut shows in the
    # picture. A transport stream seldom comes this far, so it can afford the second decode.
    ignores_padding = packets.format == "mpegts" and packets.codec in ("h264", "hevc")
    return ignores_padding and _last_picture(packets, _PADDING) != picture


def _last_picture(packets: Packets, padding: bytes) -> bytes | None:
    """The pixels that the last packet gives with `padding` after it; None if the decoder finds it damaged."""
    last, frames = len(packets) - 1, []
    skip: Skip = "NONREF" if packets.codec in ("h264", "mpeg1video", "mpeg2video") else "DEFAULT"
    with Decoder(packets) as decoder:
        for number, packet in decoder.read_from(_last_start(packets)):
            if number < last:
                decoder.decode(number, packet, skip)
            else:
                padded = av.Packet(packet.size + len(padding))
                padded.update(bytes(packet) + padding)
                frames = decoder.decode(number, padded) + decoder.drain()
        if last in decoder.faults:
            return None
    return b"".join(
        frame.to_ndarray(format="rgb24", threads=1).tobytes() for frame in frames if frame.pts == last
    )


def _after_a_gap(packets: Packets) -> list[int]:
    """The last packets whose frames were decoded ahead of others that the file no longer has."""
    first = max(len(packets) - _TAIL, 0, *packets.clock_jumps)
    if first == len(packets) - 1:
        return []
    order = first + np.argsort(packets.stamps[first:], kind="stable")
    steps = np.diff(packets.stamps[order])
    # A lost packet would have been shown after the last was decoded.
    at_risk = packets.stamps[order[1:]] > packets.decode_stamps[-1]
    gaps = np.flatnonzero(at_risk & (steps > _GAP * np.median(steps)))
    return order[gaps[0] + 1 :].tolist() if len(gaps) else []


def _held_back(packets: Packets) -> list[int]:
    """The packets whose frames the decoder holds at the end, in case others should come before them."""
    with Decoder(packets) as decoder:
        for number, packet in decoder.read_from(_last_start(packets)):
            decoder.decode(number, packet)
        return [frame.pts or 0 for frame in decoder.drain()]
