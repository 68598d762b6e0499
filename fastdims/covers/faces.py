"""Faces and open eyes, by the Haar cascades that come with OpenCV. Without OpenCV none are found."""

import cmath
import math
import threading
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps, ImageStat
from torch import Tensor

from fastdims.backbones.loading import optional
from fastdims.covers.cropping import Box
from fastdims.errors import InputError

_FRONTAL, _PROFILE, _OPEN_EYE = "frontalface_alt2", "profileface", "eye_tree_eyeglasses"
_DETECTING = threading.Lock()  # a cascade holds the picture that it is searching
_WINDOW = 22  # pixels: pictures are scaled until the smallest face of interest has this side
_MIN_VOTES = 4  # overlapping detections, below which most are not faces
_TILT = 25  # degrees; a cascade allows about half of this either way
_TILTED_VOTE = 0.7  # tilted faces are rarer, so more of these detections are false
_OTHER_HUE = 5  # times as many votes are needed where the hue is not skin's, as under a stage light
_TALKING_HEAD = 1 / 8  # of the picture's shorter side; the eyes of a smaller face hardly show
_FACE_SIDE = 140  # pixels, at which eyes are looked for
_MIN_EYE_VOTES = 6  # with fewer in every frame, the eyes are hidden or turned away
_OPEN = 0.6  # of the most votes that the same eyes get


class Face(NamedTuple):
    """A face in a picture.

    Example:
        >>> [image.crop(face.box) for face in find_faces(image, smallest=0.1)]
    """

    box: Box
    """From the forehead to the chin."""
    votes: int
    """How many overlapping detections it had. More is surer."""


def can_find_faces() -> bool:
    """Whether an OpenCV with cascades is installed.

    Returns:
        False if `find_faces` and `open_eyes` find nothing in any picture.

    Example:
        >>> can_find_faces()
        True
    """
    return _cascade(_FRONTAL) is not None


