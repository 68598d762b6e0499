"""The candidate frames of videos, images and feature files, through the backbone."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.backbone import Backbone, ImageTextBackbone
from fastdims.backbones.image_text import ImageTextModel
from fastdims.data.manifest import MAX_FRAMES, Row
from fastdims.errors import InputError
from fastdims.io.images import read_image
from fastdims.settings import PRECOMPUTED, FrameSettings

if TYPE_CHECKING:
    from fastdims.video import Frames, Sampler

T = TypeVar("T")

REMEMBERED_BYTES = 2**27
"""Rows often share images, so the features of the latest are kept."""


class Candidates(NamedTuple):
    """The N candidate frames of one file or row."""

    features: Tensor
    """float16 [N, F]."""
    pixels: Tensor | None = None
    """uint8 [N, 3, H, W]."""
    indices: Sequence[int] = ()
    """Of a video's frames, as are `seconds`."""
    seconds: Sequence[float] = ()
    notes: Sequence[str] = ()
    """What a user should know of the file, such as that it ends early."""

    @classmethod
    def of_video(cls, frames: "Frames", rows: slice = slice(None)) -> "Candidates":
        """As a `Decoder` gives them: with the pixels in `features`, for the backbone to replace."""
        return cls(
            frames.data[rows], indices=frames.indices[rows], seconds=frames.seconds[rows], notes=frames.notes
        )


Found = dict[str, Candidates | InputError]
Decoder = Callable[[list[str]], Iterator[tuple[str, Candidates | InputError]]]
"""Yields each video's name with its frames, at the size that the backbone takes."""


class CandidateReader:
    """Reads rows' files and turns their pictures into features. No image may change while a reader lives.

    Args:
        settings: Which frames to take, and at what size.
        device: Where the backbone is.
        backbone: Called when a picture first needs it.
        keep_pixels: Whether to give the pictures beside their features.
        decode: Stands in for the sampler of `settings`.

    Example:
        >>> reader = CandidateReader(settings, device, lambda: backbone, keep_pixels=False)
        >>> candidates_of(row, reader.read([row])).features
    """

    def __init__(
        self,
        settings: FrameSettings,
        device: torch.device,
        backbone: Callable[[], Backbone],
        keep_pixels: bool,
        decode: Decoder | None = None,
    ):
        self.settings, self.device, self._load_backbone = settings, device, backbone
        self.keep_pixels, self._decode = keep_pixels, decode
        self._size = settings.height, settings.width
        self._batch = 256 if device.type == "cuda" else 10
        self._images: dict[str, Candidates] = {}

    @cached_property
    def backbone(self) -> Backbone:
        return self._load_backbone()

    def read(self, rows: Sequence[Row], advance: Callable[[float], None] = lambda share: None) -> Found:
        """Every file that the rows name, once each. `advance` is told each share of the work."""
        found: Found = {row.features: _read_features(row.features) for row in rows if row.features}
        videos = dict.fromkeys(row.video for row in rows if row.video)
        images = dict.fromkeys(file for row in rows for file in (*row.frames, row.cover) if file)
        if self.settings.backbone == PRECOMPUTED:
            cause = "the model takes precomputed features, not pictures"
            found |= {file: InputError(f"{file}: {cause}") for file in videos | images}
            videos = {}
        found |= {file: self._images[file] for file in images if file in self._images}
        new = [file for file in images if file not in found]
        decoded_videos = (self._decode or self._decode_videos)(list(videos)) if videos else iter(())
        for files in (decoded_videos, self._decode_images(new)):
            for file, candidates in self._encode(files):
                found[file] = candidates
                advance(1 / (len(videos) + len(new)))
        if not (videos or new):
            advance(1)
        self._remember((file, found[file]) for file in new)
        return found

    def embed(self, articles: Sequence[str]) -> Tensor | None:
        """[R, F] in the space of the frames' features, if the backbone reads text."""
        model = self._image_text() if articles else None
        return None if model is None else model.embed_texts(articles).cpu()

    def check(self, article: str) -> None:
        """Refuses a language that an image-text backbone cannot read."""
        if model := self._image_text():
            model.reader.check(article, "the article")

    def _image_text(self) -> ImageTextModel | None:
        if self.settings.backbone != PRECOMPUTED and isinstance(self.backbone, ImageTextBackbone):
            return self.backbone.model
        return None

    def _decode_videos(self, files: list[str]) -> Iterator[tuple[str, Candidates | InputError]]:
        from fastdims.video import read_many

        sampler = sampler_of(self.settings)
        decoded = read_many(((file, sampler) for file in files), size=self._size, device=self.device)
        for file, frames in zip(files, decoded, strict=True):
            yield file, frames if isinstance(frames, InputError) else Candidates.of_video(frames)

    def _decode_images(self, files: list[str]) -> Iterator[tuple[str, Candidates | InputError]]:
        def decode(file: str) -> Candidates | InputError:
            try:
                return Candidates(read_image(file, self._size)[None])
            except InputError as error:
                return error

        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            for start in range(0, len(files), 256):
                part = files[start : start + 256]
                yield from zip(part, pool.map(decode, part), strict=True)

    def _encode(
        self, decoded: Iterator[tuple[str, Candidates | InputError]]
    ) -> Iterator[tuple[str, Candidates | InputError]]:
        """Replaces the pixels in `features` with features, a full batch at a time."""
        while True:
            waiting: dict[str, Candidates] = {}
            frames = 0
            for file, candidates in decoded:
                if isinstance(candidates, InputError):
                    yield file, candidates
                    continue
                waiting[file] = candidates
                if (frames := frames + len(candidates.features)) >= self._batch:
                    break
            if not waiting:
                return
            pixels = [candidates.features for candidates in waiting.values()]
            batches = torch.cat(pixels).to(self.device).split(2 * self._batch)
            features = torch.cat([self.backbone.features(batch) for batch in batches])
            for file, own, kept in zip(waiting, features.split(list(map(len, pixels))), pixels, strict=True):
                pictures = kept.to("cpu", copy=True) if self.keep_pixels else None
                yield file, waiting[file]._replace(features=own, pixels=pictures)

    def _remember(self, images: Iterable[tuple[str, Candidates | InputError]]) -> None:
        self._images |= {file: image for file, image in images if isinstance(image, Candidates)}
        if self._images:
            one = next(iter(self._images.values()))
            room = REMEMBERED_BYTES // (1024 + one.features.nbytes + getattr(one.pixels, "nbytes", 0))
            self._images = dict(list(self._images.items())[-room:])


