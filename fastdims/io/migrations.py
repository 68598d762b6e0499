"""The versions of the stored formats, and the steps from each released one to the next.

No other module knows an old format. To change a format, append a step: its version follows from their number.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fastdims.errors import InputError
from fastdims.io.files import reading

if TYPE_CHECKING:
    from torch import Tensor

Header = dict[str, Any]
Step = Callable[[Header, Path], Header]
"""From a header and the folder that holds it, to the header of the next version."""


def _only_the_weights_change(header: Header, _: Path) -> Header:
    return header


def _describe_models_backbone(header: Header, _: Path) -> Header:
    model, backbone = header["model"], None
    if model["frame_feature_size"] and (model["cover"] or model["global_attention"]):
        backbone = _backbone(header["frames"]["backbone"], reads_text=model["pretrained_similarity"])
    return header | {"backbone": backbone}


def _add_views_and_discount(header: Header, _: Path) -> Header:
    return header | {"config": {"views": False, "discount": 0.0} | header["config"]}


def _add_kernels_and_frame_groups(header: Header, _: Path) -> Header:
    return header | {"kernels": {}, "position": header["position"] | {"groups_by_frames": False}}


def _describe_prepared_data(header: Header, folder: Path) -> Header:
    from safetensors import safe_open

    def has_similarity(name: str) -> bool:
        with reading(path := folder / "shards" / Path(name).name), safe_open(path, "np") as file:
            return "similarity" in file.keys()  # noqa: SIM118

    backbone = None
    if header["frames"]:
        reads_text = any(has_similarity(shard["frames"]) for shard in header["shards"])
        backbone = _backbone(header["frames"]["backbone"], reads_text)
    shards = [shard | {"sources": [shard["text"], shard["frames"]]} for shard in header["shards"]]
    return header | {"backbone": backbone, "shards": shards, "unmatched": 0}


def _backbone(name: str, reads_text: bool) -> Header:
    if reads_text:
        return {"kind": "image-text", "source": name}
    return {"kind": name if name in ("pixels", "precomputed") else "timm", "source": name}


_STEPS: dict[str, list[Step]] = {
    "dims": [_only_the_weights_change, _describe_models_backbone],
    "concepts": [_add_views_and_discount],
    "run": [],
    "checkpoint": [_add_kernels_and_frame_groups],
    "prepared": [_describe_prepared_data],
}


def stamped(kind: str, header: Header) -> Header:
    """A header as it is written today, with its `format_version` first.

    Args:
        kind: `dims` or `concepts` for a model's config, `run`, `checkpoint` or `prepared`.
        header: Its content.

    Example:
        >>> stamped("run", {"finished": False})
        {'format_version': 1, 'finished': False}
    """
    return {"format_version": len(_STEPS[kind]) + 1} | header


def migrated(kind: str, header: Header, path: Path) -> Header:
    """Brings a stored header to today's format, or refuses a newer one.

    Args:
        kind: As for `stamped`.
        header: As it was stored, with its `format_version`.
        path: The file that held it.

    Returns:
        The header in today's form, without its version.

    Example:
        >>> migrated("run", {"format_version": 1, "finished": False}, Path("training.json"))
        {'finished': False}
    """
    with reading(path):
        if (version := header["format_version"]) > len(_STEPS[kind]) + 1:
            raise InputError(f"{path}: format {version} is newer than this release reads; upgrade fastdims")
        for step in _STEPS[kind][version - 1 :]:
            header = step(header, path.parent)
    return {key: value for key, value in header.items() if key != "format_version"}


def read_migrated(kind: str, path: Path) -> Header:
    """Reads a JSON file of any released version, and returns it as `migrated` does."""
    with reading(path):
        return migrated(kind, json.loads(path.read_bytes()), path)


def model_kind(header: Header) -> str | None:
    """`dims` or `concepts` for the stored `config.json` of a model of any version, else None."""
    if "format_version" not in header:
        return None
    return header.get("kind", "dims" if {"tokenizer", "model"} <= header.keys() else None)


def migrated_weights(
    kind: str, version: int, header: Header, weights: dict[str, "Tensor"]
) -> dict[str, "Tensor"]:
    """Brings a model's weights to today's format.

    Args:
        kind: `dims` or `concepts`.
        version: The `format_version` that the model was stored with.
        header: Its `config.json`, migrated.
        weights: As they were stored.

    Returns:
        The weights by the names of today's modules.
    """
    import torch

    if (
        kind == "dims"
        and version < 2
        and header["model"]["pretrained_similarity"]
        and header["model"]["cover"]
    ):
        size = header["model"]["frame_feature_size"]
        plain_cosine = {
            "mean": torch.zeros(size),
            "covariance": torch.zeros(size, size),
            "trust": torch.ones(()),
        }
        weights = {f"selector.match.{name}": value for name, value in plain_cosine.items()} | weights
    return weights
