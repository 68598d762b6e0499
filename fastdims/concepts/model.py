"""Names what a segment shows, by the nearest of a list of sentences."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple, Self

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fastdims.backbones.image_text import Encoded, ImageTextModel
from fastdims.concepts.config import FRAMES_PER_SEGMENT, PLAIN, ConceptConfig
from fastdims.concepts.dataset import Video
from fastdims.concepts.features import Examples, encode_segments, encode_sentences
from fastdims.concepts.pooling import Matcher
from fastdims.errors import InputError
from fastdims.io.files import atomic, read_versioned, reading, write_json
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL
from fastdims.store.hub import model_folder

FORMAT_VERSION = 2


class Concept(NamedTuple):
    text: str
    score: float
    """The cosine of the sentence and the segment, less a trained model's discount."""


class ConceptModel:
    def __init__(self, config: ConceptConfig, encoder: ImageTextModel, matcher: Matcher) -> None:
        self.config, self.encoder, self.matcher = config, encoder, matcher
        self.concepts: list[str] = []
        self.embeddings = torch.empty(0)
        self.trained_on: list[str] = []
        """The ids of the training videos, whose sentences are among the concepts."""
        self._seen: dict[tuple[str, ...], Tensor] = {}

    @classmethod
    def untrained(
        cls,
        concepts: Sequence[str],
        encoder: str = DEFAULT_IMAGE_TEXT_MODEL,
        device: torch.device | str | None = None,
    ) -> Self:
        """Matches the user's own concepts with a pretrained model as it comes."""
        config = ConceptConfig(encoder, pooling="pretrained", **PLAIN)
        model = cls(config, ImageTextModel(encoder, device), Matcher(config, (0, 0, 0)))
        model.set_concepts(concepts)
        return model

    @classmethod
    def from_pretrained(cls, folder_or_hub_id: Path | str, device: torch.device | str | None = None) -> Self:
        folder = model_folder(folder_or_hub_id)
        header = read_versioned(folder / "config.json", FORMAT_VERSION)
        if header.get("kind") != "concepts":
            raise InputError(f"{folder}: not a model made by `fastdims concepts train`")
        with reading(folder):
            config = ConceptConfig(**PLAIN | header["config"])
            weights = load_file(folder / "model.safetensors")
            encoder = ImageTextModel(config.encoder, device)
            model = cls(config, encoder, Matcher(config, tuple(header["sizes"])).to(encoder.device).eval())
            model.concepts, model.trained_on = header["concepts"], header["trained_on"]
            model.embeddings = weights.pop("embeddings").to(encoder.device)
            model._trained().load_state_dict(weights)
        return model

    def save(self, folder: Path | str) -> None:
        """Frozen encoders are stored by name, and tuned ones whole."""
        weights = self._trained().state_dict() | {"embeddings": self.embeddings}
        with atomic(Path(folder, "model.safetensors")) as partial:
            save_file({name: tensor.cpu().contiguous() for name, tensor in weights.items()}, partial)
        header = {"format_version": FORMAT_VERSION, "kind": "concepts", "config": asdict(self.config)}
        lists = {"sizes": self.matcher.sizes, "trained_on": self.trained_on, "concepts": self.concepts}
        write_json(Path(folder, "config.json"), header | lists)

    def set_concepts(self, concepts: Sequence[str], encoded: Encoded | None = None) -> None:
        """Replaces the sentences to choose from."""
        if isinstance(concepts, str) or not concepts or not all(map(str.strip, concepts)):
            raise InputError("the concepts must be a list of one or more sentences, none of them empty")
        self.encoder.reader.check(" ".join(concepts[:1000]), "the list of concepts")
        self.embeddings = self.embed(encoded or encode_sentences(self.encoder, concepts))
        self.concepts = list(concepts)

    def predict(self, segments: Sequence[Tensor], top: int = 1) -> list[list[Concept]]:
        """The `top` concepts, best first, of each segment: uint8 RGB [K, 3, H, W], K alike and at most 3."""
        return self.nearest(self.embed_segments(segments, len(segments)), top)

    def nearest(self, embeddings: Tensor, top: int, excluded: Iterable[str] = ()) -> list[list[Concept]]:
        banned = set(excluded)
        allowed = [place for place, text in enumerate(self.concepts) if text not in banned]
        scores, places = (embeddings @ self.embeddings.T)[:, allowed].topk(min(top, len(allowed)))
        return [
            [Concept(self.concepts[allowed[place]], score) for place, score in zip(*row, strict=True)]
            for row in zip(places.tolist(), scores.tolist(), strict=True)
        ]

    def embed_segments(self, segments: Iterable[Tensor], count: int) -> Tensor:
        return self.embed(encode_segments(self.encoder, map(_checked, segments), count, self.config.views))

    def embed(self, encoded: Encoded) -> Tensor:
        return self.matcher.embed(encoded, self.encoder.device)

    def embed_videos(self, videos: Sequence[Video]) -> list[Tensor]:
        """For each video, the embeddings of its shown steps. No video is encoded twice."""
        if new := [video for video in videos if video.shown_steps and _key(video) not in self._seen]:
            examples = Examples(new, self.encoder)
            count = len(examples.target)
            self.remember(new, self.embed_segments(map(examples.frames, range(count)), count))
        return [self._seen[_key(video)] if video.shown_steps else self.embeddings[:0] for video in videos]

    def remember(self, videos: Sequence[Video], embeddings: Tensor) -> None:
        parts = embeddings.split([len(video.shown_steps) for video in videos])
        self._seen.update(zip(map(_key, videos), parts, strict=True))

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
