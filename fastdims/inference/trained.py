"""Runs a DIMS model over stories. One run serves both its writer and its cover chooser."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from itertools import groupby, islice

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.backbone import Backbone
from fastdims.backbones.loading import loaded_once
from fastdims.data.candidates import (
    CandidateReader,
    Candidates,
    Decoder,
    Found,
    candidates_of,
    similarities,
)
from fastdims.data.vocabulary import Texts
from fastdims.errors import InputError
from fastdims.inference.story import Attention, Story, each_or_error
from fastdims.io.images import to_image
from fastdims.io.keys import model_state
from fastdims.model.batch import Batch
from fastdims.model.config import PAD
from fastdims.store.folder import LoadedModel, ModelFolder
from fastdims.text.spelling import Article

_FRAMES_A_ROW = 32  # a batch holds at most this many frames for each row of a full batch
_FEW_KNOWN_WORDS = 0.2


@dataclass
class Reading:
    """What the model made of one story."""

    story: Story
    article: Article
    candidates: Candidates | None = None
    summaries: list[list[str]] = field(default_factory=list)
    """Best first, each as its words with any space before them."""
    copied: list[tuple[str, float]] | None = None
    cover_scores: Tensor | None = None
    """[N], for the candidates."""

    @property
    def frame_count(self) -> int:
        return len(self.candidates.features) if self.candidates else 0


class TrainedModel:
    """A DIMS model's folder, loaded on a device. Its backbone loads when a picture first needs it."""

    def __init__(self, folder: ModelFolder, device: torch.device) -> None:
        self.folder, self.settings, self.device = folder, folder.settings, device
        self._files = model_state(folder.path)
        self.loaded = LoadedModel(folder, folder.weights(), device)
        self.window = self.loaded.batch_size * (1 if self.settings.model.sees_video else 8)

    @loaded_once
    def backbone(self) -> Backbone:
        return self.loaded.tuned_backbone or self.folder.load_backbone(self.device)

    @property
    def identity(self) -> object:
        """JSON that changes whenever its results would."""
        backbone = self.folder.backbone and self.folder.backbone.as_key()
        return asdict(self.settings), self._files, backbone, self.device.type

    def read(self, stories: Sequence[Story], decode: Decoder | None = None) -> list[Reading | InputError]:
        """Runs the model on those stories that it has not yet read.

        Args:
            stories: Each keeps its reading, and gains the model's notes.
            decode: Gives the videos' frames, in place of the model's own sampler.

        Returns:
            For each story, its reading or else the reason why it has none.
        """
        if new := [story for story in stories if self not in story.shared]:
            keep_pixels = any(story.explain for story in new)
            reader = CandidateReader(
                self.settings.frames, self.device, lambda: self.backbone, keep_pixels, decode
            )
            rows = [story.row._replace(cover="") for story in new]
            found = reader.read(rows) if self.settings.model.sees_video else {}
            readings = each_or_error(lambda story: self._inputs(story, reader, found), new)
            for group in self._groups([reading for reading in readings if isinstance(reading, Reading)]):
                self._predict(group, reader)
            for story, reading in zip(new, readings, strict=True):
                story.shared[self] = reading
        return [story.shared[self] for story in stories]

    def _inputs(self, story: Story, reader: CandidateReader, found: Found) -> Reading:
        row, config = story.row, self.settings.model
        article = Article(f"{story.seen} {story.text}", self.settings.text.source_length)
        if not article.words:
            raise InputError("a DIMS model needs an article")
        reading = Reading(story, article)
        if article.length > len(article.words):
            story.note(
                f"The article has {article.length:,} words; the model read the first {len(article.words)}."
            )
        if (share := self.folder.vocabulary.known_share(article.words)) < _FEW_KNOWN_WORDS:
            story.note(f"The model knows only {share:.0%} of the article's words: is it in another language?")
        if config.sees_video and not row.files:
            story.note("The model was trained with video, and was given none.")
        elif config.sees_video:
            reader.check(story.text)
            reading.candidates = candidates_of(row, found)
            story.note(*reading.candidates.notes)
            if (size := reading.candidates.features.shape[1]) != config.frame_feature_size:
                wanted = config.frame_feature_size
                raise InputError(f"{row.files[0]}: {size} features a frame, and the model takes {wanted}")
        return reading

    def _groups(self, readings: list[Reading]) -> Iterator[list[Reading]]:
        """Batches of like size, so that one long video does not pad all the others to its length."""

        def padded_frames(reading: Reading) -> int:
            return max(_FRAMES_A_ROW, 1 << (reading.frame_count - 1).bit_length())

        readings = sorted(readings, key=lambda reading: (padded_frames(reading), reading.article.length))
        for frames, alike in groupby(readings, padded_frames):
            while group := list(islice(alike, max(1, self.loaded.batch_size * _FRAMES_A_ROW // frames))):
                yield group

    def _predict(self, group: list[Reading], reader: CandidateReader) -> None:
        prediction = self.loaded(self._batch(group, reader))
        for index, reading in enumerate(group):
            article = reading.article
            summaries = [] if prediction.tokens is None else prediction.tokens[index].tolist()
            reading.summaries = [
                article.spell(self.folder.vocabulary.decode(ids, article.words)) for ids in summaries
            ]
            if prediction.cover_scores is not None and reading.candidates:
                reading.cover_scores = prediction.cover_scores[index, : reading.frame_count]
            if reading.story.explain:
                self._explain(reading, summaries[0] if summaries else [], reader)

    def _batch(self, group: list[Reading], reader: CandidateReader) -> Batch:
        texts = Texts.of([reading.article.words for reading in group], [[]] * len(group))
        source, _ = self.folder.vocabulary.encode(texts, int(texts.content_length.max()), 0)
        batch = Batch(
            source=torch.from_numpy(source).long().contiguous(),
            source_length=torch.from_numpy(texts.content_length).long(),
        )
        if not any(reading.candidates for reading in group):
            return batch
        no_frames = torch.zeros(0, self.settings.model.frame_feature_size, dtype=torch.float16)
        features = [reading.candidates.features if reading.candidates else no_frames for reading in group]
        articles = reader.embed([reading.story.text for reading in group])
        return batch._replace(
            frames=pad_sequence(features, batch_first=True),
            frame_count=torch.tensor([reading.frame_count for reading in group]),
            similarity=None if articles is None else similarities(features, articles),
        )

    def _explain(self, reading: Reading, summary: list[int], reader: CandidateReader) -> None:
        batch = self._batch([reading], reader)
        if target := [token for token in summary if token != PAD]:
            batch = batch._replace(target=torch.tensor([target]))
        explanation = self.loaded.predictor.model.explain(batch.to(self.device))
        if explanation.copied is not None:
            reading.copied = list(zip(reading.summaries[0], explanation.copied[0].tolist(), strict=True))
        if explanation.word_segment is not None and reading.candidates:
            reading.story.attention = _attention(
                reading.article,
                reading.candidates,
                weights=explanation.word_segment[0].T,
                segment_length=self.settings.model.segment_length,
            )


def _attention(article: Article, candidates: Candidates, weights: Tensor, segment_length: int) -> Attention:
    words = [
        f" {word}" if spaced else word for spaced, word in zip(article.spaced, article.words, strict=True)
    ]
    attention = Attention(words, weights.tolist(), segments=[], labels=[])
    pixels, seconds, count = candidates.pixels, candidates.seconds, len(candidates.features)
    for first in range(0, count, segment_length):
        last = min(first + segment_length, count) - 1
        attention.segments.append([] if pixels is None else list(map(to_image, pixels[first : last + 1])))
        attention.labels.append(
            f"{seconds[first]:.1f} to {seconds[last]:.1f} s" if seconds else f"frames {first} to {last}"
        )
    return attention
