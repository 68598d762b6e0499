"""Top-k accuracy of Phase I, and ROUGE of Phase II with and without concepts."""

import random
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastdims.concepts.dataset import Video, as_prose
from fastdims.concepts.features import distinct_sentences, encode_sentences
from fastdims.concepts.model import Concept, ConceptModel
from fastdims.concepts.summarizer import ConceptSummarizer, per_segment, prompt_of
from fastdims.errors import InputError
from fastdims.runtime.progress import log
from fastdims.training.metrics import ROUGE_TYPES, bootstrap_interval, rouge

_MEASURES = ("precision", "recall", "f1")


def evaluate_concepts(model: ConceptModel, videos: Sequence[Video]) -> dict[str, Any]:
    """How often a segment's own sentence is ranked first, or among the first three, of all these videos'.

    These are scores of the ranking alone: the test of whether a concept is shown plays no part.

    Args:
        model: The model to score.
        videos: Videos that it was not trained on.

    Returns:
        The counts of `segments` and `candidates`, and `top1` and `top3`, from 0 to 1.

    Example:
        >>> evaluate_concepts(model, read_dataset("annotations.json", "validation", "raw_videos"))["top1"]
    """
    if seen := set(model.trained_on) & {video.id for video in videos}:
        log.warning(f"the model was trained on {len(seen)} of these videos, so the scores are too high")
    videos = [video for video in videos if video.shown_steps]
    if not videos:
        raise InputError("no step has a video or frames")
    sentences, target = distinct_sentences(videos)
    candidates = model.matcher.embed_sentences(
        encode_sentences(model.encoder, sentences), model.encoder.device
    )
    segments = torch.cat([steps.learned for steps in model.embed_videos(videos)])
    top1, top3 = top_accuracy(model.matcher.scores(segments, candidates), target)
    return {"segments": len(target), "candidates": len(sentences), "top1": top1, "top3": top3}


def top_accuracy(scores: Tensor, target: Tensor) -> tuple[float, float]:
    """Top-1 and top-3, from scores [N, candidates] and the right candidates [N]."""
    hits = scores.topk(min(3, scores.shape[1])).indices.cpu() == target[:, None]
    return hits[:, 0].double().mean().item(), hits.any(1).double().mean().item()


def evaluate_summaries(summarizer: ConceptSummarizer, videos: Sequence[Video]) -> dict[str, Any]:
    """ROUGE with no concepts, with predicted ones, and with as many drawn at random, on the same videos.

    Args:
        summarizer: The concept model and the summariser to score.
        videos: Those that lack frames or a transcript are passed over.

    Returns:
        The count of `videos`; for each of `none`, `predicted` and `random`, the `precision`, `recall` and
        `f1` of each ROUGE type, from 0 to 1; and `gain_over_none` and `gain_over_random`, each the `mean`
        gain of predicted concepts in ROUGE-1 F1 and its paired 95% `interval`.

    Example:
        >>> evaluate_summaries(ConceptSummarizer(model), videos)["predicted"]["rouge1"]["f1"]
    """
    spoken = [(video, text) for video in videos if video.shown_steps and (text := video.spoken())]
    if not spoken:
        raise InputError("no video has both frames and a transcript to summarise")
    videos, write = [video for video, _ in spoken], summarizer.encoder_decoder
    texts = [write.checked(text, f"the transcript of {video.id}") for video, text in spoken]
    prompts = condition_prompts(summarizer.model, videos, summarizer.top)
    summaries = {condition: write(texts, own) for condition, own in prompts.items()}
    return rouge_report([video.reference for video in videos], summaries)


def condition_prompts(model: ConceptModel, videos: Sequence[Video], top: int | None) -> dict[str, list[str]]:
    """For each condition of `evaluate_summaries`, each video's concepts as prose."""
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
    trained_on = set(model.trained_on)
    concepts: list[list[list[Concept]]] = []
    embedded = iter(model.embed_videos([video for video in videos if video.shown_steps]))
    for video in videos:
        if not video.shown_steps:
            concepts.append([])
            continue
        own = [step.sentence for step in video.steps] if video.id in trained_on else []
        count = top or per_segment(model, len(video.shown_steps))
        concepts.append(model.nearest(next(embedded), count, excluded=own))
    return concepts


def rouge_report(references: Sequence[str], summaries: dict[str, list[str]]) -> dict[str, Any]:
    """The report of `evaluate_summaries`, from each condition's summaries."""
    scores = {condition: rouge(references, texts) for condition, texts in summaries.items()}
    report: dict[str, Any] = {"videos": len(references)}
    for condition, values in scores.items():
        means = zip(ROUGE_TYPES, values.mean(0).tolist(), strict=True)
        report[condition] = {name: dict(zip(_MEASURES, row, strict=True)) for name, row in means}
    for other in ("none", "random"):
        gains = (scores["predicted"] - scores[other])[:, ROUGE_TYPES.index("rouge1"), _MEASURES.index("f1")]
        report[f"gain_over_{other}"] = {
            "mean": gains.mean().item(),
            "interval": bootstrap_interval(gains[:, None]).flatten().tolist(),
        }
    return report