def sampler_of(settings: FrameSettings) -> "Sampler":
    """Picks the frames of a video that a model with these settings sees."""
    from fastdims.video import Evenly, EveryNth

    if settings.sampler == "every_nth":
        return EveryNth(settings.step, settings.count, settings.tolerance)
    return Evenly(settings.count, settings.tolerance)


def candidates_of(row: Row, found: Found) -> Candidates:
    """All of a row's frames. Raises the error of a file that could not be read."""
    parts = [require(found[file]) for file in row.files]
    if len(parts) == 1:
        return parts[0]
    pixels = [part.pixels for part in parts if part.pixels is not None]
    return Candidates(torch.cat([part.features for part in parts]), torch.cat(pixels) if pixels else None)


def require(outcome: T | InputError) -> T:
    """Raises an error that was held in the place of a value."""
    if isinstance(outcome, InputError):
        raise outcome
    return outcome


def cosine(frames: Tensor, other: Tensor) -> Tensor:
    """[N]: of each of the frames [N, F] with one vector."""
    return torch.cosine_similarity(frames.float(), other.float().view(1, -1))


def similarities(features: Iterable[Tensor], articles: Tensor) -> Tensor:
    """[R, N]: the cosine of each article and each of its frames, then zeros."""
    return pad_sequence([cosine(*pair) for pair in zip(features, articles, strict=True)], batch_first=True)


def _read_features(file: str) -> Candidates | InputError:
    try:
        with open(file, "rb") as stream:  # noqa: PTH123
            array = np.lib.format.read_array(stream)
    except FileNotFoundError:
        return InputError(f"{file}: no such file")
    except (OSError, ValueError, MemoryError) as error:
        return InputError(f"{file}: not a readable .npy file ({error})")
    if array.ndim != 2 or not array.size or len(array) > MAX_FRAMES or array.dtype.kind not in "fiu":
        wanted = f"numbers of shape [frames, size], with at most {MAX_FRAMES:,} frames"
        return InputError(f"{file}: features must be {wanted}, not {array.dtype} {list(array.shape)}")
    features = torch.from_numpy(array if array.dtype == np.float16 else array.astype(np.float32)).half()
    if not features.sum(dtype=torch.float32).isfinite():
        return InputError(f"{file}: a feature is NaN, or beyond the 65,504 that float16 holds")
    return Candidates(features)
