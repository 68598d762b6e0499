"""Covers with no training: the frames that an image-text model finds closest to the story's text."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import torch
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel
from fastdims.backbones.loading import loaded_once
from fastdims.covers.chooser import CANDIDATES_PER_COVER, CoverChooser
from fastdims.covers.clearest import clearest
from fastdims.covers.inspection import inspect_files, inspect_video, pictures_in_batches
from fastdims.covers.ranking import choose_covers
from fastdims.covers.shortlist import Shortlist
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story, each_or_error
from fastdims.io.keys import model_state
from fastdims.runtime.device import pick_device
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL

_CANDIDATES = 48
_SHORTLIST = 24  # of the candidates go through the model


class ImageTextChooser(CoverChooser):
    """Scores a frame by its cosine with the article or, where there is none, with the summary.

    Args:
        model: A loaded model, or the name of one, which then loads when a picture first needs it.
        device: For a model that is given by name. By default a GPU, if there is one.

    Example:
        >>> Summarizer(LeadWriter(), ImageTextChooser("google/siglip2-base-patch16-224"))
    """

    uses = frozenset({"image_text_model"})
    window = 64  # each shortlist holds its thumbnails until the summaries are written

    def __init__(
        self, model: ImageTextModel | str = DEFAULT_IMAGE_TEXT_MODEL, device: torch.device | str | None = None
    ) -> None:
        if isinstance(model, ImageTextModel):
            self.model, self.name, self.device = model, model.name, model.device
        else:
            self.name, self.device = model, pick_device(device)

    @classmethod
    def load(cls, options: Options) -> Self:
        return cls(options.image_text_model or DEFAULT_IMAGE_TEXT_MODEL, options.device)

    @loaded_once
    def model(self) -> ImageTextModel:
        return ImageTextModel(self.name, self.device)

    @property
    def identity(self) -> object:
        if model_state(self.name) is None:
            _ = self.model  # a Hub model has no state until it is downloaded
        return self.name, model_state(self.name), self.device.type

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        if any(story.row.video or story.row.frames for story in stories):
            _ = self.model  # if it cannot load, that is no story's fault, so the error ends the call
        return each_or_error(lambda story: self._shortlist(story, count, keep=len(stories) == 1), stories)

    def _shortlist(self, story: Story, count: int, keep: bool) -> Shortlist:
        if not (story.row.video or story.row.frames):
            return clearest(story, count, keep)
        model = self.model
        model.reader.check(story.row.content, "the article")
        if story.row.video:
            wanted = max(_CANDIDATES, CANDIDATES_PER_COVER * count)
            candidates, pictures = inspect_video(story, wanted, model.image_side, keep)
            assert candidates.looks
            sharpest = choose_covers(candidates.looks.sharpness, candidates.looks, max(_SHORTLIST, 2 * count))
            shortlist, embeddings = candidates.rows(sharpest), model.embed_images(pictures[sharpest])
        else:
            shortlist = inspect_files(story.row.frames)
            embeddings = torch.cat(
                [model.embed_images(part) for part in pictures_in_batches(story.row.frames)]
            )

        def cosines(subject: str) -> Tensor | None:
            if not subject:
                story.note("There is no text to match a cover with: these are only the clearest frames.")
                return None
            if not story.row.content:
                model.reader.check(subject, "the summary")
            return embeddings @ model.embed_texts([subject])[0]

        return replace(shortlist, scores=cosines)
