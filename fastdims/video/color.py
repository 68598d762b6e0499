"""What a frame's numbers mean as colours, and how HDR and wide gamuts are fitted to an ordinary screen."""

import struct
from functools import cache
from typing import NamedTuple

import av
import numpy as np
from av.sidedata.sidedata import Type
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc

from fastdims.video.picture import side_data

LEVELS = 4096
GAMMA = 2.4  # BT.1886
_REFERENCE_WHITE = 203  # cd/m2 (BT.2408)
_KNEE = 0.5  # puts reference white at 3/4 of the screen's, and leaves the rest to highlights
_BT2020_TO_BT709 = [[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]]


class Matrix(NamedTuple):
    """The weights of red and blue in luma."""

    name: Colorspace
    red: float
    blue: float


_BT601 = Matrix(Colorspace.ITU601, 0.299, 0.114)
_BT2020 = Matrix(Colorspace.BT2020, 0.2627, 0.0593)
_MATRICES = {  # by H.273 code
    1: Matrix(Colorspace.ITU709, 0.2126, 0.0722),
    4: Matrix(Colorspace.FCC, 0.30, 0.11),
    7: Matrix(Colorspace.SMPTE240M, 0.212, 0.087),
    9: _BT2020,
    10: _BT2020,
}
_OTHER_MATRICES = {8: "YCgCo", 14: "ICtCp", 16: "YCgCo-Re", 17: "YCgCo-Ro"}
_DOLBY_MATRIX = 15  # IPT-C2


def matrix_of(frame: av.VideoFrame) -> Matrix:
    """An untagged frame is BT.601, as it is to FFmpeg."""
    return _MATRICES.get(frame.colorspace, _BT601)


def unreadable_colors(frame: av.VideoFrame, dolby_record: bytes | None) -> str | None:
    """Why the frame's numbers cannot be turned into its colours, if they cannot.

    `dolby_record` is the container's AVDOVIDecoderConfigurationRecord.
    """
    if dolby_record:
        profile, compatibility = struct.unpack_from("2xB4xB", dolby_record)
        dolby_only = profile == 5 or (profile in (10, 20) and not compatibility)
    else:  # a raw stream, or a copy that lost the record: a compatible base layer would name its transfer
        untagged = frame.color_trc == ColorTrc.UNSPECIFIED and frame.format.name != "yuv420p"
        dolby_only = untagged and bool(side_data(frame, Type.DOVI_METADATA))
    if dolby_only or frame.colorspace == _DOLBY_MATRIX:
        return (
            "it is Dolby Vision with no compatible base layer, whose colours cannot be read: "
            "export it as HDR10, HLG or SDR"
        )
    if frame.colorspace in _OTHER_MATRICES and not frame.format.is_rgb:
        return f"its colours are stored as {_OTHER_MATRICES[frame.colorspace]}, which cannot be read"
    return None


def is_full_range(frame: av.VideoFrame) -> bool:
    """Whether black and white are the least and the greatest value."""
    return frame.color_range == ColorRange.JPEG or frame.format.name.startswith("yuvj")


class ToneMap(NamedTuple):
    """From a signal to what an ordinary screen shows. The CUDA kernel reads these numbers, in order."""

    light: np.ndarray  # [LEVELS], linear; 1 is reference white
    gamut: np.ndarray  # [3, 3], to BT.709
    boost: float  # light is multiplied by its luminance to this power
    knee: float  # light above it is squeezed ever closer to 1, all channels alike so that the hue stays

    def apply(self, levels: np.ndarray) -> np.ndarray:
        """From [3, H, W] levels to 8 bits."""
        light = np.einsum("ij,jhw->ihw", self.gamut, self.light.take(levels)).clip(min=1e-9)
        if self.boost:
            light *= (0.2126 * light[0] + 0.7152 * light[1] + 0.0722 * light[2]) ** self.boost
        peak, room = light.max(axis=0), 1 - self.knee
        over = np.maximum(peak - self.knee, 1e-9)
        light *= (np.minimum(peak, self.knee) + room * over / (room + over)) / peak
        return (light ** (1 / GAMMA) * 255 + 0.5).astype(np.uint8)


def tone_key(frame: av.VideoFrame) -> tuple[int, bool] | None:
    """The arguments of `tone_map`, or None for a frame that needs none."""
    if frame.color_trc in (ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67):
        return frame.color_trc, frame.color_primaries != ColorPrimaries.BT709
    return (ColorTrc.BT709, True) if frame.color_primaries == ColorPrimaries.BT2020 else None


@cache
def tone_map(transfer: int, wide_gamut: bool) -> ToneMap:
    """For a transfer function, by its H.273 code, with BT.2020's primaries or BT.709's."""
    signal, boost, knee = np.linspace(0, 1, LEVELS), 0.0, _KNEE
    if transfer == ColorTrc.SMPTE2084:  # PQ (BT.2100, table 4)
        power = signal ** (1 / 78.84375)
        light = (np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
        light *= 10_000 / _REFERENCE_WHITE
    elif transfer == ColorTrc.ARIB_STD_B67:  # HLG (table 5), on the reference display of 1,000 cd/m2
        upper = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        light, boost = np.where(signal <= 0.5, signal**2 / 3, upper), 0.2
        light *= (1000 / _REFERENCE_WHITE) ** (1 / (1 + boost))
    else:
        light, knee = signal**GAMMA, 1.0
    gamut = np.array(_BT2020_TO_BT709 if wide_gamut else np.eye(3), dtype=np.float32)
    return ToneMap(light.astype(np.float32), gamut, boost, knee)
