"""Exact, sparse reading of video frames."""

from fastdims.video.cuda import DecodePath, decode_path
from fastdims.video.many import read_many
from fastdims.video.picture import DecodedFrame
from fastdims.video.reader import Frames, VideoInfo, probe, read_frames
from fastdims.video.samplers import AtTimes, Evenly, EveryNth, Sampler, SegmentMiddles, Timeline
from fastdims.video.shots import Shot, scan_shots

__all__ = [
    "AtTimes",
    "DecodePath",
    "DecodedFrame",
    "Evenly",
    "EveryNth",
    "Frames",
    "Sampler",
    "SegmentMiddles",
    "Shot",
    "Timeline",
    "VideoInfo",
    "decode_path",
    "probe",
    "read_frames",
    "read_many",
    "scan_shots",
]
