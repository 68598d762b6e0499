"""Image files as the candidates for a cover."""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastdims.covers.cover import Cover
from fastdims.covers.quality import Looks, inspect_images
from fastdims.covers.shortlist import Shortlist
from fastdims.io.images import open_image
from fastdims.io.keys import file_state

_IMAGES_AT_ONCE = 32  # a row may have thousands
_LONGEST_SIDE = 960  # no model or check needs more
_REMEMBERED = 2048  # images, of about 30 KB each


class _Seen(NamedTuple):
    looks: Looks
    embedding: Tensor


class ImageFiles:
    """Judges and embeds image files. Rows often share them, so it remembers the latest.

    Args:
        embed: From N pictures, each uint8 [3, H, W], to [N, D]. By default D is 0.

    Example:
        >>> shortlist, embeddings = ImageFiles(model.embed_images).read(["a.jpg", "b.jpg"])
    """

    def __init__(self, embed: Callable[[list[Tensor]], Tensor] | None = None) -> None:
        self._embed = embed
        self._remembered: OrderedDict[object, _Seen] = OrderedDict()
        self._remembering = threading.Lock()

    def read(self, files: Sequence[str]) -> tuple[Shortlist, Tensor]:
        """Make candidates of images.

        Args:
            files: N of them.

        Returns:
            The candidates, with no scores, and their embeddings [N, D].

        Example:
            >>> shortlist, _ = ImageFiles().read(["a.jpg", "b.jpg"])
        """
        keys = {file: (Path(file).absolute(), file_state(file)) for file in files}
        with self._remembering:
            seen = {file: self._remembered[key] for file, key in keys.items() if key in self._remembered}
        new = [file for file in keys if file not in seen]
        for start in range(0, len(new), _IMAGES_AT_ONCE):
            batch = new[start : start + _IMAGES_AT_ONCE]
            pictures = [_picture(file) for file in batch]
            looks = inspect_images(pictures)
            embeddings = self._embed(pictures) if self._embed else torch.zeros(len(batch), 0)
            seen |= {
                file: _Seen(looks.rows([row]), embeddings[row].clone()) for row, file in enumerate(batch)
            }
        with self._remembering:
            for file, key in keys.items():
                self._remembered[key] = seen[file]
                self._remembered.move_to_end(key)
            while len(self._remembered) > _REMEMBERED:
                self._remembered.popitem(last=False)
        frames = [Cover(Path(file), index, seconds=None, score=None) for index, file in enumerate(files)]
        looks = Looks.joined([seen[file].looks for file in files])
        return Shortlist(frames, looks), torch.stack([seen[file].embedding for file in files])


def _picture(file: str) -> Tensor:
    image = open_image(file)
    image.thumbnail((_LONGEST_SIDE, _LONGEST_SIDE))
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)
