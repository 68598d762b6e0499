"""Decode chosen frames with the least work: a run of packets from each keyframe needed, runs side by side."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import NamedTuple

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.frame import PictureType

from fastdims.video.bitstream import NalParser
from fastdims.video.decoder import Decoder, Skip
from fastdims.video.index import FrameIndex
from fastdims.video.picture import DecodedFrame

# Takes a frame's index and the frame. A later call replaces an earlier one.
Deliver = Callable[[int, DecodedFrame], None]
_SKIPPING_CODECS = ("h264", "hevc", "mpeg1video", "mpeg2video", "mpeg4")
_PACKETS_PER_THREAD = 8  # a shorter run is not worth another of FFmpeg's frame threads


class WrongIndexError(Exception):
    """The decoder's frames contradict the index."""


class Run(NamedTuple):
    """The packets from `start` to before `stop`, and the frames wanted of them."""

    start: int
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
    """Deliver each of `frames`, from any thread.

    If a run fails, it is tried with no shortcuts from the keyframe before, then from the first.
    """
    for back in (0, 1, len(index.starts)):
        if not frames:
            return
        runs = deque(plan(index, frames, back))
        workers = min(threads, len(runs))
        spare = min(threads // workers, (runs[0].stop - runs[0].start) // _PACKETS_PER_THREAD)
        work = partial(_work, index, runs, deliver, 1 if back else max(spare, 1), hwaccel, careful=back > 0)
        if workers == 1:
            frames = work()
            continue
        with ThreadPoolExecutor(workers, "fastdims-decode") as pool:
            others = [pool.submit(work) for _ in range(workers - 1)]
            frames = work().union(*(other.result() for other in others))
    if frames:
        raise WrongIndexError


def _work(
    index: FrameIndex,
    runs: deque[Run],
    deliver: Deliver,
    threads: int,
    hwaccel: HWAccel | None,
    careful: bool,
) -> set[int]:
    """Take runs until none is left. Returns the frames that were not reached."""
    missed: set[int] = set()
    try:
        with Decoder(index.packets, threads, hwaccel) as decoder:
            while run := _take(runs):
                missed |= run.frames - _reach(decoder, index, run, deliver, careful)
    finally:
        runs.clear()  # after an error, the other workers stop too
    return missed


def _take(runs: deque[Run]) -> Run | None:
    with suppress(IndexError):
        return runs.popleft()
    return None


class _Outcome(NamedTuple):
    clean: bool  # its first picture needs no other, unlike the recovery point of an intra refresh
    seen: list[int]  # packets, in the order that their frames came out
    absent: list[int]  # packets that gave no frame
    found: dict[int, int]  # the packet of each frame delivered


def _reach(decoder: Decoder, index: FrameIndex, run: Run, deliver: Deliver, careful: bool) -> set[int]:
    """Decode a run and check it against the index. Returns the frames that were delivered exactly."""
    first = int(index.frame_of[run.start]) if run.start else 0
    outcome = _decode(decoder, index, run, deliver, careful, first)
    if not outcome.clean or (decoder.faults and decoder.threads > 1):  # frame threads report faults late
        return set()

    # Leading pictures are shown before their keyframe. They need the one before it, and do not appear.
    if index.ordered:
        leading = [fault for fault in decoder.faults if index.frame_of[fault] < first]
        consistent = bool((np.diff(index.frame_of[outcome.seen]) > 0).all())
    else:
        dropped = [number for number in outcome.absent if number not in decoder.faults]
        reorders = run.start and decoder.codec.has_b_frames
        leading = [
            number for next_up, number in enumerate(dropped, run.start + 1) if number == next_up and reorders
        ]
        if leading:
            outcome = _decode(decoder, index, run, deliver, careful, first + len(leading))
        consistent = outcome.absent == leading

    faults = [fault for fault in decoder.faults if fault not in leading]
    settled = int(index.packets.keyframes.argmax())  # a stream that was cut begins without its references
    for frame_index in sorted(run.frames):
        start, number = (
            max(index.starts[index.start_of[frame_index]], settled),
            outcome.found.get(frame_index),
        )
        last = index.order[frame_index] if number is None else number
        if (index.ordered and number is None) or any(start <= fault <= last for fault in faults):
            if not careful:
                return set()
            seconds = index.timeline.seconds[frame_index]
            raise index.packets.source.error(
                f"frame {frame_index} ({seconds:.2f} s) is in a damaged part of the video"
            )
    if not consistent:
        raise WrongIndexError
    return set(outcome.found)


def _decode(
    decoder: Decoder, index: FrameIndex, run: Run, deliver: Deliver, careful: bool, first: int
) -> _Outcome:
    """Where the index does not know the order, the first frame to come out is frame `first`."""
    seen: list[int] = []
    found: dict[int, int] = {}
    clean = run.start == 0

    def take(frames: list[av.VideoFrame]) -> None:
        nonlocal clean
        for frame in frames:
            number = frame.pts or 0
            clean |= number == run.start and frame.pict_type not in (PictureType.P, PictureType.B)
            if index.frame_of[number] >= 0:
                frame_index = int(index.frame_of[number]) if index.ordered else first + len(seen)
                seen.append(number)
                if frame_index in run.frames:
                    found[frame_index] = number
                    deliver(frame_index, decoder.describe(frame))

    skip_of = None if careful else _skipping(decoder, index, run)
    number, last, keyframes = run.start, max(run.frames), index.packets.keyframes
    for number, packet in decoder.read_from(run.start):
        take(decoder.decode(number, packet, skip_of(number) if skip_of else "DEFAULT"))
        if index.ordered:
            finished = number + 1 == run.stop
        else:  # a decoder may hold 16 frames back, but a keyframe's are all shown after those before it
            at_keyframe = number + 1 >= run.stop and any(keyframes[number + 1 : number + 2])
            finished = at_keyframe or first + len(seen) > last
        if finished:
            break
    take(decoder.drain())
    expected = np.flatnonzero(index.frame_of[run.start : number + 1] >= 0) + run.start
    return _Outcome(clean, seen, sorted(set(expected.tolist()).difference(seen)), found)


def _skipping(decoder: Decoder, index: FrameIndex, run: Run) -> Callable[[int], Skip] | None:
    """For each packet of a run, what the decoder may leave out: what no wanted frame is predicted from."""
    if not index.ordered or index.verified or index.packets.codec not in _SKIPPING_CODECS:
        return None
    wanted = {int(index.order[frame]) for frame in run.frames}
    if index.packets.codec != "hevc" or run.stop - run.start <= len(wanted):
        return lambda number: "DEFAULT" if number in wanted else "NONREF"

    # In HEVC "non-reference" holds only within a temporal layer, and no picture refers to a higher layer.
    parser = NalParser("hevc", decoder.codec.extradata or b"")
    packets = islice(decoder.read_from(run.start), run.stop - run.start)
    layers = np.array([parser.temporal_layer(memoryview(packet)) for _, packet in packets])
    wanted_layers = np.where(np.isin(np.arange(len(layers)) + run.start, list(wanted)), layers, 0)
    above = layers - np.maximum.accumulate(wanted_layers[::-1])[::-1]

    def skip_of(number: int) -> Skip:
        excess = above[number - run.start]
        return "DEFAULT" if number in wanted or excess < 0 else "NONKEY" if excess else "NONREF"

    return skip_of
