"""Top-k accuracy of Phase I, and ROUGE of Phase II with and without concepts."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastdims.concepts.dataset import Video, as_prose
from fastdims.concepts.features import encode_sentences
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.summarizer import ConceptSummarizer, per_segment, prompt_of
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.training.metrics import ROUGE_TYPES, bootstrap_interval, rouge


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
    spoken = [(video, text) for video in videos if video.shown_steps and (text := video.spoken())]
    if not spoken:
        raise InputError("no video has both frames and a transcript to summarise")
    videos, write = [video for video, _ in spoken], summarizer.summarizer
    texts = [write.checked(text, f"the transcript of {video.id}") for video, text in spoken]
    prompts = condition_prompts(summarizer.model, videos, summarizer.top)
    summaries = {condition: write(texts, own) for condition, own in prompts.items()}
    return rouge_report([video.reference for video in videos], summaries)


def condition_prompts(model: ConceptModel, videos: Sequence[Video], top: int | None) -> dict[str, list[str]]:
    predicted, draw = unseen_concepts(model, videos, top), random.Random(0)
    counts = [len({concept.text for step in steps for concept in step}) for steps in predicted]
    return {
        "none": [""] * len(videos),
        "predicted": [prompt_of(steps) for steps in predicted],
        "random": [as_prose(draw.sample(model.concepts, count)) for count in counts],
    }


def unseen_concepts(
    model: ConceptModel, videos: Sequence[Video], top: int | None
) -> list[list[list[Concept]]]:
    """For each step of each video. A training video may not find its own sentences: no new one could."""
    trained_on, concepts = set(model.trained_on), []
    for video, steps in zip(videos, model.embed_videos(videos), strict=True):
        own = [step.sentence for step in video.steps] if video.id in trained_on else []
        concepts.append(model.nearest(steps, top or per_segment(model, len(steps)), own))
    return concepts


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
