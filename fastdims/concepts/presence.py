"""Whether a segment shows a sentence at all. The nearest of a list may still be far away."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.backbones.image_text import ImageTextModel

SHORT_LIST = 10


class Threshold(NamedTuple):
    """The evidence that a concept needs. It grows with the list, as the chances of a false match do."""

    base: float
    growth: float

    def for_list(self, length: int) -> float:
        return self.base + self.growth * math.log(max(1, length / SHORT_LIST))


# bench/concepts/presence.py chooses both on training pictures.
LOGIT_THRESHOLD = Threshold(base=-6.5, growth=0.5)
DEVIATIONS_THRESHOLD = Threshold(base=4.0, growth=0.5)

BACKGROUND = (
    "a photo", "a frame from a video", "a blurry picture", "a dark screen", "a plain background",
    "a close-up of something", "an object", "an abstract pattern", "a scene from a film",
    "an old black and white picture", "a drawing", "a computer animation", "some text on a screen",
    "a logo", "a chart or a map", "a person", "a man", "a woman", "a child", "a face", "a few people",
    "many people", "somebody is talking", "somebody is working", "a pair of hands", "a room", "a kitchen",
    "a workplace", "a shop", "a stage", "a building", "a street", "a town", "a vehicle", "a machine",
    "a tool", "an electronic device", "furniture", "clothes", "something to eat", "something to drink",
    "a container", "an animal", "a plant", "a landscape", "the sky", "water", "the ground", "a sport",
    "a game", "a performance", "a ceremony", "a public event", "a news report", "an advertisement",
    "a lesson", "daily life", "a journey", "an accident", "science and technology",
    "something happens indoors", "something happens outdoors", "something happens at night",
    "nothing happens",
)  # fmt: skip
"""Captions so general that together they show how high a picture scores with any text."""


class PresenceTest:
    """An absolute test of a match, in the image-text model's own space.

    A model trained with a sigmoid loss, such as SigLIP, judges each pair by itself, so its logit is the
    evidence. A softmax loss, such as CLIP's, only ranks: a black frame has a cosine of 0.2 with most texts.
    There the evidence is how many standard deviations a cosine lies above the picture's with `BACKGROUND`.

    Args:
        encoder: The model that the embeddings come from.

    Example:
        >>> test = PresenceTest(encoder)
        >>> pictures, sentences = encoder.embed_images(frames), encoder.embed_texts(["a flower opens"])
        >>> shown = test.evidence(pictures, pictures @ sentences.T) > test.threshold.for_list(1)
    """

    def __init__(self, encoder: ImageTextModel) -> None:
        bias = getattr(encoder.towers.model, "logit_bias", None)
        self._scale, self._bias = encoder.logit_scale, 0.0 if bias is None else bias.item()
        self._background = encoder.embed_texts(BACKGROUND) if bias is None else None
        self.threshold = DEVIATIONS_THRESHOLD if bias is None else LOGIT_THRESHOLD

    def evidence(self, pictures: Tensor, cosines: Tensor) -> Tensor:
        """How strongly pictures show sentences, to compare with `threshold`.

        Args:
            pictures: [N, D], each a picture's unit vector, or the mean of those of a segment's frames.
            cosines: [N, K], their products with K sentences' unit vectors each.

        Returns:
            [N, K].
        """
        if self._background is None:
            return self._scale * cosines + self._bias
        deviation, mean = torch.std_mean(pictures @ self._background.T, dim=1, keepdim=True)
        return (cosines - mean) / deviation
