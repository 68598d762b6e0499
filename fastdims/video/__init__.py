"""Exact, sparse reading of video frames."""

from fastdims.video.reader import DecodePath, Frames, VideoInfo, decode_path, probe, read_frames, read_many
from fastdims.video.samplers import AtTimes, Evenly, EveryNth, Sampler, SegmentMiddles, Timeline

__all__ = [
    "AtTimes",
    "DecodePath",
    "Evenly",
    "EveryNth",
    "Frames",
    "Sampler",
    "SegmentMiddles",
    "Timeline",
    "VideoInfo",
    "decode_path",
    "probe",
    "read_frames",
    "read_many",
]
