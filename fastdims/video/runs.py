"""Decode chosen frames with the least work: a run of packets from each keyframe needed, runs side by side."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.frame import PictureType

from fastdims.video.decoder import Decoder, Skip
from fastdims.video.headers import hevc_temporal_layer
from fastdims.video.index import FrameIndex

# Takes a frame's index, the frame and its pixels' aspect ratio. A later call replaces an earlier one.
Deliver = Callable[[int, av.VideoFrame, float], None]
_SKIPPING_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4")
_PACKETS_PER_THREAD = 8  # a shorter run is not worth another of FFmpeg's frame threads


class WrongIndexError(Exception):
    """The decoder's frames contradict the index."""


class Run(NamedTuple):
    start: int  # packets
    stop: int
    frames: frozenset[int]


def plan(index: FrameIndex, frames: Collection[int], back: int = 0) -> list[Run]:
    """The runs that reach `frames`, longest first, each from `back` keyframes before its own."""
    groups = defaultdict(list)
    for frame in frames:
        groups[int(index.starts[max(index.start_of[frame] - back, 0)])].append(frame)
    runs = [
        Run(start, int(index.order[group].max()) + 1, frozenset(group)) for start, group in groups.items()
    ]
    # Decoding costs about as much for each packet as for an average packet's bytes.
    sizes = index.packets.sizes
    average = sizes.mean()
    return sorted(runs, key=lambda run: -(sizes[run.start : run.stop] + average).sum())


def decode_frames(
    index: FrameIndex, frames: Collection[int], deliver: Deliver, threads: int, hwaccel: HWAccel | None = None
) -> None:
    """A keyframe may prove to be no clean start. Then the one before is tried, and last the first."""
    for back in (0, 1, len(index.starts)):
        if not frames:
            return
        runs = deque(plan(index, frames, back))
        workers = min(threads, len(runs))
        spare = min(threads // workers, (runs[0].stop - runs[0].start) // _PACKETS_PER_THREAD)
        arguments = index, runs, deliver, max(spare, 1) if back == 0 else 1, hwaccel
        with ThreadPoolExecutor(workers, "fastdims-decode") as pool:
            helpers = [pool.submit(_work, *arguments) for _ in range(workers - 1)]
            frames = _work(*arguments).union(*(helper.result() for helper in helpers))
    if frames:
        raise WrongIndexError


def _work(
    index: FrameIndex, runs: deque[Run], deliver: Deliver, threads: int, hwaccel: HWAccel | None
) -> set[int]:
    """Take runs until none is left. Returns the frames that were not reached."""
    missed: set[int] = set()
    try:
        with Decoder(index.packets, threads, hwaccel) as decoder:
            while run := _take(runs):
                missed |= run.frames - _decode_run(decoder, index, run, deliver)
    finally:
        runs.clear()  # after an error, the other workers stop too
    return missed


def _take(runs: deque[Run]) -> Run | None:
    with suppress(IndexError):
        return runs.popleft()
    return None


def _decode_run(
    decoder: Decoder, index: FrameIndex, run: Run, deliver: Deliver, dropped: int = 0
) -> set[int]:
    """Returns the frames delivered exactly. `dropped` leading pictures need the keyframe before to appear."""
    first = max(int(index.places[run.start]), 0) + dropped if run.start else 0
    last = max(run.frames)
    seen: list[int] = []  # packets, in the order that their frames came out
    found: dict[int, int] = {}  # the packet of each frame delivered
    clean = run.start == 0

    def take(frames: list[av.VideoFrame]) -> None:
        nonlocal clean
        for frame in frames:
            number = frame.pts or 0
            if number == run.start and frame.pict_type not in (PictureType.P, PictureType.B):
                clean = True  # unlike the recovery point of an intra refresh
            if index.places[number] >= 0:
                place = int(index.places[number]) if index.ordered else first + len(seen)
                seen.append(number)
                if place in run.frames:
                    found[place] = number
                    deliver(place, frame, decoder.pixel_aspect)

    skip_of = _skipping(decoder, index, run)
    number = run.start
    for number, packet in decoder.read_from(run.start):
        take(decoder.decode(number, packet, skip_of(number)))
        if number + 1 == run.stop if index.ordered else first + len(seen) > last:
            break
    take(decoder.drain())

    if not clean or (decoder.faults and decoder.threads > 1):  # frame threads report faults late
        return set()
    if index.ordered:
        if (np.diff(index.places[seen]) <= 0).any():
            raise WrongIndexError
        found |= {
            place: int(index.order[place]) for place in run.frames if index.order[place] in decoder.faults
        }
        faults = [fault for fault in decoder.faults if fault == run.start or index.places[fault] >= first]
    else:
        absent = sorted(
            set(np.flatnonzero(index.places[run.start : number + 1] >= 0) + run.start) - set(seen)
        )
        if not run.start or absent != list(range(run.start + 1, run.start + 1 + len(absent))):
            _check_damage(index, decoder.faults, {place: int(index.order[place]) for place in run.frames})
            if absent:
                raise WrongIndexError
        elif len(absent) != dropped:
            if dropped:
                raise WrongIndexError
            return _decode_run(decoder, index, run, deliver, len(absent))
        faults = [fault for fault in decoder.faults if fault not in absent]
    _check_damage(index, faults, found)
    return set(found)


def _check_damage(index: FrameIndex, faults: list[int], packets: dict[int, int]) -> None:
    """Refuse a frame that the decoder patched up, or that may be predicted from one."""
    settled = int(
        index.packets.keyframes.argmax()
    )  # a stream that was cut begins with frames that lack references
    for place, number in packets.items():
        start = max(index.starts[index.start_of[place]], settled)
        if any(start <= fault <= number for fault in faults):
            seconds = index.timeline.seconds[place]
            raise index.packets.source.error(
                f"frame {place} ({seconds:.2f} s) is in a damaged part of the video"
            )


def _skipping(decoder: Decoder, index: FrameIndex, run: Run) -> Callable[[int], Skip]:
    """For each packet of a run, what the decoder may leave out: what no wanted frame is predicted from."""
    if not index.ordered or index.verified or index.packets.codec not in _SKIPPING_CODECS:
        return lambda number: "DEFAULT"
    wanted = {int(index.order[frame]) for frame in run.frames}
    if index.packets.codec != "hevc" or run.stop - run.start <= len(wanted):
        return lambda number: "DEFAULT" if number in wanted else "NONREF"

    # In HEVC "non-reference" holds only within a temporal layer, and no picture refers to a higher layer.
    extradata = decoder.codec.extradata or b""
    packets = islice(decoder.read_from(run.start), run.stop - run.start)
    layers = np.array([hevc_temporal_layer(memoryview(packet), extradata) for _, packet in packets])
    wanted_layers = np.where(np.isin(np.arange(len(layers)) + run.start, list(wanted)), layers, 0)
    above = layers - np.maximum.accumulate(wanted_layers[::-1])[::-1]

    def skip_of(number: int) -> Skip:
        excess = above[number - run.start]
        return "DEFAULT" if number in wanted or excess < 0 else "NONKEY" if excess else "NONREF"

    return skip_of
