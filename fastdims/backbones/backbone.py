"""The networks that turn a frame into features (eq. 2). To add a kind, add a subclass of `Backbone` here."""

import json
from pathlib import Path
from typing import Any, ClassVar, Self

import safetensors.torch
import torch
from torch import Tensor, nn

from fastdims.backbones.files import ModelFiles
from fastdims.backbones.image_text import ImageTextModel
from fastdims.backbones.loading import LOADING, without_random_weights
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.runtime.device import fastest_dtype
from fastdims.settings import PRECOMPUTED, FrameSettings

KINDS: dict[str, type["Backbone"]] = {}
"""Every kind of backbone by the name that is stored, in the order in which they are tried."""

# With these, a stored recipe could have timm read other files or fetch from anywhere.
_TIMM_LOADER_OPTIONS = {
    "pretrained",
    "pretrained_cfg",
    "pretrained_cfg_overlay",
    "checkpoint_path",
    "cache_dir",
}


class Backbone(nn.Module):
    """From uint8 frames [N, 3, H, W] to features [N, F]. `BackboneDescription.load` makes one.

    Example:
        >>> class Brightness(Backbone, kind="brightness"):
        ...     def forward(self, frames):
        ...         return frames.float().mean((2, 3))
    """

    kind: ClassVar[str]
    has_files: ClassVar[bool] = False
    """Whether it is loaded from files. If not, users name it by its kind."""
    reads_text: ClassVar[bool] = False
    """Whether its features share a space with the embeddings of articles."""
    is_copied: ClassVar[bool] = False
    """Whether a model's folder holds a copy of it. Only then can it be trained."""
    least_match: ClassVar[float] = 0.0
    """A cover image whose cosine with every candidate is below this shows none of them.

    Each kind's value keeps the labels of 99% of covers that come from the video: see docs/results.md.
    """

    def __init_subclass__(cls, kind: str) -> None:
        cls.kind, KINDS[kind] = kind, cls

    @classmethod
    def source_in(cls, files: ModelFiles) -> str | None:
        """The name to load it by, if the files are of this kind."""
        return None

    @classmethod
    def load(cls, source: str, frames: FrameSettings, device: torch.device) -> Self:
        """The pretrained network."""
        return cls().to(device).eval()

    @classmethod
    def restore(cls, copy: Path, device: torch.device) -> Self:
        """The network in a file that `serialised` made."""
        raise NotImplementedError

    def serialised(self) -> bytes:
        """The copy that a model's folder holds."""
        raise NotImplementedError

    @torch.no_grad()
    def features(self, frames: Tensor) -> Tensor:
        """[N, F] in float16 on the CPU, as prepared data stores them."""
        fast = fastest_dtype(frames.device) != torch.float32
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=fast):
            return self(frames).to("cpu", torch.float16)


class Precomputed(Backbone, kind=PRECOMPUTED):
    """Stands for whatever made the `features` that rows bring with them."""


class Pixels(Backbone, kind="pixels"):
    """An 8 x 8 thumbnail. It needs no download, and is enough to tell colours and large shapes apart."""

    least_match = 0.2

    def forward(self, frames: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(frames / 127.5 - 1, 8).flatten(1)


class ImageTextBackbone(Backbone, kind="image-text"):
    """The image encoder of CLIP, SigLIP or a relative, from transformers or open_clip."""

    has_files = reads_text = True
    least_match = 0.55

    def __init__(self, model: ImageTextModel):
        super().__init__()
        self.model = model

    @classmethod
    def source_in(cls, files: ModelFiles) -> str | None:
        # A repository may hold its model for several libraries. A prefix asks for open_clip's.
        if files.has_prefix and files.open_clip_config:
            return files.prefixed_name
        if "model_type" in files.config and "vision_config" in files.config:
            return files.location
        return files.prefixed_name if files.open_clip_config else None

    @classmethod
    def load(cls, source: str, frames: FrameSettings, device: torch.device) -> Self:
        return cls(ImageTextModel(source, device))

    def features(self, frames: Tensor) -> Tensor:
        return (self.model.embed_images(frames) * self.model.size**0.5).to("cpu", torch.float16)


class TimmBackbone(Backbone, kind="timm"):
    """Any model of timm, without its classifier."""

    has_files = is_copied = True
    least_match = 0.35
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, recipe: dict[str, Any], device: torch.device):
        super().__init__()
        self.network, self.recipe = network, recipe
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(recipe[name]).view(3, 1, 1), persistent=False)
        self.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]

    @classmethod
    def source_in(cls, files: ModelFiles) -> str | None:
        if "architecture" in files.config:
            return files.prefixed_name
        in_timms_registry = not any(character in files.name for character in "/\\:")
        return files.name if in_timms_registry else None

    @classmethod
    def load(cls, source: str, frames: FrameSettings, device: torch.device) -> Self:
        files = ModelFiles(source)
        try:
            with LOADING, without_random_weights():
                import timm

                options = dict(files.config.get("model_args") or {}) if files.has_prefix else {}
                options["num_classes"] = 0
                config: Any = timm.create_model(source, **options).pretrained_cfg
                if config.get("fixed_input_size"):
                    options["img_size"] = frames.height, frames.width
                network = timm.create_model(source, pretrained=True, **options)
        except Exception as error:  # timm, the hub and its HTTP client each raise their own
            cause = " ".join(str(error).split())[:200]
            raise InputError(f"cannot load the backbone {frames.backbone}: {cause}") from error
        recipe = {"architecture": config["architecture"], "options": options}
        return cls(network, recipe | {"mean": config["mean"], "std": config["std"]}, device)

    @classmethod
    def restore(cls, copy: Path, device: torch.device) -> Self:
        with reading(copy):
            with safetensors.safe_open(copy, "pt") as file:
                recipe = json.loads(file.metadata()["recipe"])
            options = {
                name: value
                for name, value in recipe["options"].items()
                if name not in _TIMM_LOADER_OPTIONS and value is not None
            }
            with LOADING, without_random_weights():
                import timm

                network = timm.models.model_entrypoint(recipe["architecture"])(**options)
            network.load_state_dict(safetensors.torch.load_file(copy))
            return cls(network, recipe, device)

    def serialised(self) -> bytes:
        weights = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
        return safetensors.torch.save(weights, {"recipe": json.dumps(self.recipe)})

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(((frames - self.mean) / self.std).contiguous(memory_format=torch.channels_last))
