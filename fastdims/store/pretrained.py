"""The public `DIMS`: the network, with what it takes to save it, share it and hand it to a trainer."""

import json
from contextlib import nullcontext
from dataclasses import asdict, astuple, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor

from fastdims.backbones.description import BackboneDescription
from fastdims.backbones.loading import without_random_weights
from fastdims.data.vocabulary import Vocabulary
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.model import dims
from fastdims.model.batch import Batch
from fastdims.runtime.progress import log
from fastdims.settings import PRECOMPUTED, DIMSConfig, FrameSettings, Settings
from fastdims.store import hub
from fastdims.store.architecture import architecture_of, class_for, class_name
from fastdims.store.card import model_card
from fastdims.store.folder import ModelFolder, calibrate, split_tuned
from fastdims.store.layout import BACKBONE, RUN, WEIGHTS
from fastdims.store.models import weights_bytes
from fastdims.store.saving import held_kind, saving_model

if TYPE_CHECKING:
    from huggingface_hub import CommitInfo

    from fastdims.training.dataset import ManifestDataset


class _TrainerConfig(DIMSConfig):
    """As `transformers.Trainer` needs it: it sets `use_cache`, and logs it. The fields stay frozen."""

    __hash__ = DIMSConfig.__hash__

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DIMSConfig) and astuple(self) == astuple(other)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def to_json_string(self) -> str:
        return json.dumps(asdict(self), indent=2)


