"""The optional part of Phase II: teaching the summariser the style of the references."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.backbones.loading import loading
from fastdims.concepts.dataset import Video
from fastdims.concepts.evaluation import unseen_concepts
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.optimization import optimize, seeded
from fastdims.concepts.summarizer import prompt_of
from fastdims.errors import InputError
from fastdims.runtime.device import autocast
from fastdims.writers.pretrained import TextSummarizer

_WITHOUT_CONCEPTS = 0.3  # the share of examples, so that the same weights can be scored fairly with none


class _Example(NamedTuple):
    concepts: list[list[Concept]]
    transcript: str
    labels: Tensor
    """int64 [1, T]: the reference's tokens."""


def fine_tune(
    name: str,
    model: ConceptModel,
    videos: Sequence[Video],
    folder: Path | str,
    *,
    epochs: int = 1,
    batch_size: int = 4,
    learning_rate: float = 5e-5,
    top: int | None = None,
) -> None:
    """Trains a summariser to write the videos' references from their transcripts and predicted concepts.

    Args:
        name: The pretrained summariser's folder or Hub name.
        model: Predicts the concepts. It passes over a training video's own sentences.
        videos: Those with no transcript are passed over.
        folder: Where to save it, which must not exist yet. `MODEL/summarizer` makes it a model's own.
        epochs: Passes over the videos.
        batch_size: Videos for each update.
        learning_rate: AdamW's highest.
        top: The most concepts to take from a segment, as in `ConceptSummarizer`.

    Example:
        >>> fine_tune("facebook/bart-base", model, videos, "model/summarizer")
    """
    folder = Path(folder)
    if folder.exists():
        raise InputError(f"{folder}: exists already")
    # Updates this small would vanish in bfloat16 weights.
    summarizer = TextSummarizer(name, model.encoder.device, dtype=torch.float32)
    examples = _examples(summarizer, videos, unseen_concepts(model, videos, top))

    def backward(rows: Tensor) -> Tensor:
        losses = []
        for row in rows.tolist():  # one at a time: transcripts differ too much in length to pad
            example = examples[row]
            prompt = prompt_of(example.concepts) if torch.rand(()) > _WITHOUT_CONCEPTS else ""
            with autocast(summarizer.device):
                inputs = summarizer.decoder_inputs([summarizer.encode(example.transcript, prompt)])
                loss = summarizer.model(**inputs, labels=example.labels, use_cache=False).loss / len(rows)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    with seeded(model.config.seed):
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(examples)).split(batch_size)]
        optimize(summarizer.model.train(), batches, backward, learning_rate, "Fine-tuning the summariser")
    lengths = torch.tensor([float(example.labels.shape[1]) for example in examples])
    search = summarizer.model.generation_config
    search.min_length, search.max_length = int(lengths.quantile(0.25)), int(lengths.max()) + 20
    _save(summarizer, folder)


def _examples(
    summarizer: TextSummarizer, videos: Sequence[Video], concepts: list[list[list[Concept]]]
) -> list[_Example]:
    examples = []
    for video, seen in zip(videos, concepts, strict=True):
        if transcript := summarizer.checked(video.spoken(), f"the transcript of {video.id}"):
            tokens = summarizer.tokenizer(text_target=video.reference, return_tensors="pt", verbose=False)
            if tokens.input_ids.shape[1] > (limit := summarizer.decoder_context):
                raise InputError(
                    f"the summary of {video.id} is longer than the {limit} tokens of {summarizer.name}"
                )
            examples.append(_Example(seen, transcript, labels=tokens.input_ids.to(summarizer.device)))
    if not examples:
        raise InputError("no video has a transcript to fine-tune the summariser on")
    return examples


def _save(summarizer: TextSummarizer, folder: Path) -> None:
    """The folder appears only once it is whole."""
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=folder.parent, prefix=".") as temporary,
        loading(summarizer.name, "a summariser to save"),
    ):
        whole = Path(temporary, folder.name)
        summarizer.model.save_pretrained(whole)
        summarizer.tokenizer.save_pretrained(whole)
        whole.rename(folder)
