"""Top-k accuracy of Phase I, and ROUGE of Phase II with and without concepts."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdims.concepts.dataset import Video
from fastdims.concepts.features import encode_sentences
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.summarizer import ConceptSummarizer, augmented
from fastdims.errors import InputError
from fastdims.metrics import ROUGE_TYPES, bootstrap_interval, rouge
from fastdims.progress import log

CONDITIONS = ("none", "predicted", "random")


def evaluate_concepts(model: ConceptModel, videos: Sequence[Video]) -> dict[str, Any]:
    """How often a segment's own sentence is the first, or among the first three, of all these videos'."""
    if seen := set(model.trained_on) & {video.id for video in videos}:
        log.warning(f"the model was trained on {len(seen)} of these videos, so the scores are too high")
    sentences = [step.sentence for video in videos for step in video.shown_steps]
    places = {text: place for place, text in enumerate(dict.fromkeys(sentences))}
    candidates = model.embed(encode_sentences(model.encoder, list(places)))
    target = torch.tensor([places[text] for text in sentences])
    top1, top3 = top_accuracy(torch.cat(model.embed_videos(videos)), candidates, target)
    return {"segments": len(sentences), "candidates": len(places), "top1": top1, "top3": top3}


def top_accuracy(segments: Tensor, candidates: Tensor, target: Tensor) -> tuple[float, float]:
    hits = (segments @ candidates.T).topk(min(3, len(candidates))).indices.cpu() == target[:, None]
    return hits[:, 0].double().mean().item(), hits.any(1).double().mean().item()


def evaluate_summaries(summarizer: ConceptSummarizer, videos: Sequence[Video]) -> dict[str, Any]:
    """ROUGE with no concepts, with predicted ones, and with as many drawn at random, on the same videos."""
    inputs, references = summary_inputs(summarizer, videos)
    summaries = {condition: summarizer.summarizer(texts) for condition, texts in inputs.items()}
    return rouge_report(references, summaries)


def summary_inputs(
    summarizer: ConceptSummarizer, videos: Sequence[Video]
) -> tuple[dict[str, list[str]], list[str]]:
    """The inputs under each condition, and the references, of the videos with frames and speech."""
    spoken = [(video, text) for video in videos if video.shown_steps and (text := video.spoken())]
    if not spoken:
        raise InputError("no video has both frames and a transcript to summarise")
    model, draw = summarizer.model, random.Random(0)
    inputs: dict[str, list[str]] = {condition: [] for condition in CONDITIONS}
    videos = [video for video, _ in spoken]
    for (video, text), predicted in zip(spoken, unseen_concepts(model, videos, summarizer.top), strict=True):
        text = summarizer.summarizer.checked(text, f"the transcript of {video.id}")
        count = len({concept.text for segment in predicted for concept in segment})
        drawn = [[Concept(sentence, 0) for sentence in draw.sample(model.concepts, count)]]
        for condition, concepts in zip(CONDITIONS, ([], predicted, drawn), strict=True):
            inputs[condition].append(augmented(concepts, text))
    return inputs, [video.reference for video in videos]


def unseen_concepts(model: ConceptModel, videos: Sequence[Video], top: int) -> list[list[list[Concept]]]:
    """For each step of each video. A training video may not find its own sentences: no new one could."""
    trained_on = set(model.trained_on)
    return [
        model.nearest(embeddings, top, (step.sentence for step in video.steps if video.id in trained_on))
        for video, embeddings in zip(videos, model.embed_videos(videos), strict=True)
    ]


def rouge_report(references: Sequence[str], summaries: dict[str, list[str]]) -> dict[str, Any]:
    """Means from 0 to 1, and what predicted concepts gain in ROUGE-1 F1, with a paired 95% interval."""
    scores = {condition: rouge(references, texts) for condition, texts in summaries.items()}
    report: dict[str, Any] = {"videos": len(references)}
    for condition, values in scores.items():
        means = zip(ROUGE_TYPES, values.mean(0).tolist(), strict=True)
        report[condition] = {
            name: dict(zip(("precision", "recall", "f1"), row, strict=True)) for name, row in means
        }
    for other in ("none", "random"):
        gains: np.ndarray = (scores["predicted"] - scores[other])[:, 0, 2:]
        report[f"gain_over_{other}"] = {
            "mean": gains.mean().item(),
            "interval": bootstrap_interval(gains)[:, 0].tolist(),
        }
    return report
