"""The settings of DIMS: the model, what it reads, its training and its search.

Runs and prepared data are named by a hash of these fields, in order. Mark a new field with `ADDED`.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from fastdims.errors import InputError
from fastdims.settings.base import Count, Dropout, NotNegative, Positive, Range, Section

PRECOMPUTED = "precomputed"
"""The backbone of data whose rows bring their own `features`."""

_MILLION = 1_000_000
_PAPER_LEARNING_RATE = 0.05  # The paper gives none. At the 0.15 of See et al., cover scores collapse to ties.


@dataclass(frozen=True)
class DIMSConfig(Section):
    """The sizes and switches of the model.

    Example:
        >>> DIMSConfig(vocab_size=8000, frame_feature_size=0)
        >>> DIMSConfig.paper(hidden_size=64)
    """

    vocab_size: Annotated[int, Range(4)] = 50_000
    """With the four special ids."""
    embedding_size: Count = 128
    hidden_size: Count = 128
    """Of one LSTM direction: words and segments are twice as wide."""
    frame_feature_size: Annotated[int, Range(0)] = 2048
    """Of the backbone's output; 0 for a model that sees no video."""
    segment_length: Count = 5
    attention_layers: Count = 2
    attention_heads: Count = 8

    summary: bool = True
    """False is the paper's cover-only ablation."""
    cover: bool = True
    """False is the paper's text-only ablation: the video is still read, but no cover is chosen."""
    global_attention: bool = True
    """False is DIMS-G."""
    conditional_self_attention: bool = True
    """False is DIMS-S."""

    co_attention: Literal["none", "softmax"] = "softmax"
    output_activation: Literal["sigmoid", "tanh"] = "tanh"
    frame_matching: bool = True
    """Add a frame-article cosine to the cover score, which eq. 19-20 leave linear in the frame."""
    pretrained_similarity: bool = False
    """Start the cover score from `Batch.similarity`, an image-text model's match."""
    cover_loss: Literal["hinge", "softmax"] = "softmax"
    margin: NotNegative = 0.1
    coverage_weight: NotNegative = 0.5
    label_smoothing: Dropout = 0.0
    dropout: Dropout = 0.3
    word_dropout: Dropout = 0.1
    """The share of words that training reads as unknown, so that the pointer learns from context."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if 2 * self.hidden_size % self.attention_heads:
            raise InputError("attention_heads must divide twice the hidden_size")
        if not (self.summary or self.chooses_cover):
            raise InputError("the model needs a task: a summary, or a cover with frames to choose from")

    @property
    def sees_video(self) -> bool:
        """Whether the model reads frames."""
        return self.frame_feature_size > 0 and (self.cover or self.global_attention)

    @property
    def chooses_cover(self) -> bool:
        """Whether the model scores frames as covers."""
        return self.frame_feature_size > 0 and self.cover

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The model as the paper describes it, with `changes` to its fields."""
        as_printed: dict[str, Any] = {
            "co_attention": "none",
            "output_activation": "sigmoid",
            "frame_matching": False,
            "cover_loss": "hinge",
            "coverage_weight": 0.0,
            "dropout": 0.0,
            "word_dropout": 0.0,
        }
        return cls(**as_printed | changes)


@dataclass(frozen=True)
class TextSettings(Section):
    """How much text the model reads, and which words it knows.

    Example:
        >>> TextSettings(source_length=400, min_count=3)
    """

    source_length: Annotated[int, Range(1, 16_384)] = 160
    """The model reads this many words of an article."""
    target_length: Annotated[int, Range(1, 16_384)] = 30
    max_vocabulary: Annotated[int, Range(5, _MILLION)] = 50_000
    min_count: Annotated[int, Range(0, _MILLION)] = 0
    """Rarer words can only be copied. 0 chooses by the size of the corpus."""

    def min_count_for(self, words: int) -> int:
        """How often a word must occur in a corpus of this many words."""
        if self.min_count:
            return self.min_count
        if words >= _MILLION:
            return 10
        return 5 if words >= 200_000 else 2


@dataclass(frozen=True)
class FrameSettings(Section):
    """Which frames of a video are the candidates, and what turns them into features.

    Example:
        >>> FrameSettings("pixels", height=72, width=128, count=20)
    """

    backbone: str = "resnet50.a1_in1k"
    """A timm model, an image-text model, or `pixels`, which needs no download."""
    height: Annotated[int, Range(8, 1024)] = 224
    width: Annotated[int, Range(8, 1024)] = 224
    sampler: Literal["evenly", "every_nth"] = "evenly"
    count: Annotated[int, Range(1, 5000)] = 10
    step: Annotated[int, Range(1, _MILLION)] = 120
    """Frames between candidates, for `every_nth`."""
    tolerance: Annotated[float, Range(0, 86_400)] = 0.0
    """Seconds by which a candidate may move to a frame that is cheaper to decode."""
    train_backbone: bool = False


