"""Covers with no training: the frames that an image-text model finds closest to the story's text."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel
from fastdims.backbones.loading import loaded_once
from fastdims.covers.chooser import CoverChooser
from fastdims.covers.clearest import ClearestChooser
from fastdims.covers.faces import can_find_faces
from fastdims.covers.image_files import ImageFiles
from fastdims.covers.quality import SIDE, scaled_size
from fastdims.covers.shortlist import Shortlist
from fastdims.covers.survey import Survey
from fastdims.data.candidates import require
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story, each_or_error
from fastdims.io.keys import model_state
from fastdims.runtime.device import pick_device
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL
from fastdims.text.passages import passages

# News says what it is about at its start, and each passage costs a third as much as a frame.
_OPENING_CHARACTERS, _OPENING_PASSAGES = 2000, 4
_GOOD_PICTURE = "a striking news photograph with a clear subject"
_POOR_PICTURE = "a dark, blurry video frame, a logo or a title card"


class ImageTextChooser(CoverChooser):
    """Scores a frame by its cosine with the article's opening or, where there is none, with the summary.

    With no text that the model reads, it scores how much a frame looks like a good news photograph.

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

    @loaded_once
    def _images(self) -> ImageFiles:
        return ImageFiles(self.model.embed_images)

    @property
    def identity(self) -> object:
        if model_state(self.name) is None:
            _ = self.model  # a Hub model has no state until it is downloaded
        return self.name, model_state(self.name), self.device.type, can_find_faces()

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        if any(story.row.video or story.row.frames for story in stories):
            _ = self.model  # if it cannot load, that is no story's fault, so the error ends the call
        return each_or_error(lambda story: self._shortlist(story, count, keep=len(stories) == 1), stories)

    def _shortlist(self, story: Story, count: int, keep: bool) -> Shortlist:
        if not (story.row.video or story.row.frames):
            [features_only] = ClearestChooser().shortlist([story], count)
            return require(features_only)
        model = self.model
        query = cache(lambda subject: self._query(story, subject))
        if story.row.frames:
            shortlist, embeddings = self._images.read(story.row.frames)
            return replace(shortlist, scores=lambda subject: embeddings @ query(subject))

        from fastdims.video import probe

        survey, info = Survey(story.row.video, count, keep), probe(story.row.video)
        frames = survey.read(scaled_size(info.height, info.width, max(SIDE, model.image_side)))
        story.note(*frames.notes)
        shortlist, pictures = survey.shortlist(frames)
        embeddings = model.embed_images(pictures)
        return replace(
            shortlist,
            scores=lambda subject: embeddings @ query(subject),
            rescore=lambda subject, _, pictures: model.embed_images(pictures) @ query(subject),
        )

    def _query(self, story: Story, subject: str) -> Tensor:
        """[D]: what the frames' embeddings are multiplied by."""
        model, opening = self.model, subject.strip()[:_OPENING_CHARACTERS]
        if not opening:
            story.note("There is no text to match a cover with, so it was chosen by its looks alone.")
        elif not _can_read(model, opening):
            story.note(f"{model.name} cannot read the text, so the cover was chosen by its looks alone.")
        else:
            parts = passages(opening, model.reader.count, model.towers.text_limit)[:_OPENING_PASSAGES]
            return F.normalize(model.embed_texts(parts or [opening]).sum(0), dim=0)
        good, poor = model.embed_texts([_GOOD_PICTURE, _POOR_PICTURE])
        return good - poor


def _can_read(model: ImageTextModel, text: str) -> bool:
    try:
        model.reader.check(text)
    except InputError:
        return False
    return True
