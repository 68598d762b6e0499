"""The optional part of Phase II: teaching the summariser the style of the references."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from fastdims.backbones.loading import loading
from fastdims.concepts.dataset import Video
from fastdims.concepts.evaluation import unseen_concepts
from fastdims.concepts.model import ConceptModel
from fastdims.concepts.optimization import optimize, seeded
from fastdims.concepts.summarizer import prompt_of
from fastdims.errors import InputError
from fastdims.runtime.device import autocast
from fastdims.writers.pretrained import TextSummarizer

_WITHOUT_CONCEPTS = 0.3  # the share of examples, so that the same weights can be scored fairly with none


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
    """Trains the summariser `name` on the videos that have a transcript, and saves it as the new `folder`."""
    folder = Path(folder)
    if folder.exists():
        raise InputError(f"{folder}: exists already")
    summarizer = TextSummarizer(name, model.encoder.device, dtype=torch.float32)
    examples = []
    for video, concepts in zip(videos, unseen_concepts(model, videos, top), strict=True):
        if spoken := summarizer.checked(video.spoken(), f"the transcript of {video.id}"):
            labels = summarizer.tokenizer(
                text_target=video.reference, return_tensors="pt", verbose=False
            ).input_ids
            if labels.shape[1] > summarizer.context:
                raise InputError(
                    f"the summary of {video.id} is longer than the {summarizer.context} tokens of {name}"
                )
            examples.append((concepts, spoken, labels.to(summarizer.device)))
    if not examples:
        raise InputError("no video has a transcript to fine-tune the summariser on")

    def backward(rows: Tensor) -> Tensor:
        losses = []
        for row in rows.tolist():  # one at a time: transcripts differ too much in length to pad
            concepts, spoken, labels = examples[row]
            prompt = prompt_of(concepts) if torch.rand(()) > _WITHOUT_CONCEPTS else ""
            with autocast(summarizer.device):
                inputs = summarizer.decoder_inputs([summarizer.encode(spoken, prompt)])
                loss = summarizer.model(**inputs, labels=labels, use_cache=False).loss / len(rows)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).sum()

    with seeded(model.config.seed):
        batches = [rows for _ in range(epochs) for rows in torch.randperm(len(examples)).split(batch_size)]
        optimize(summarizer.model.train(), batches, backward, learning_rate, "Fine-tuning the summariser")
    lengths = torch.tensor([float(labels.shape[1]) for *_, labels in examples])
    settings = summarizer.model.generation_config
    settings.min_length, settings.max_length = int(lengths.quantile(0.25)), int(lengths.max()) + 20
    folder.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(dir=folder.parent, prefix=".") as temporary,
        loading(name, "a summariser to save"),
    ):
        summarizer.model.save_pretrained(whole := Path(temporary, folder.name))
        summarizer.tokenizer.save_pretrained(whole)
        whole.rename(folder)