@dataclass(frozen=True)
class TrainingSettings(Section):
    """The optimizer, the schedule, and how the best epoch is chosen.

    Example:
        >>> TrainingSettings(batch_size=256, epochs=5)
    """

    optimizer: Literal["adam", "adagrad"] = "adam"
    learning_rate: Annotated[float, Range(1e-12, 1e30)] = 6e-3
    schedule: Literal["linear", "constant"] = "linear"
    warmup: Annotated[float, Range(0, 1)] = 0.03
    """The share of the steps over which the learning rate rises."""
    backbone_rate: Annotated[float, Range(1e-6, 1)] = 0.01
    """The share of the learning rate that a trained backbone gets."""
    clip_value: Annotated[float, Range(1e-12, 1e30)] = 2.0
    weight_decay: Annotated[float, Range(0, _MILLION)] = 0.1
    """For epochs of up to 500 steps. Longer ones get less, so that an epoch decays the weights no more."""
    batch_size: Annotated[int, Range(1, _MILLION)] = 48
    """Of all processes together."""
    epochs: Annotated[int, Range(0, _MILLION)] = 0
    """0 chooses by the size of the corpus."""
    patience: Annotated[int, Range(0, _MILLION)] = 10
    """Stop after this many epochs with no better validation score; 0 never stops early."""
    select_by: Literal["both", "summary", "cover"] = "both"
    valid_rows: Annotated[int, Range(1, _MILLION)] = 3000
    """Each epoch is scored on at most this many rows."""
    keep: Annotated[int, Range(1, _MILLION)] = 5
    checkpoint_minutes: Annotated[float, Range(0, _MILLION)] = 5.0
    seed: Annotated[int, Range(0, 2**32 - 1)] = 0

    def epochs_for(self, steps_per_epoch: int) -> int:
        """The epochs to run. By default, enough for 400 steps, but from 10 to 60."""
        return self.epochs or min(max(10, math.ceil(400 / steps_per_epoch)), 60)

    def weight_decay_for(self, steps_per_epoch: int) -> float:
        """The decay of one step."""
        return self.weight_decay * min(1, 500 / steps_per_epoch)

    def learning_rate_at(self, step: int, steps: int) -> float:
        """The rate of one step, counted from 0, in a run of `steps`."""
        rise = min(1.0, (step + 1) / max(1.0, self.warmup * steps))
        return self.learning_rate * rise * (max(0.0, 1 - step / steps) if self.schedule == "linear" else 1)


@dataclass(frozen=True)
class SearchSettings(Section):
    """The beam search.

    Example:
        >>> SearchSettings(beams=8, n_best=3)
    """

    beams: Annotated[int, Range(1, 32)] = 4
    min_length: Annotated[int, Range(0)] = 1
    """In words, without the end mark."""
    max_length: Annotated[int, Range(1, 1024)] = 30
    length_penalty: NotNegative = 1.0
    """A finished summary scores its log-probability over `steps ** length_penalty`."""
    no_repeat_ngram: Annotated[int, Range(0)] = 3
    """No run of this many words appears twice; 0 allows any."""
    n_best: Count = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.n_best > self.beams:
            raise InputError(f"n_best must be from 1 to beams, not {self.n_best}")
        if self.min_length > self.max_length:
            raise InputError(f"min_length must be from 0 to max_length, not {self.min_length}")


@dataclass(frozen=True)
class OptimizerSettings(Section):
    """The update that a `TrainingStep` makes.

    Example:
        >>> OptimizerSettings("adagrad", learning_rate=0.05)
    """

    name: Literal["adam", "adagrad"] = "adam"
    learning_rate: Positive = 2e-3
    clip_value: Positive = 2.0
    """Each element of the gradient is clipped to this size."""
    weight_decay: NotNegative = 0.0
    """Decoupled from the gradient, as in AdamW."""

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """Adagrad, as in the paper, with `changes` to its fields."""
        as_printed: dict[str, Any] = {"name": "adagrad", "learning_rate": _PAPER_LEARNING_RATE}
        return cls(**as_printed | changes)


@dataclass(frozen=True)
class Settings(Section):
    """All the settings of a DIMS model, as its `config.json` holds them.

    Example:
        >>> Settings.preset("paper").change({"epochs": 5, "frames.count": 20})
    """

    model: DIMSConfig = DIMSConfig()
    text: TextSettings = TextSettings()
    frames: FrameSettings = FrameSettings()
    training: TrainingSettings = TrainingSettings()
    search: SearchSettings = SearchSettings()

    @classmethod
    def paper(cls, **changes: Any) -> Self:
        """The `paper` preset, with `changes` as for `change`."""
        return cls(
            model=DIMSConfig.paper(),
            text=TextSettings(source_length=100),
            frames=FrameSettings(height=64, width=128, sampler="every_nth"),
            training=TrainingSettings(
                optimizer="adagrad",
                learning_rate=_PAPER_LEARNING_RATE,
                schedule="constant",
                warmup=0.0,
                weight_decay=0.0,
                batch_size=16,
            ),
            search=SearchSettings(min_length=10, no_repeat_ngram=0),
        ).change(changes)
