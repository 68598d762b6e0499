"""Where a picture's subject is: its faces, or else what stands out from its background."""

from functools import cache

import numpy as np
from PIL import Image, ImageFilter

from fastdims.covers.cropping import Box
from fastdims.covers.faces import Face, can_find_faces, find_faces
from fastdims.runtime.progress import log

_SMALLEST_FACE = 1 / 12  # of the picture's shorter side
_SURE_VOTES = 10
_MINOR = 0.3  # of the main face's weight: a passer-by does not move the crop
_HEAD = 0.2  # of a face's side, which hair and ears add all around it
_FACE_HEIGHT = 0.4  # from the top of a crop, where photographers put a face
_DETAIL_SIDE, _MAP_SIDE = 192, 64
_CENTRE_SPREAD = 0.3  # of the picture: the camera was usually aimed at the subject
_TEMPERED = 0.7  # a power, so that a bright window does not outweigh a large subject
_YCBCR_WEIGHTS = np.array([0.6, 1.5, 1.5], np.float32)  # shadows change the brightness of one surface


class Subject:
    """The faces and the saliency of one picture, from which crops of any size are placed.

    Args:
        image: The picture.

    Example:
        >>> image.crop(Subject(image).box(width=405, height=720))
    """

    def __init__(self, image: Image.Image) -> None:
        if not can_find_faces():
            _warn_of_missing_faces()
        self.width, self.height = image.size
        self.faces = find_faces(image, _SMALLEST_FACE, any_pose=True)
        self.saliency = _saliency(image.convert("RGB"))

    def box(self, width: int, height: int) -> Box:
        """Place a crop that spans the picture one way.

        Args:
            width: In pixels.
            height: In pixels. It is the picture's own, unless `width` is.

        Returns:
            The box that holds the main faces whole and cuts no other, or else most of what stands out.

        Example:
            >>> Subject(image).box(width=image.height, height=image.height)
        """
        heads = [face.box.grown(_HEAD) for face in self.faces]
        if width < self.width:
            spans = [(head.left, head.right) for head in heads]
            left = self._offset(width, self.width, self.saliency.sum(0), spans, face_at=0.5)
            return Box(left, 0, left + width, height)
        spans = [(head.top, head.bottom) for head in heads]
        top = self._offset(height, self.height, self.saliency.sum(1), spans, face_at=_FACE_HEIGHT)
        return Box(0, top, width, top + height)

    def _offset(
        self, size: int, extent: int, saliency: np.ndarray, heads: list[tuple[int, int]], face_at: float
    ) -> int:
        """Along one axis: the start of the best `size` pixels of `extent`."""
        offsets = np.unique(np.linspace(0, extent - size, 201).round())[:, None]  # [O, 1]
        # A subject in the middle of a crop counts for more than one at its edge.
        in_crop = ((np.arange(len(saliency)) + 0.5) * extent / len(saliency) - offsets) / size
        merits = np.sqrt((4 * in_crop * (1 - in_crop)).clip(min=0)) @ saliency
        merits /= merits.max() or 1
        if heads:
            starts, ends = np.clip(heads, 0, extent).T  # [F]
            weights = np.array([_weight(face) for face in self.faces], float)
            weights /= weights.max()
            overlap = np.minimum(ends, offsets + size) - np.maximum(starts, offsets)
            held = overlap.clip(min=0) / np.minimum(ends - starts, size).clip(min=1)  # [O, F]
            whole, cut = held > 0.97, (held > 0.15) & (held <= 0.97)
            framed = whole & (weights >= _MINOR)
            first, last = np.where(framed, starts, extent).min(1), np.where(framed, ends, 0).max(1)
            off_centre = abs(((first + last) / 2 - offsets[:, 0]) / size - face_at)
            framing = np.where(framed.any(1), 1 - off_centre, 0)
            # One faint detection may be no face at all, and then it only competes with the saliency.
            trust = min(1, max(face.votes for face in self.faces) / _SURE_VOTES) ** 2
            merits += 3 * trust * ((whole - 0.5 * cut) @ weights**2 + framing)
        return int(offsets[merits.argmax(), 0])


def _weight(face: Face) -> float:
    return face.box.width * min(1, face.votes / _SURE_VOTES)


def _saliency(image: Image.Image) -> np.ndarray:
    """[_MAP_SIDE, _MAP_SIDE]: high where there is sharp detail, in colours that the border lacks."""
    small = image.resize((_DETAIL_SIDE, _DETAIL_SIDE), Image.Resampling.BILINEAR)
    edges = abs(_colours(small) - _colours(small.filter(ImageFilter.GaussianBlur(1.5))))
    step = _DETAIL_SIDE // _MAP_SIDE
    detail = edges.sum(2).reshape(_MAP_SIDE, step, _MAP_SIDE, step).mean((1, 3))

    colours = _colours(small.reduce(step))
    border = np.concatenate([colours[1], colours[:, 1], colours[:, -2]])  # a subject often meets the bottom
    to_border = np.linalg.norm(colours[:, :, None] - border, axis=-1)
    rarity = np.quantile(to_border, 0.15, axis=-1)

    positions = (np.arange(_MAP_SIDE) + 0.5) / _MAP_SIDE - 0.5
    centre = np.exp(-0.5 * (positions / _CENTRE_SPREAD) ** 2)
    # The constants leave only the centre's pull on a plain picture.
    return ((detail + 0.05) * (rarity + 1)) ** _TEMPERED * centre * centre[:, None]


def _colours(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("YCbCr"), np.float32) * _YCBCR_WEIGHTS


@cache
def _warn_of_missing_faces() -> None:
    log.warning("Crops follow faces only with OpenCV's cascades: install fastdims with its [concepts] extra.")