def find_faces(image: Image.Image, smallest: float, any_pose: bool = False) -> list[Face]:
    """Find the faces in a picture.

    Args:
        image: Any picture.
        smallest: The side of the smallest face to find, as a share of the picture's shorter side.
        any_pose: Whether to look for profiles and tilted faces too, which is several times slower.

    Returns:
        The faces, largest first.

    Example:
        >>> find_faces(Image.open("interview.jpg"), smallest=0.1)
        [Face(box=Box(left=412, top=96, right=633, bottom=317), votes=31)]
    """
    scale = min(1, _WINDOW / (smallest * min(image.size)))
    size = max(1, round(scale * image.width)), max(1, round(scale * image.height))
    small = image.convert("RGB").resize(size, Image.Resampling.BILINEAR)
    grey = ImageOps.autocontrast(small.convert("L"), cutoff=1)
    found = _detect(_FRONTAL, grey)
    if any_pose:
        found += [*_detect(_PROFILE, grey), *_mirrored_profiles(grey)]
        found += [*_tilted(grey, _TILT), *_tilted(grey, -_TILT)]
    if _is_in_colour(small):
        found = [
            Face(box, votes if _has_hue_of_skin(small.crop(box.grown(-0.2))) else votes // _OTHER_HUE)
            for box, votes in found
        ]
    faces: list[Face] = []
    for box, votes in sorted(found, key=lambda face: -face.votes):
        box = Box._make(round(edge / scale) for edge in box)
        is_known = any(_holds_middle(face.box, box) or _holds_middle(box, face.box) for face in faces)
        if votes >= _MIN_VOTES and not is_known:
            faces.append(Face(box, votes))
    return sorted(faces, key=lambda face: -face.box.width)


def open_eyes(frames: Tensor, wanted: Tensor) -> Tensor:
    """Tell the frames of a talking head in which the eyes are open.

    Each frame is compared with the others, so the shape of a person's eyes and their glasses do not count.

    Args:
        frames: uint8 [N, 3, H, W], from a few seconds of one shot.
        wanted: bool [N]: those to judge.

    Returns:
        bool [N]: `wanted`, less the frames in which the largest face blinks, looks down or turns away.

    Example:
        >>> frames = read_frames("interview.mp4", range(100, 150, 5)).data
        >>> open_eyes(frames, torch.ones(10, dtype=torch.bool))
    """
    rows = wanted.nonzero()[:, 0].tolist()
    if len(rows) < 2 or not can_find_faces():
        return wanted
    images = {row: Image.fromarray(frames[row, 1].cpu().numpy()) for row in rows}  # green stands for grey
    tried = dict.fromkeys([rows[len(rows) // 2], rows[0], rows[-1]])
    if not (head := next((face for row in tried for face in find_faces(images[row], _TALKING_HEAD)), None)):
        return wanted
    votes = torch.zeros(len(frames))
    for row, image in images.items():
        nearby = image.crop(head.box.grown(0.6))
        if faces := find_faces(nearby, smallest=0.25):
            votes[row] = _open_eye_votes(nearby.crop(faces[0].box))
    return votes >= _OPEN * votes.max() if votes.max() >= _MIN_EYE_VOTES else wanted


def _open_eye_votes(face: Image.Image) -> int:
    """How many windows over the eyes a cascade takes for an open eye."""
    pixels = np.array(face.resize((_FACE_SIDE, _FACE_SIDE), Image.Resampling.BICUBIC))
    eyes = pixels[round(0.18 * _FACE_SIDE) : round(0.6 * _FACE_SIDE)]
    sides = {"minSize": (_FACE_SIDE // 7,) * 2, "maxSize": (_FACE_SIDE // 3,) * 2}
    with _DETECTING:
        return len(_cascade(_OPEN_EYE).detectMultiScale(eyes, scaleFactor=1.1, minNeighbors=0, **sides))


def _detect(name: str, grey: Image.Image) -> list[Face]:
    if (cascade := _cascade(name)) is None:
        return []
    with _DETECTING:
        boxes, votes = cascade.detectMultiScale2(
            np.array(grey), scaleFactor=1.12, minNeighbors=_MIN_VOTES - 1
        )
    return sorted(  # OpenCV's threads give them in any order
        Face(Box(left, top, left + width, top + height), int(count))
        for (left, top, width, height), count in zip(np.array(boxes).tolist(), votes, strict=True)
    )


def _mirrored_profiles(grey: Image.Image) -> Iterator[Face]:
    """The cascade knows one side of a face only."""
    for box, votes in _detect(_PROFILE, ImageOps.mirror(grey)):
        yield Face(box._replace(left=grey.width - box.right, right=grey.width - box.left), votes)


def _tilted(grey: Image.Image, degrees: float) -> Iterator[Face]:
    for box, votes in _detect(_FRONTAL, grey.rotate(degrees, Image.Resampling.BILINEAR)):
        from_centre = complex(box.left + box.right - grey.width, box.top + box.bottom - grey.height) / 2
        shift = from_centre * cmath.rect(1, math.radians(degrees)) - from_centre
        x, y = round(shift.real), round(shift.imag)
        yield Face(Box(box.left + x, box.top + y, box.right + x, box.bottom + y), round(_TILTED_VOTE * votes))


def _is_in_colour(image: Image.Image) -> bool:
    """False for black and white, even with a tint."""
    _, blue, red = ImageStat.Stat(image.convert("YCbCr")).stddev
    return max(blue, red) > 3


def _has_hue_of_skin(patch: Image.Image) -> bool:
    """Skin of every tone lies between red and orange. Its brightness is not asked."""
    luma, blue, red = ImageStat.Stat(patch.convert("YCbCr")).median
    redness, yellowness = red - 128, 128 - blue
    return redness > 0.04 * luma and yellowness < 2 * redness


def _holds_middle(box: Box, other: Box) -> bool:
    x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
    return box.left <= x <= box.right and box.top <= y <= box.bottom


@cache
def _cascade(name: str) -> Any:
    with suppress(InputError, ImportError):
        cv2 = optional("cv2")
        if hasattr(cv2, "CascadeClassifier"):  # since OpenCV 5, only its contrib wheels have it
            cascade = cv2.CascadeClassifier(f"{cv2.data.haarcascades}haarcascade_{name}.xml")
            return None if cascade.empty() else cascade
    return None
