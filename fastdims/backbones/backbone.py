"""The network that turns a frame into features (eq. 2)."""

import json
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fastdims.backbones.image_text import ImageTextModel, is_image_text
from fastdims.errors import InputError
from fastdims.io.files import reading
from fastdims.runtime.device import fastest_dtype
from fastdims.settings import FrameSettings


class Backbone(nn.Module):
    """uint8 frames [N, 3, H, W] to features [N, F]."""

    @torch.no_grad()
    def features(self, frames: Tensor) -> Tensor:
        """float16 on the CPU, as prepared data stores them."""
        fast = fastest_dtype(frames.device) != torch.float32
        with torch.autocast(frames.device.type, torch.bfloat16, enabled=fast):
            return self(frames).to("cpu", torch.float16)

    def serialised(self) -> bytes | None:
        """The file from which `load_backbone` restores it with no download."""
        return None


class Pixels(Backbone):
    """An 8 x 8 thumbnail. It needs no download, and is enough to tell colours and large shapes apart."""

    def forward(self, frames: Tensor) -> Tensor:
        return nn.functional.adaptive_avg_pool2d(frames / 127.5 - 1, 8).flatten(1)


class ImageTextBackbone(Backbone):
    """Its features share a space with the embeddings of articles."""

    def __init__(self, model: ImageTextModel):
        super().__init__()
        self.model = model

    def features(self, frames: Tensor) -> Tensor:
        return (self.model.embed_images(frames) * self.model.size**0.5).to("cpu", torch.float16)


class TimmBackbone(Backbone):
    mean: Tensor
    std: Tensor

    def __init__(self, network: nn.Module, recipe: dict[str, Any]):
        super().__init__()
        self.network, self.recipe = network, recipe
        for name in ("mean", "std"):
            self.register_buffer(name, 255 * torch.tensor(recipe[name]).view(3, 1, 1), persistent=False)

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(((frames - self.mean) / self.std).contiguous(memory_format=torch.channels_last))

    def serialised(self) -> bytes:
        weights = {name: value.cpu().contiguous() for name, value in self.network.state_dict().items()}
        return safetensors.torch.save(weights, {"recipe": json.dumps(self.recipe)})


def load_backbone(settings: FrameSettings, device: torch.device, saved: Path | None = None) -> Backbone:
    """By name, or from the copy that a model folder holds."""
    backbone: Backbone
    if saved:
        backbone = _restore(saved)
    elif is_image_text(settings.backbone):
        return ImageTextBackbone(ImageTextModel(settings.backbone, device))
    else:
        backbone = Pixels() if settings.backbone == "pixels" else _download(settings)
    return backbone.to(device, memory_format=torch.channels_last).eval()  # type: ignore[call-overload]


class _NoRandomWeights(TorchFunctionMode):
    """For a network whose weights are about to be replaced. The meta device would lose computed buffers."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.normal_, Tensor.uniform_, nn.init.kaiming_uniform_):
            return args[0] if args else kwargs["tensor"]
        return func(*args, **kwargs or {})


def _download(settings: FrameSettings) -> TimmBackbone:
    import timm

    try:
        with _NoRandomWeights():
            config: Any = timm.create_model(settings.backbone, num_classes=0).pretrained_cfg
        size = {"img_size": (settings.height, settings.width)} if config.get("fixed_input_size") else {}
        options: dict[str, Any] = {"num_classes": 0, **size}
        network = timm.create_model(settings.backbone, pretrained=True, **options)
    except Exception as error:  # timm, the hub and its HTTP client each raise their own
        cause = " ".join(str(error).split())[:200]
        raise InputError(f"cannot load the backbone {settings.backbone}: {cause}") from error
    recipe = {"architecture": config["architecture"], "options": options}
    return TimmBackbone(network, recipe | {"mean": config["mean"], "std": config["std"]})


def _restore(path: Path) -> TimmBackbone:
    import timm

    with reading(path):
        with safetensors.safe_open(path, "pt") as file:
            recipe = json.loads(file.metadata()["recipe"])
        size = {name: value for name, value in recipe["options"].items() if name == "img_size"}
        with _NoRandomWeights():
            network = timm.models.model_entrypoint(recipe["architecture"])(num_classes=0, **size)
        network.load_state_dict(safetensors.torch.load_file(path))
        return TimmBackbone(network, recipe)
