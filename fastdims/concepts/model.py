"""Names what a segment shows, by the nearest of a list of sentences that it does show."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import torch
from torch import Tensor

from fastdims.backbones.image_text import Encoded, ImageTextModel
from fastdims.backbones.loading import loaded_once, without_random_weights
from fastdims.concepts.dataset import Video
from fastdims.concepts.features import Examples, encode_segments, encode_sentences
from fastdims.concepts.pooling import Matcher, Sizes, mean_of_frames, pretrained_embedding
from fastdims.concepts.presence import PresenceTest
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.settings.concepts import DEFAULT_CONCEPT_ENCODER, FRAMES_PER_SEGMENT, PLAIN, ConceptConfig
from fastdims.store.hub import at_revision
from fastdims.store.models import StoredModel, write_model
from fastdims.store.saving import saving_model


class Concept(NamedTuple):
    """A sentence that a segment shows.

    Attributes:
        text: The sentence.
        score: The cosine of the sentence and the segment, less a trained model's discount.

    Example:
        >>> [concept.text for concept in result.segments[0].concepts]
        ['a flower opens']
    """

    text: str
    score: float


class SegmentEmbeddings(NamedTuple):
    """Each is [N, D]."""

    learned: Tensor
    """By the model's pooling, to rank the concepts."""
    pretrained: Tensor
    """By the image-text model's own, to test the best of them."""

    @classmethod
    def of(cls, segments: Encoded, learned: Tensor) -> Self:
        return cls(learned=learned, pretrained=mean_of_frames(segments).to(learned.device))


