"""Scoring an epoch on the validation rows."""

import math

import numpy as np
import torch
from torch import Tensor

from fastdims.data.dataset import Dataset
from fastdims.model.dims import DIMS
from fastdims.runtime import distributed
from fastdims.store.folder import LoadedModel, ModelFolder
from fastdims.store.models import Diverged
from fastdims.training.evaluation import score_model
from fastdims.training.step import TrainingStep

TRUSTS = (1.0, 0.5, 0.25, 0.125, 0.0)
"""The weights that are tried for the learned cover score, beside an image-text model's match."""


class Validation:
    """Called with an epoch's weights, gives its `valid_loss`, its `score` and the figures behind that.

    Args:
        folder: The model that is being trained.
        step: Its training step, which holds the same weights.
        trust: The step's weight of the learned cover score, if it has one. Each call chooses it anew, and
            puts it among the weights that it was given.
        data: The validation data.
        rows: The numbers of the rows to score, ascending.
        model_class: The class that is being trained.

    Example:
        >>> Validation(folder, step, None, data, np.arange(len(data)))(step.weights())["score"]
    """

    def __init__(
        self,
        folder: ModelFolder,
        step: TrainingStep,
        trust: Tensor | None,
        data: Dataset,
        rows: np.ndarray,
        model_class: type[DIMS] = DIMS,
    ):
        self._folder, self._step, self._trust, self._data, self._rows = folder, step, trust, data, rows
        self._model = LoadedModel(folder, step.weights(), data.device, model_class)
        mine = rows[distributed.rank() :: distributed.world_size()]
        self._batches = data.by_length(mine, folder.settings.training.batch_size)

    def __call__(self, weights: dict[str, Tensor]) -> dict[str, float]:
        if self._trust is not None:
            weights["selector.match.trust"] = self._choose_trust(self._trust)
        loss = _total([self._step.loss(self._data.batch(rows)).total for rows in self._batches]) / len(
            self._rows
        )
        if not math.isfinite(loss):
            raise Diverged
        self._model.load(weights)
        scores = score_model(self._model, self._folder, self._data, self._rows).means()
        select_by, used = self._folder.settings.training.select_by, []
        if select_by != "cover" and (
            rouge := [value / 100 for name, value in scores.items() if "rouge" in name]
        ):
            used.append(float(np.mean(rouge)))
        if select_by != "summary" and "map" in scores:
            used.append(scores["map"])
        return {"valid_loss": loss, "score": float(np.mean(used)) if used else -loss} | scores

    def _choose_trust(self, trust: Tensor) -> Tensor:
        """Sets the one with the least cover loss. Each batch is gathered once for all of them."""
        losses: dict[float, list[Tensor]] = {value: [] for value in TRUSTS}
        for rows in self._batches:
            batch = self._data.batch(rows)._replace(target=None)
            for value in TRUSTS:
                trust.fill_(value)
                losses[value].append(self._step.loss(batch).cover)
        best = min(TRUSTS, key=lambda value: _total(losses[value]))
        return trust.fill_(best).to("cpu", torch.float32, copy=True)


def _total(losses: list[Tensor]) -> float:
    """Over the batches of all processes."""
    return sum(distributed.gather(float(sum(losses))))
