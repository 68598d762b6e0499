"""The options, splits and caches that the experiments share."""

import argparse
import json
import re
from pathlib import Path

from safetensors.torch import load_file, save_file

from fastdims.backbones.image_text import Encoded
from fastdims.concepts import read_dataset
from fastdims.concepts.features import Examples, Pairs
from fastdims.io.files import atomic, write_json


def parser(description):
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--data", type=Path, required=True, help="a folder with videos.jsonl and its frames")
    options.add_argument("--cache", type=Path, required=True)
    options.add_argument(
        "--held-out", action="store_true", help="score on training videos, to choose settings"
    )
    return options


def shown_videos(options, subset):
    return [video for video in read_dataset(options.data / "videos.jsonl", subset) if video.shown_steps]


def cached_pairs(options, name, subset, views, load_encoder):
    path = _path(options, f"{name} {subset} views" if views else f"{name} {subset}", ".safetensors")
    if not path.exists():
        encoder = load_encoder()
        pairs = Examples(shown_videos(options, subset), encoder).encode(encoder, views)
        tensors = {
            f"{side}.{k}": v for side in Pairs._fields[:2] for k, v in getattr(pairs, side)._asdict().items()
        }
        with atomic(path) as partial:
            save_file(tensors | {"target": pairs.target}, partial)
    tensors = load_file(path)
    sides = (Encoded._make(tensors[f"{side}.{k}"] for k in Encoded._fields) for side in Pairs._fields[:2])
    return Pairs(*sides, tensors["target"])


def cached(options, name, compute):
    path = _path(options, name, ".json")
    if not path.exists():
        write_json(path, compute())
    return json.loads(path.read_bytes())


def _path(options, name, suffix):
    return options.cache / (re.sub(r"[^\w.]+", "-", name) + suffix)