class ConceptModel:
    """Names what segments of a video show. Make one with `untrained`, `from_pretrained` or `train`.

    Attributes:
        concepts: The sentences to choose from.
        trained_on: The ids of the training videos, whose sentences are among the concepts.
        leniency: Taken off the evidence that a concept needs to count as shown. It is not saved.

    Example:
        >>> model = ConceptModel.untrained(["a flower opens", "a train derails"])
        >>> model.predict([frames_of_a_flower], top=2)
        [[Concept(text='a flower opens', score=...)]]
    """

    def __init__(self, config: ConceptConfig, encoder: ImageTextModel, matcher: Matcher) -> None:
        self.config, self.encoder, self.matcher = config, encoder, matcher
        self.concepts: list[str] = []
        self.embeddings = torch.empty(0)
        self.trained_on: list[str] = []
        self.leniency = 0.0
        self._pretrained_embeddings: Tensor | None = None
        self._embedded_videos: dict[tuple[str, ...], SegmentEmbeddings] = {}

    @classmethod
    def untrained(
        cls,
        concepts: Sequence[str],
        encoder: str = DEFAULT_CONCEPT_ENCODER,
        device: torch.device | str | None = None,
    ) -> Self:
        """Matches the user's own concepts with a pretrained model as it comes.

        Args:
            concepts: Sentences that the video may show.
            encoder: An image-text model's folder or Hub name.
            device: None takes a GPU if there is one.

        Returns:
            The model.

        Example:
            >>> ConceptModel.untrained(["a rocket lifts off", "a crowd cheers"])
        """
        config = ConceptConfig(encoder, pooling="pretrained", **PLAIN)
        model = cls(config, ImageTextModel(encoder, device), Matcher(config, Sizes(0, 0, 0)))
        model.set_concepts(concepts)
        return model

    @classmethod
    def from_pretrained(
        cls,
        folder_or_hub_id: Path | str,
        device: torch.device | str | None = None,
        *,
        revision: str | None = None,
    ) -> Self:
        """Opens a trained model.

        Args:
            folder_or_hub_id: What `save` or `fastdims concepts train` wrote, in any release.
            device: None takes a GPU if there is one.
            revision: A branch, tag or commit of a model on the Hub.

        Returns:
            The model.

        Example:
            >>> ConceptModel.from_pretrained("model").concepts[:2]
        """
        stored = StoredModel.open(at_revision(folder_or_hub_id, revision), "concepts")
        header, weights = stored.header, stored.weights()
        with reading(stored.path):
            config = ConceptConfig(**header["config"])
            encoder = ImageTextModel(config.encoder, device)
            with without_random_weights():
                matcher = Matcher(config, Sizes._make(header["sizes"]))
            model = cls(config, encoder, matcher.to(encoder.device).eval())
            model.concepts, model.trained_on = header["concepts"], header["trained_on"]
            model.embeddings = weights.pop("embeddings").to(encoder.device)
            model._trained().load_state_dict(weights)
        return model

    def save(self, folder: Path | str) -> None:
        """Writes the model. Frozen encoders are stored by name, and tuned ones whole.

        Args:
            folder: A concept model in it is replaced. A DIMS model or run, or a file in the way, is refused.

        Example:
            >>> model.save("model")
        """
        header = {
            "config": asdict(self.config),
            "sizes": self.matcher.sizes,
            "trained_on": self.trained_on,
            "concepts": self.concepts,
        }
        weights = self._trained().state_dict() | {"embeddings": self.embeddings}
        with saving_model(folder, "concepts", mode="update") as staged:
            write_model(staged, "concepts", header, weights)

    def set_concepts(self, concepts: Sequence[str], encoded: Encoded | None = None) -> None:
        """Replaces the sentences to choose from.

        Args:
            concepts: One or more sentences.
            encoded: The text encoder's outputs for them, if they are at hand.

        Example:
            >>> model.set_concepts(read_concepts("concepts.txt"))
        """
        if isinstance(concepts, str) or not concepts or not all(map(str.strip, concepts)):
            raise InputError("the concepts must be a list of one or more sentences, none of them empty")
        self.encoder.reader.check(" ".join(concepts[:1000]), "the list of concepts")
        encoded = encoded or encode_sentences(self.encoder, concepts)
        self.embeddings = self.matcher.embed_sentences(encoded, self.encoder.device)
        self._pretrained_embeddings = self.embeddings
        if self.config.pooling != "pretrained" or self.config.discount:
            self._pretrained_embeddings = pretrained_embedding(encoded).to(self.encoder.device)
        self.concepts = list(concepts)

    def predict(self, segments: Sequence[Tensor], top: int = 1) -> list[list[Concept]]:
        """The concepts that segments show.

        Args:
            segments: Each is its middle frames, uint8 RGB [K, 3, H, W]. All have the same K, from 1 to 3.
            top: The most concepts that a segment gets.

        Returns:
            For each segment, those of its `top` nearest concepts that it shows, best first. Maybe none.

        Example:
            >>> [concepts] = model.predict([frames], top=3)
        """
        return self.nearest(self.embed_segments(segments, len(segments)), top)

    def nearest(
        self, segments: SegmentEmbeddings, top: int, excluded: Iterable[str] = ()
    ) -> list[list[Concept]]:
        """`predict` for segments that are embedded already, passing over the `excluded` sentences."""
        scores = self.matcher.scores(segments.learned, self.embeddings)
        banned = set(excluded)
        banned_indices = [index for index, text in enumerate(self.concepts) if text in banned]
        scores[:, banned_indices] = -torch.inf
        scores, indices = scores.topk(min(top, len(self.concepts) - len(banned_indices)))
        shown = self.shows(segments.pretrained, indices)
        return [
            [
                Concept(self.concepts[index], score)
                for index, score, is_shown in zip(*row, strict=True)
                if is_shown
            ]
            for row in zip(indices.tolist(), scores.tolist(), shown.tolist(), strict=True)
        ]

    def shows(self, pictures: Tensor, indices: Tensor) -> Tensor:
        """bool [N, K]: whether pretrained embeddings [N, D] show the concepts at `indices` [N, K]."""
        if not indices.numel():
            return torch.zeros_like(indices, dtype=torch.bool)
        if self._pretrained_embeddings is None:  # a folder holds only the learned ones, and few are needed
            needed, positions = indices.unique(return_inverse=True)
            sentences = self.encoder.embed_texts([self.concepts[index] for index in needed.tolist()])[
                positions
            ]
        else:
            sentences = self._pretrained_embeddings[indices]
        evidence = self._presence.evidence(pictures, torch.einsum("nd,nkd->nk", pictures, sentences))
        return evidence > self._presence.threshold.for_list(len(self.concepts)) - self.leniency

    @loaded_once
    def _presence(self) -> PresenceTest:
        return PresenceTest(self.encoder)

    def embed_segments(self, segments: Iterable[Tensor], count: int) -> SegmentEmbeddings:
        """Of `count` segments as for `predict`, which are read one batch at a time."""
        encoded = encode_segments(self.encoder, map(_checked, segments), count, self.config.views)
        return SegmentEmbeddings.of(
            encoded, learned=self.matcher.embed_segments(encoded, self.encoder.device)
        )

    def embed_videos(self, videos: Sequence[Video]) -> list[SegmentEmbeddings]:
        """Of the shown steps of each video, which must have some. No video is encoded twice."""
        if new := [video for video in videos if _key(video) not in self._embedded_videos]:
            examples = Examples(new, self.encoder)
            count = len(examples.target)
            self.remember(new, self.embed_segments(map(examples.frames, range(count)), count))
        return [self._embedded_videos[_key(video)] for video in videos]

    def remember(self, videos: Sequence[Video], steps: SegmentEmbeddings) -> None:
        """Keeps the embeddings of all the videos' shown steps for `embed_videos`."""
        counts = [len(video.shown_steps) for video in videos]
        by_video = map(SegmentEmbeddings, steps.learned.split(counts), steps.pretrained.split(counts))
        self._embedded_videos.update(zip(map(_key, videos), by_video, strict=True))

    def _trained(self) -> torch.nn.Module:
        tuned = {"encoder": self.encoder} if self.config.tune_epochs else {}
        return torch.nn.ModuleDict({"matcher": self.matcher, **tuned})


def _key(video: Video) -> tuple[str, ...]:
    return str(video.path), *(f"{step.segment} {step.frames}" for step in video.shown_steps)


def _checked(frames: Tensor) -> Tensor:
    if frames.dtype != torch.uint8 or frames.ndim != 4 or frames.shape[1] != 3:
        raise InputError(
            f"a segment is uint8 [frames, 3, height, width], not {frames.dtype} {list(frames.shape)}"
        )
    if not 1 <= len(frames) <= FRAMES_PER_SEGMENT:
        raise InputError(
            f"a segment is given as its 1 to {FRAMES_PER_SEGMENT} middle frames, not {len(frames)}"
        )
    return frames
