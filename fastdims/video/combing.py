"""Remove the combs that motion leaves in an interlaced frame."""

from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
from av.filter import Graph

from fastdims.video.picture import DecodedFrame

_TOOTH = 12  # of 255: how far a line must differ from both neighbours
_BLOCK = 16  # pixels
# The share of some block that must be combed. Interlaced footage is often encoded again with no flag.
_COMBED_IF_FLAGGED, _COMBED_IF_NOT_FLAGGED = 0.08, 0.4
_MIN_UNFLAGGED_BLOCKS = 2


def without_combs(decoded: DecodedFrame) -> DecodedFrame:
    """The frame rebuilt from one field if it is combed. A still or progressive one keeps all its lines."""
    frame = decoded.frame
    if min(frame.height - 4, frame.width) < _BLOCK or not _is_combed(frame):
        return decoded
    graph = Graph()
    graph.threads = 1
    source = graph.add_buffer(
        width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1)
    )
    graph.link_nodes(source, graph.add("estdif", "mode=frame:deint=all"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    rebuilt = graph.vpull()
    if rebuilt.format.name == frame.format.name:
        rebuilt.colorspace, rebuilt.color_range = frame.colorspace, frame.color_range
    return replace(decoded, frame=rebuilt)


def _is_combed(frame: av.VideoFrame) -> bool:
    """Whether lines alternate in brightness, over five in a row, in much of some block."""
    grey = frame.reformat(width=frame.width // 2, format="gray", threads=1).to_ndarray().astype(np.int16)
    steps = np.diff(grey, axis=0)
    up, down = steps > _TOOTH, steps < -_TOOTH
    teeth = (up[:-1] & down[1:]) | (down[:-1] & up[1:])
    combed = teeth[:-2] & teeth[1:-1] & teeth[2:]
    height, width = _BLOCK, _BLOCK // 2
    rows, columns = len(combed) // height, combed.shape[1] // width
    shares = (
        combed[: rows * height, : columns * width].reshape(rows, height, columns, width).mean(axis=(1, 3))
    )
    if frame.interlaced_frame:
        return bool(shares.max() > _COMBED_IF_FLAGGED)
    return int((shares > _COMBED_IF_NOT_FLAGGED).sum()) >= _MIN_UNFLAGGED_BLOCKS
