"""DIMS for Lightning's `Trainer`. Importing this needs the `lightning` package."""

import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

import torch
from lightning.pytorch import LightningModule
from torch import Tensor

from fastdims.backbones.description import BackboneDescription
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.model.batch import Batch
from fastdims.settings import Settings
from fastdims.store.folder import ModelFolder
from fastdims.store.pretrained import DIMS


class LightningDIMS(DIMS, LightningModule):
    """A `DIMS` that is a `LightningModule`, with the optimizer, schedule and clipping of its settings.

    It logs `loss` and `valid_loss`, each the mean of a row. Its folders are those of a plain `DIMS`. With
    Adagrad, it has no weight decay.

    Example:
        >>> model = LightningDIMS.from_dataset(dataset)
        >>> lightning.Trainer(max_epochs=10).fit(model, DataLoader(dataset, 48, True, collate_fn=collate))
        >>> model.save_pretrained("model")
    """

    def training_step(self, batch: Batch) -> Tensor:
        return self._logged_loss("loss", batch)

    def validation_step(self, batch: Batch) -> Tensor:
        return self._logged_loss("valid_loss", batch)

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Adds all that `load_from_checkpoint` needs but the weights, in types that load without pickle."""
        backbone = self.folder.backbone
        checkpoint["fastdims"] = {
            "settings": asdict(self.settings),
            "words": self.vocabulary.words,
            "backbone": backbone and backbone.stored(),
            "backbone_copy": str(backbone.copy.absolute()) if backbone and backbone.copy else None,
            "tuned_backbone": self._tuned_backbone,
        }

    @classmethod
    def load_from_checkpoint(  # type: ignore[override]
        cls, checkpoint_path: Path | str, map_location: Any = "cpu", **options: Any
    ) -> Self:
        """The model in one of Lightning's checkpoints, with its settings and vocabulary."""
        stored = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=True)["fastdims"]
        settings, backbone = Settings().change(stored["settings"]), None
        model = super().load_from_checkpoint(checkpoint_path, map_location, config=settings.model, **options)
        if stored["backbone"]:
            copy = stored["backbone_copy"] and Path(stored["backbone_copy"])
            backbone = BackboneDescription(**stored["backbone"], copy=copy)
        model.folder = ModelFolder(Path(), settings, Vocabulary(stored["words"]), backbone)
        model._tuned_backbone = stored["tuned_backbone"]
        return model

    def on_fit_start(self) -> None:
        self.train()  # `from_pretrained` turns dropout off, and Lightning leaves the mode as it finds it

    def configure_optimizers(self) -> Any:
        settings, steps = self.settings.training, self.trainer.estimated_stepping_batches
        if not 0 < steps < math.inf:
            raise InputError("the learning rate's schedule needs the Trainer's max_epochs or max_steps")
        batches = self.trainer.num_training_batches / self.trainer.accumulate_grad_batches
        if settings.optimizer == "adam":
            decay = settings.weight_decay_for(math.ceil(min(batches, steps)))
            optimizer: torch.optim.Optimizer = torch.optim.AdamW(
                self.parameters(), settings.learning_rate, weight_decay=decay
            )
        else:
            optimizer = torch.optim.Adagrad(
                self.parameters(), settings.learning_rate, initial_accumulator_value=0.1
            )
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: settings.learning_rate_at(step, int(steps)) / settings.learning_rate
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def configure_gradient_clipping(
        self,
        optimizer: torch.optim.Optimizer,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_val is None:
            gradient_clip_val, gradient_clip_algorithm = self.settings.training.clip_value, "value"
        self.clip_gradients(optimizer, gradient_clip_val, gradient_clip_algorithm)

    def _logged_loss(self, name: str, batch: Batch) -> Tensor:
        rows = len(batch.source)
        loss = self(batch).total / rows
        self.log(name, loss, batch_size=rows, prog_bar=True, sync_dist=not self.training)
        return loss
