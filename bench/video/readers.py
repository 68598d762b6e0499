"""Each reader at its fastest: (path, indices, size, threads) -> frames, opening the file anew each time."""

from importlib import import_module

import numpy as np
import pytest

from fastdims.video import read_frames
from fastdims.video.index import known_indexes


def fastdims(path, indices, size, threads):
    known_indexes.cache_clear()
    return read_frames(path, indices, size=size, threads=threads).data


def torchcodec(path, indices, size, threads):
    from torchcodec.decoders import VideoDecoder
    from torchcodec.transforms import Resize

    # Approximate mode skips the scan of the file. It is exact on these clips, whose frame rate is constant.
    resize = [Resize(size)] if size else None
    decoder = VideoDecoder(path, num_ffmpeg_threads=threads, seek_mode="approximate", transforms=resize)
    return decoder.get_frames_at(indices).data


def decord(path, indices, size, threads):
    from decord import VideoReader

    reader = VideoReader(str(path), height=size[0], width=size[1], num_threads=threads)
    return reader.get_batch(indices).asnumpy().transpose(0, 3, 1, 2)


def opencv(path, indices, size, threads):
    import cv2

    cv2.setNumThreads(threads)
    capture = cv2.VideoCapture(str(path), cv2.CAP_FFMPEG, [cv2.CAP_PROP_N_THREADS, threads])
    frames, position = [], 0
    for index in indices:
        if index != position:
            capture.set(cv2.CAP_PROP_POS_FRAMES, index)
        frames.append(cv2.resize(capture.read()[1], size[::-1], interpolation=cv2.INTER_AREA)[..., ::-1])
        position = index + 1
    return np.stack(frames).transpose(0, 3, 1, 2)


PEERS = {"torchcodec": torchcodec, "decord": decord, "opencv": opencv}
MODULES = {"torchcodec": "torchcodec", "decord": "decord", "opencv": "cv2"}


def require(peer):
    try:
        pytest.importorskip(MODULES[peer], exc_type=ImportError)
    except (OSError, RuntimeError):
        pytest.skip(f"{peer} cannot load its FFmpeg libraries")


def versions(contender):
    if contender not in PEERS:
        return {}
    module = import_module(MODULES[contender])
    found = {contender: module.__version__}
    if contender == "torchcodec":
        found["torchcodec's FFmpeg"] = module._core.get_ffmpeg_library_versions()["ffmpeg_version"]
    return found
