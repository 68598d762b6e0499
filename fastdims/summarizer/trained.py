"""Summarising with a DIMS model."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fastdims.backbones.backbone import Backbone, load_backbone
from fastdims.data.candidates import CandidateReader, Candidates, candidates_of, similarities
from fastdims.data.manifest import Row
from fastdims.data.shards import file_state
from fastdims.data.vocabulary import Texts
from fastdims.errors import InputError
from fastdims.io.images import to_image
from fastdims.model.batch import Batch
from fastdims.model.config import PAD
from fastdims.presets import FrameSettings
from fastdims.store.folder import WEIGHTS, LoadedModel, ModelFolder
from fastdims.summarizer.covers import CANDIDATES_PER_COVER, best_covers, clearest_covers
from fastdims.summarizer.result import Attention, Result
from fastdims.text.words import Article


@dataclass
class _Item:
    """One row on its way through the model."""

    row: Row
    article: Article
    candidates: Candidates | None = None
    summaries: Sequence[list[int]] = ()
    cover_scores: Tensor | None = None


class TrainedRoute:
    def __init__(self, folder: ModelFolder, device: torch.device):
        self.folder, self.settings = folder, folder.settings
        self.model = LoadedModel(folder, folder.weights(), device)
        self.window = self.model.batch_size * (1 if self.settings.model.sees_video else 8)
        self.identity = asdict(self.settings), file_state(str(folder.path / WEIGHTS))

    @cached_property
    def backbone(self) -> Backbone:
        saved, device = self.folder.saved_backbone, self.model.device
        return self.model.tuned_backbone or load_backbone(self.settings.frames, device, saved)

    def _reader(
        self, frames: FrameSettings, keep_pixels: bool = False, inspect: bool = True
    ) -> CandidateReader:
        return CandidateReader(frames, self.model.device, lambda: self.backbone, keep_pixels, inspect)

    def __call__(self, rows: Sequence[Row], covers: int, explain: bool) -> list[Result | InputError]:
        results: list[Result | InputError] = []
        inspect = bool(covers) and self.settings.model.chooses_cover
        for item in self._predict(rows, self._reader(self.settings.frames, explain, inspect)):
            try:
                if isinstance(item, InputError):
                    raise item
                results.append(self._result(item, covers, explain))
            except InputError as error:
                results.append(error)
        return results

    def _predict(self, rows: Sequence[Row], reader: CandidateReader) -> list[_Item | InputError]:
        sees_video = self.settings.model.sees_video
        found = reader.read([row._replace(cover="") for row in rows]) if sees_video else {}
        items: list[_Item | InputError] = []
        for row in rows:
            item = _Item(row, Article(row.content, self.settings.text.source_length))
            try:
                if sees_video and row.files:
                    reader.check(row.content)
                    item.candidates = candidates_of(row, found)
                    if (size := item.candidates.features.shape[1]) != self.settings.model.frame_feature_size:
                        wanted = self.settings.model.frame_feature_size
                        raise InputError(
                            f"{row.files[0]}: {size} features a frame, and the model takes {wanted}"
                        )
                items.append(item)
            except InputError as error:
                items.append(error)

        usable = sorted(
            (item for item in items if isinstance(item, _Item)), key=lambda item: item.article.length
        )
        for start in range(0, len(usable), self.model.batch_size):
            group = usable[start : start + self.model.batch_size]
            tokens, _, cover_scores = self.model(self._batch(group))
            for place, item in enumerate(group):
                item.summaries = [] if tokens is None else tokens[place].tolist()
                if cover_scores is not None and item.candidates:
                    item.cover_scores = cover_scores[place, : len(item.candidates.features)]
        return items

    def _batch(self, items: list[_Item]) -> Batch:
        texts = Texts.of([item.article.words for item in items], [[]] * len(items))
        source, _ = self.folder.vocabulary.encode(texts, int(texts.content_length.max()), 0)
        batch = Batch(
            torch.from_numpy(source).long().contiguous(), torch.from_numpy(texts.content_length).long()
        )
        if not any(item.candidates for item in items):
            return batch
        none = torch.zeros(0, self.settings.model.frame_feature_size, dtype=torch.float16)
        features = [item.candidates.features if item.candidates else none for item in items]
        articles = self._reader(self.settings.frames).embed([item.row.content for item in items])
        return batch._replace(
            frames=pad_sequence(features, batch_first=True),
            frame_count=torch.tensor(list(map(len, features))),
            similarity=None if articles is None else similarities(features, articles),
        )

    def _result(self, item: _Item, covers: int, explain: bool) -> Result:
        row, article, config = item.row, item.article, self.settings.model
        pieces = [article.spell(self.folder.vocabulary.decode(ids, article.words)) for ids in item.summaries]
        best, *others = ["".join(own) for own in pieces] or [""]
        result = Result(best, alternatives=[other for other in others if other], article=row.content)
        if article.length > len(article.words):
            result.notes.append(
                f"The article has {article.length:,} words; the model read the first {len(article.words)}."
            )
        if (share := self.folder.vocabulary.known_share(article.words)) < 0.2:
            result.notes.append(
                f"The model knows only {share:.0%} of the article's words: is it in another language?"
            )
        if not config.summary:
            result.notes.append("The model was trained only to choose covers, so there is no summary.")
        if config.sees_video and not row.files:
            result.notes.append("The model was trained with video, and was given none.")

        if covers and item.candidates and item.cover_scores is not None:
            ranked = self._with_more_frames(item, covers)
            result.covers = best_covers(row, ranked.candidates, ranked.cover_scores, covers)
        elif covers and (row.video or row.frames):
            result.covers = clearest_covers(row, covers)
            result.notes.append(
                "The model was not trained to choose covers: these are only the clearest frames."
            )
        if explain:
            self._explain(item, pieces[0] if pieces else [], result)
        return result

    def _with_more_frames(self, item: _Item, covers: int) -> _Item:
        """Several covers need frames to spare. The summary stays that of the model's usual frames."""
        assert item.candidates
        if not item.row.video or covers == 1 or 2 * covers <= len(item.candidates.features):
            return item
        frames = replace(self.settings.frames, sampler="evenly", count=CANDIDATES_PER_COVER * covers)
        (more,) = self._predict([item.row], self._reader(frames))
        if isinstance(more, InputError):
            raise more
        return more

    def _explain(self, item: _Item, pieces: list[str], result: Result) -> None:
        batch = self._batch([item])
        if pieces:
            batch = batch._replace(target=torch.tensor([[n for n in item.summaries[0] if n != PAD]]))
        copied, weights = self.model.predictor.model.explain(batch.to(self.model.device))
        if copied is not None:
            result.copied = list(zip(pieces, copied[0].tolist(), strict=True))
        if weights is not None and (own := item.candidates):
            size, count = self.settings.model.segment_length, len(own.features)
            spans = [range(start, min(start + size, count)) for start in range(0, count, size)]
            result.attention = Attention(
                [
                    " " * spaced + word
                    for spaced, word in zip(item.article.spaced, item.article.words, strict=True)
                ],
                weights[0].T.tolist(),
                [[] if own.pixels is None else [to_image(own.pixels[at]) for at in span] for span in spans],
                [
                    f"{own.seconds[span[0]]:.1f} to {own.seconds[span[-1]]:.1f} s"
                    if own.seconds
                    else f"frames {span[0]} to {span[-1]}"
                    for span in spans
                ],
            )