class DIMS(dims.DIMS):
    """The model of the paper, as an `nn.Module`. `Predictor` writes summaries and ranks covers with it.

    To change it, write a subclass whose constructor takes the config alone.

    Args:
        config: Its sizes and switches.

    Example:
        >>> model = DIMS(DIMSConfig(vocab_size=100, hidden_size=16, frame_feature_size=0))
        >>> source = torch.randint(4, 100, (2, 9))
        >>> batch = Batch(source, source_length=torch.tensor([9, 5]), target=source[:, :3])
        >>> model(batch).total.backward()
    """

    same_architecture: ClassVar[bool] = False
    """Set it in a subclass that changes only the training, and its folders open without that class."""

    def __init__(self, config: DIMSConfig) -> None:
        super().__init__(_TrainerConfig(**asdict(config)) if type(config) is DIMSConfig else config)
        self.folder = ModelFolder(
            Path(),
            Settings(model=config, frames=FrameSettings(PRECOMPUTED)),
            Vocabulary([]),
            BackboneDescription(PRECOMPUTED, PRECOMPUTED) if config.sees_video else None,
        )
        self._tuned_backbone: dict[str, Tensor] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """The training losses.

        Args:
            *args: A `Batch`. A loss is 0 where the batch lacks its labels.
            **kwargs: Or else the batch's fields by name, as `transformers.Trainer` passes them.

        Returns:
            For a `Batch`, the losses `summary`, `cover` and `total`, each summed over the rows. For fields, a
            dict whose `loss` is the mean of a row.
        """
        # Here and not in `forward`, so that a subclass's `forward(batch)` serves both.
        if args or "source" not in kwargs:
            return super().__call__(*args, **kwargs)
        kwargs.pop("return_loss", None)
        losses = super().__call__(batch := Batch(**kwargs))
        return {"loss": losses.total / batch.source_length.count_nonzero().clamp(min=1)}

    @property
    def settings(self) -> Settings:
        """All its settings: `model`, `text`, `frames`, `training` and `search`."""
        return self.folder.settings

    @property
    def vocabulary(self) -> Vocabulary:
        """Its `words` by id. It is empty in a model that was made from a config alone."""
        return self.folder.vocabulary

    @classmethod
    def from_dataset(cls, dataset: "ManifestDataset") -> Self:
        """A new model with a dataset's vocabulary and settings, as `fastdims train` would start it.

        Args:
            dataset: The training data.

        Returns:
            The model, with random weights.

        Example:
            >>> model = DIMS.from_dataset(ManifestDataset("train.jsonl", settings={"hidden_size": 256}))
        """
        model = cls(dataset.folder.settings.model)
        model.folder = dataset.folder
        calibrate(model, dataset.prepared)
        return model

    @classmethod
    def from_pretrained(cls, folder_or_hub_id: Path | str, *, revision: str | None = None) -> Self:
        """Loads what `fastdims train`, `save_pretrained` or `push_to_hub` wrote, in any release.

        A subclass may load a model of one of its bases. The weights that it adds then start at random.

        Args:
            folder_or_hub_id: A folder, or `owner/name` on the Hugging Face Hub.
            revision: A branch, tag or commit on the Hub. `owner/name@revision` says the same.

        Returns:
            The model, in float32 on the CPU and in evaluation mode.

        Example:
            >>> model = DIMS.from_pretrained("owner/name", revision="v1")
        """
        folder = ModelFolder.open(hub.at_revision(folder_or_hub_id, revision), need_vocabulary=False)
        model_class: Any = class_for(folder.architecture, cls, folder.path)
        weights = folder.weights()
        own, tuned = split_tuned(weights) if folder.settings.frames.train_backbone else (weights, {})
        extends_it = class_name(architecture_of(model_class)) != class_name(folder.architecture)
        with nullcontext() if extends_it else without_random_weights():
            model = model_class(folder.settings.model)
        with reading(folder.path / WEIGHTS):
            missing, unused = model.load_state_dict(own, strict=not extends_it)
        if missing:
            log.warning(f"Not in {folder_or_hub_id}, so left as they start: {', '.join(missing)}")
        if unused:
            log.warning(f"In {folder_or_hub_id}, but not in {model_class.__name__}: {', '.join(unused)}")
        model.folder, model._tuned_backbone = folder, tuned
        return model.eval()

    def save_pretrained(self, folder: Path | str, *, overwrite: bool = False) -> None:
        """Writes a folder for `from_pretrained` and, if the model has a vocabulary, for every command.

        Args:
            folder: A model that `save_pretrained` wrote there is replaced. Files of yours are kept.
            overwrite: Also replace a concept model, or a run of `fastdims train` with its checkpoints.

        Example:
            >>> model.save_pretrained("model")
        """
        path = Path(folder).expanduser()
        if not overwrite and (held := held_kind(path)) and (held != "dims" or (path / RUN).exists()):
            raise InputError(f"{path} holds what a command trained; choose another folder, or overwrite=True")
        files = self._files()
        with saving_model(path, "dims", "overwrite") as staged:
            for name, content in files.items():
                (staged / name).write_bytes(content)

    def push_to_hub(
        self,
        repo_id: str,
        *,
        private: bool = True,
        revision: str | None = None,
        commit_message: str = "Upload a DIMS model",
        token: str | None = None,
    ) -> "CommitInfo":
        """Uploads the model in one commit, with a model card if the repository has none.

        Args:
            repo_id: `owner/name`, or a name in your own account. It is made if need be.
            private: Whether a new repository is private. The vocabulary holds words of your articles.
            revision: The branch, which is made if need be. The default is `main`.
            commit_message: The commit's subject.
            token: By default that of `hf auth login` or `$HF_TOKEN`.

        Returns:
            The commit, whose `oid` is a `revision` for `from_pretrained`.

        Example:
            >>> commit = model.push_to_hub("owner/name", private=False)
        """
        backbone = self.folder.backbone
        if backbone and backbone.network.reads_text and backbone.weights:
            raise InputError(f"the backbone {backbone.source} is a folder, which the Hub's users cannot load")
        return hub.push(
            repo_id,
            self._files(),
            card=lambda name: model_card(self._as_folder(), name),
            private=private,
            revision=revision,
            commit_message=commit_message,
            token=token,
        )

    def _as_folder(self) -> ModelFolder:
        return replace(self.folder, architecture=architecture_of(type(self)))

    def _files(self) -> dict[str, bytes]:
        # Copies, since safetensors refuses weights that share memory.
        weights = {
            name: value.to("cpu", torch.float32 if value.is_floating_point() else None, copy=True)
            for name, value in self.state_dict().items()
        }
        files = {WEIGHTS: weights_bytes(weights | self._tuned_backbone)} | self._as_folder().text_files()
        backbone = self.folder.backbone
        if backbone and backbone.copy:
            with reading(backbone.copy):
                files[BACKBONE] = backbone.copy.read_bytes()
        elif backbone and backbone.network.is_copied:
            files[BACKBONE] = self.folder.load_backbone(torch.device("cpu")).serialised()
        return files
