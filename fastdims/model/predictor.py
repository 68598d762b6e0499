"""Summaries and cover scores from a trained model."""

from collections.abc import Iterator
from contextlib import nullcontext
from copy import deepcopy
from itertools import chain
from threading import Lock
from typing import NamedTuple

import torch
from torch import Tensor

from fastdims.model.batch import Batch
from fastdims.model.dims import DIMS
from fastdims.model.graphs import runner
from fastdims.nn.beam_search import Progress, finish
from fastdims.runtime.device import fastest_dtype
from fastdims.settings import SearchSettings


class Prediction(NamedTuple):
    """On the CPU. A field is None where the model does not have that task, or the batch no frames."""

    tokens: Tensor | None
    """[B, n_best, max_length] in the source's ids, best first, with PAD after the last word."""
    scores: Tensor | None
    cover_scores: Tensor | None
    """[B, N]: higher is better, and -inf on padding."""


class Predictor:
    """Writes summaries and scores covers. On a GPU it runs as CUDA graphs.

    Args:
        model: A trained model. It is copied unless it is ready to run as it is.
        settings: Those of the beam search.
        device: Where to run.
        dtype: By default bf16 on a GPU that has it, and fp32 on the CPU.

    Returns:
        Called on a `Batch`, a `Prediction`.

    Example:
        >>> model = DIMS(DIMSConfig(vocab_size=100, frame_feature_size=0))
        >>> batch = Batch(source=torch.randint(4, 100, (2, 9)), source_length=torch.tensor([9, 6]))
        >>> tokens, scores, cover_scores = Predictor(model, SearchSettings())(batch)
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        model: DIMS,
        settings: SearchSettings,
        device: torch.device | str = "cpu",
        dtype: torch.dtype | None = None,
    ) -> None:
        device = torch.device(device)
        weight, dtype = model.embedding.weight, dtype or fastest_dtype(device, large=False)
        if model.training or (weight.device, weight.dtype) != (device, dtype):
            model = deepcopy(model).to(device, dtype).eval()
        self.model, self.settings = model, settings
        weights = sum(weight.numel() for weight in model.parameters())
        case = f"{weights:,} weights, {settings.beams} beams, {settings.max_length} words, {dtype}"
        self._run = runner(device, "the search's graph", case)
        # Graphs read and write the same memory in every call.
        self._one_at_a_time = Lock() if device.type == "cuda" else nullcontext()

    @torch.inference_mode(False)  # the graphs' buffers must also serve later calls outside it
    @torch.no_grad()
    def __call__(self, batch: Batch) -> Prediction:
        with self._one_at_a_time:
            return self._predict(batch)

    def _predict(self, batch: Batch) -> Prediction:
        rows, stages = len(batch.source), self._run(self._stages, batch._replace(target=None, cover=None))
        progress, covers = next(stages)
        if covers is not None and batch.frames is not None:
            covers = covers[:rows, : batch.frames.shape[1]].to("cpu", copy=True)
        if progress is None:
            return Prediction(None, None, covers)
        best = finish(chain([progress], (later for later, _ in stages if later is not None)))
        return Prediction(best.words[:rows].cpu(), best.scores[:rows].cpu(), covers)

    def _stages(self, batch: Batch) -> Iterator[tuple[Progress | None, Tensor | None]]:
        model = self.model
        encoding = model.encode(batch)
        covers = (
            model.selector(encoding, batch)
            if model.config.chooses_cover and encoding.frames is not None
            else None
        )
        if model.config.summary:
            for progress in model.decoder.search(encoding, batch, model.embedding.weight, self.settings):
                yield progress, covers
        else:
            yield None, covers
