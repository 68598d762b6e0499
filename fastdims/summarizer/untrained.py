"""Summarising with pretrained models alone."""

from collections.abc import Sequence
from functools import cached_property

import torch

from fastdims.backbones.image_text import ImageTextModel
from fastdims.covers.cover import Cover
from fastdims.covers.matching import match_covers
from fastdims.data.manifest import Row
from fastdims.errors import InputError
from fastdims.settings import DEFAULT_IMAGE_TEXT_MODEL, DEFAULT_SUMMARIZER
from fastdims.summarizer.covers import best_covers, pictures
from fastdims.summarizer.result import Result
from fastdims.writers.pretrained import TextSummarizer


class UntrainedRoute:
    def __init__(self, summarizer: str | None, image_text_model: str | None, device: torch.device):
        self.identity = summarizer or DEFAULT_SUMMARIZER, image_text_model or DEFAULT_IMAGE_TEXT_MODEL
        self.device, self.window = device, 64 if device.type == "cuda" else 8
        self.writer = TextSummarizer(self.identity[0], device)

    @cached_property
    def matcher(self) -> ImageTextModel:
        return ImageTextModel(self.identity[1], self.device)

    def __call__(self, rows: Sequence[Row], covers: int, explain: bool) -> list[Result | InputError]:
        results: list[Result | InputError] = []
        for row in rows:
            try:
                article = self.writer.checked(row.content, "the article")
            except InputError as error:
                results.append(error)
                continue
            # A model that cannot load is no fault of this row, so that error ends the call.
            matcher = self.matcher if covers and (row.video or row.frames) else None
            try:
                results.append(Result("", _covers(matcher, row, covers) if matcher else [], article=article))
            except InputError as error:
                results.append(error)
        usable = [result for result in results if isinstance(result, Result)]
        for result, summary in zip(usable, self.writer([result.article for result in usable]), strict=True):
            result.summary = summary
        return results


def _covers(matcher: ImageTextModel, row: Row, count: int) -> list[Cover]:
    if row.video:
        return match_covers(matcher, row.content, row.video, count)
    matcher.reader.check(row.content, "the article")
    scores = matcher.embed_images(pictures(row)) @ matcher.embed_texts([row.content])[0]
    return best_covers(row, None, scores, count)
