"""The clips that the video benchmarks read: a minute of footage, encoded once in several ways."""

from itertools import chain, islice, repeat
from pathlib import Path
from typing import NamedTuple

import av

SECONDS = 60
RATE = 25


class Clip(NamedTuple):
    codec: str
    height: int
    gop: int
    b_frames: bool = True

    def __str__(self):
        return f"{self.codec}-{self.height}p-gop{self.gop}{'' if self.b_frames else '-noB'}"


CLIPS = [
    Clip(codec, height, gop) for height in (480, 720, 1080) for codec in ("h264", "hevc") for gop in (250, 50)
]
CLIPS.append(Clip("h264", 720, 250, b_frames=False))


def longest_video(folder):
    def duration(path):
        with av.open(path) as container:
            return container.duration

    return max(sorted(folder.iterdir()), key=duration)


def _footage(source):
    """Frames of the file `source`, or of a moving test picture if there is none."""
    options = {} if source else {"format": "lavfi"}
    with av.open(source or f"testsrc2=s=960x540:r={RATE}:d={SECONDS}", **options) as container:
        yield from container.decode(video=0)


def encoded(clip, source, folder: Path, seconds=SECONDS):
    """The clip's file. The encoders keep their own choice of frame types and of keyframes at cuts."""
    path = folder / f"{clip}.mp4"
    if path.exists():
        return path
    if clip.codec == "h264":
        encoder, options = "libx264", {"preset": "veryfast"}
    else:
        encoder, options = "libx265", {"preset": "superfast", "x265-params": "log-level=error"}
    options |= {"g": str(clip.gop)} | ({} if clip.b_frames else {"bf": "0"})
    width = 2 * round(clip.height * 8 / 9)
    partial = path.with_suffix(".partial")
    with av.open(partial, "w", format="mp4") as container:
        stream = container.add_stream(encoder, RATE, options, width=width, height=clip.height)
        stream.codec_context.thread_type = "FRAME"  # PyAV's default would cut each picture into slices
        looped = chain.from_iterable(map(_footage, repeat(source)))
        for index, frame in enumerate(islice(looped, seconds * RATE)):
            frame = frame.reformat(width, clip.height, "yuv420p", interpolation="BICUBIC")
            frame.pts, frame.time_base, frame.pict_type = index, 1 / stream.codec_context.framerate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return partial.rename(path)


def repeated(source, path, times):
    """The video end to end that many times, without encoding it again."""
    with av.open(source) as reading, av.open(path, "w") as writing:
        original = reading.streams.video[0]
        stream = writing.add_stream_from_template(original)
        packets = [(packet, packet.pts, packet.dts) for packet in reading.demux(original) if packet.size]
        for shift in range(0, times * original.duration, original.duration):
            for packet, pts, dts in packets:
                copy = av.Packet(packet)
                copy.stream, copy.time_base, copy.is_keyframe = stream, original.time_base, packet.is_keyframe
                copy.pts, copy.dts, copy.duration = pts + shift, dts + shift, packet.duration
                writing.mux(copy)
    return path
