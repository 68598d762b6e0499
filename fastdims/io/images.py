"""Image files, as the frames of a video come: upright uint8 RGB."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

from fastdims.errors import InputError


def open_image(path: Path | str) -> Image.Image:
    try:
        with Image.open(path, formats=("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")) as file:
            image = ImageOps.exif_transpose(file)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: not a readable image ({error})") from None
    if image.mode.startswith("I;16"):  # convert() would clip these to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image.convert("RGB")


def read_image(path: Path | str, size: tuple[int, int]) -> Tensor:
    """[3, height, width], stretched to fit."""
    image = open_image(path).resize(size[::-1], Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def to_image(frame: Tensor) -> Image.Image:
    return Image.fromarray(frame.permute(1, 2, 0).cpu().numpy())
