"""DIMS with its backbone, to train the two together."""

import torch
from torch import Tensor, nn

from fastdims.backbones.backbone import Backbone
from fastdims.model.batch import Batch
from fastdims.model.config import DIMSConfig
from fastdims.model.dims import DIMS, Losses
from fastdims.store.folder import TUNED


class EndToEnd(DIMS):
    """Takes uint8 frames [B, N, 3, H, W].

    The backbone's weights are held divided by `rate`. An update of Adam has the same size whatever the
    scale of its gradient, so they move `rate` times as fast as the rest, under one learning rate.

    Args:
        config: The model's sizes.
        backbone: A pretrained one.
        rate: The share of the learning rate that the backbone gets.

    Example:
        >>> model = EndToEnd(config, backbone, rate=0.01)
        >>> model.scale_down()
        >>> weights = model.true_weights(TrainingStep(model, OptimizerSettings(), device).weights())
    """

    def __init__(self, config: DIMSConfig, backbone: Backbone, rate: float):
        super().__init__(config)
        self.backbone, self.rate = backbone, rate
        self._scaled = [name for name, _ in backbone.named_parameters()]

    @classmethod
    def around(cls, model_class: type[DIMS]) -> type["EndToEnd"]:
        """This class over a subclass of `DIMS`, which then gets the backbone's features as usual."""
        return (
            cls
            if model_class is DIMS
            else type(cls.__name__, (cls, model_class), {"same_architecture": True})
        )

    def scale_down(self) -> None:
        """Call once, when the starting weights are in place."""
        for weight in self.backbone.parameters():
            weight.data = weight.data.contiguous() / self.rate

    def true_weights(self, weights: dict[str, Tensor]) -> dict[str, Tensor]:
        """A state dict of this model, with the backbone's weights at their real scale."""
        return weights | {TUNED + name: weights[TUNED + name] * self.rate for name in self._scaled}

    def train(self, mode: bool = True) -> "EndToEnd":
        super().train(mode)
        nn.Module.eval(self.backbone)  # batch statistics would mix a row with padding and with other rows
        return self

    def forward(self, batch: Batch) -> Losses:
        assert batch.frames is not None
        weights = {name: weight * self.rate for name, weight in self.backbone.named_parameters()}
        features = torch.func.functional_call(self.backbone, weights, batch.frames.flatten(0, 1))
        return super().forward(batch._replace(frames=features.unflatten(0, batch.frames.shape[:2])))
