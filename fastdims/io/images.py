"""Image files, as the frames of a video come: upright uint8 RGB."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastdims.errors import InputError
from fastdims.io.media import IMAGE_FORMATS

_DARK = 64  # of 255: too dark to be seen on black


def open_image(path: Path | str) -> Image.Image:
    """Open an image file as a viewer sees it.

    Args:
        path: A JPEG, PNG, WebP, GIF, BMP, TIFF or AVIF file.

    Returns:
        An upright RGB image, with transparent parts replaced by a plain ground.

    Example:
        >>> open_image("photo.jpg").mode
        'RGB'
    """
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as file:
            image = ImageOps.exif_transpose(file)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from None
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        return Image.fromarray(flatten(np.asarray(image.convert("RGBA"))))
    return image.convert("RGB")


def flatten(rgba: np.ndarray) -> np.ndarray:
    """Lay a picture on black, or on white if what it shows is too dark for that.

    Args:
        rgba: uint8 [H, W, 4], not premultiplied.

    Returns:
        uint8 [H, W, 3].

    Example:
        >>> flatten(np.array([[[255, 0, 0, 255], [0, 255, 0, 0]]], np.uint8)).tolist()
        [[[255, 0, 0], [0, 0, 0]]]
    """
    sample = rgba[:: max(len(rgba) // 64, 1), :: max(rgba.shape[1] // 64, 1)]
    opacity = sample[..., 3] / 255
    is_dark = (sample[..., :3].max(axis=-1) * opacity).sum() < _DARK * opacity.sum()
    picture = Image.fromarray(np.ascontiguousarray(rgba))
    ground = Image.new("RGB", picture.size, "white" if is_dark else "black")
    ground.paste(picture, mask=picture)
    return np.array(ground)


def read_image(path: Path | str, size: tuple[int, int]) -> Tensor:
    """Read an image file, stretched to a size.

    Args:
        path: As for `open_image`.
        size: (height, width).

    Returns:
        uint8 [3, height, width].

    Example:
        >>> read_image("photo.jpg", (64, 128)).shape
        torch.Size([3, 64, 128])
    """
    height, width = size
    image = open_image(path).resize((width, height), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(frame: Tensor) -> Image.Image:
    """Turn a frame into a Pillow image.

    Args:
        frame: uint8 [3, H, W], on any device.

    Returns:
        An RGB image.

    Example:
        >>> to_image(read_frames("news.mp4", [0]).data[0]).save("first.jpg")
    """
    return Image.fromarray(frame.permute(1, 2, 0).cpu().numpy())
