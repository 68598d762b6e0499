"""Covers from a trained DIMS model."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import torch
from torch import Tensor

from fastdims.backbones.backbone import ImageTextBackbone
from fastdims.covers.chooser import CoverChooser
from fastdims.covers.clearest import ClearestChooser
from fastdims.covers.cover import Cover
from fastdims.covers.faces import can_find_faces
from fastdims.covers.image_files import ImageFiles
from fastdims.covers.quality import SIDE
from fastdims.covers.shortlist import Shortlist
from fastdims.covers.survey import Survey
from fastdims.data.candidates import Candidates, require, sampler_of, similarities
from fastdims.data.vocabulary import Texts
from fastdims.errors import InputError
from fastdims.inference.parts import Options
from fastdims.inference.story import Story, each_or_error
from fastdims.inference.trained import Reading, TrainedModel
from fastdims.model.batch import Batch

if TYPE_CHECKING:
    from fastdims.video import Frames, Sampler

_PICTURES_AT_ONCE = 20


class DIMSChooser(CoverChooser):
    """Scores frames with a DIMS model. One that was not trained on covers gives the clearest, with a note.

    The summary is written from the frames that the model was trained to see. Frames of the other shots join
    them only to be scored as covers.

    Args:
        model: If a `DIMSWriter` has the same one, it runs once for both.

    Example:
        >>> Summarizer.from_pretrained("model", writer="lead", chooser="dims")(article, "clip.mp4").covers
    """

    uses = frozenset({"model"})

    def __init__(self, model: TrainedModel) -> None:
        self.model, self.window = model, model.window

    @classmethod
    def load(cls, options: Options) -> Self:
        return cls(options.trained)

    @property
    def identity(self) -> object:
        return self.model.identity, can_find_faces()

    def shortlist(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        unscored = []
        for story in stories:
            if not self.model.settings.model.chooses_cover:
                story.note("The model was not trained to choose covers: these are only the clearest frames.")
                unscored.append(story)
            elif not (story.text.strip() or story.seen):
                story.note("There is no text to match a cover with: these are only the clearest frames.")
                unscored.append(story)
        found = dict(zip(unscored, ClearestChooser().shortlist(unscored, count), strict=True))
        scored = [story for story in stories if story not in found]
        found |= zip(scored, self._scored(scored, count), strict=True)
        return [found[story] for story in stories]

    def _scored(self, stories: Sequence[Story], count: int) -> list[Shortlist | InputError]:
        decoder = _SurveyingDecoder(self.model, count, keep=len(stories) == 1)
        images = ImageFiles()

        def scored(story: Story, outcome: Reading | InputError) -> Shortlist:
            reading = require(outcome)
            if story.row.video:
                return _CoverScorer(self.model, reading, decoder.surveyed[story.row.video]).shortlist()
            if story.row.frames:
                shortlist, _ = images.read(story.row.frames)
            else:
                shortlist = Shortlist(
                    [Cover(None, index, None, None) for index in range(reading.frame_count)]
                )
            return replace(shortlist, scores=reading.cover_scores)

        return each_or_error(scored, stories, self.model.read(stories, decoder))


class _Surveyed(NamedTuple):
    shortlist: Shortlist
    added: dict[int, Tensor]
    """By frame index, the features of the candidates that are not among the model's usual frames."""


@dataclass
class _SurveyingDecoder:
    """Decodes a model's usual frames of each video, and surveys the video in the same pass."""

    model: TrainedModel
    count: int
    keep: bool
    surveyed: dict[str, _Surveyed] = field(default_factory=dict)

    def __call__(self, videos: list[str]) -> Iterator[tuple[str, Candidates | InputError]]:
        from fastdims.video import read_many

        settings = self.model.settings.frames

        def read(jobs: list[tuple[str, "Sampler"]]) -> Iterator["Frames | InputError"]:
            size = settings.height, settings.width
            return read_many(jobs, size=size, device=self.model.device, preview=SIDE)

        surveys = [Survey(video, self.count, self.keep, required=sampler_of(settings)) for video in videos]
        for survey, frames in zip(surveys, read([(survey.video, survey) for survey in surveys]), strict=True):
            if isinstance(frames, InputError):  # damage among the other frames must not cost the summary
                [frames] = read([(survey.video, survey.required_frames)])
            [candidates] = each_or_error(
                lambda one, found: self._usual(one, require(found)), [survey], [frames]
            )
            yield survey.video, candidates

    def _usual(self, survey: Survey, frames: "Frames") -> Candidates:
        usual = Candidates.of_video(frames, slice(survey.required_count))
        shortlist, pictures = survey.shortlist(frames)
        added = {
            frame.index: row for row, frame in enumerate(shortlist.frames) if frame.index not in usual.indices
        }
        features = _features(self.model, pictures[list(added.values())]).unbind() if added else ()
        self.surveyed[survey.video] = _Surveyed(shortlist, dict(zip(added, features, strict=True)))
        return usual


class _CoverScorer:
    """Runs the model without its search, on other frames than those that the summary came from."""

    def __init__(self, model: TrainedModel, reading: Reading, surveyed: _Surveyed) -> None:
        assert reading.candidates
        self.model, self.reading, self.surveyed = model, reading, surveyed
        known = (
            dict(zip(reading.candidates.indices, reading.candidates.features, strict=True)) | surveyed.added
        )
        self.features = torch.stack([known[frame.index] for frame in surveyed.shortlist.frames])

    def shortlist(self) -> Shortlist:
        scores = self._scores(self.features[None])[0] if self.surveyed.added else self.reading.cover_scores
        return replace(self.surveyed.shortlist, scores=scores, rescore=self._rescore)

    def _rescore(self, subject: str, number: int, pictures: Tensor) -> Tensor:
        """A frame's score depends on those around it, so each picture takes the candidate's place in turn."""
        sequences = self.features.repeat(len(pictures), 1, 1)
        sequences[:, number] = _features(self.model, pictures)
        return self._scores(sequences)[:, number]

    @torch.no_grad()
    def _scores(self, sequences: Tensor) -> Tensor:
        """From features [K, N, F] to [K, N]."""
        rows, frame_count, _ = sequences.shape
        words = self.reading.article.words
        source, _ = self.model.folder.vocabulary.encode(Texts.of([words] * rows, [[]] * rows), len(words), 0)
        article = self._article_embedding
        batch = Batch(
            source=torch.from_numpy(source).long().contiguous(),
            source_length=torch.full((rows,), len(words)),
            frames=sequences,
            frame_count=torch.full((rows,), frame_count),
            similarity=None if article is None else similarities(sequences, article.expand(rows, -1)),
        ).to(self.model.device)
        network = self.model.loaded.predictor.model
        return network.selector(network.encode(batch), batch).cpu()

    @cached_property
    def _article_embedding(self) -> Tensor | None:
        if not isinstance(backbone := self.model.backbone, ImageTextBackbone):
            return None
        return backbone.model.embed_texts([self.reading.story.text]).cpu()


def _features(model: TrainedModel, pictures: Tensor) -> Tensor:
    batches = pictures.to(model.device).split(_PICTURES_AT_ONCE)
    return torch.cat([model.backbone.features(batch) for batch in batches])
