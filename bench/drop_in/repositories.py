"""Loads the real modules from a folder, without the packages that the rest of their repository needs."""

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import Mock

from bench.drop_in import stand_ins


@contextmanager
def _bare_packages(folder: Path, *names: str, absent: tuple[str, ...]) -> Iterator[None]:
    """Makes packages importable without their `__init__`, and mocks `absent`, until the block ends."""
    for name in names:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    mocked = {name: Mock() for name in absent if name not in sys.modules}
    sys.modules.update(mocked)
    try:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about their use of torch
            yield
    finally:
        for name in [name for name in sys.modules if name in mocked or name.partition(".")[0] in names]:
            del sys.modules[name]


def opennmt(source: Path | int) -> Any:
    """`source` is a folder that holds `onmt/`, or the major version of a stand-in."""
    if isinstance(source, int):
        return stand_ins.opennmt(source)
    packages = ("onmt", "onmt.utils", "onmt.models", "onmt.encoders", "onmt.decoders")
    with _bare_packages(
        source, *packages, absent=("onmt.model_builder", "onmt.models.sru", "onmt.modules.sru")
    ):
        modules = import_module("onmt.modules")
        root = sys.modules["onmt"]
        root.utils = sys.modules["onmt.utils"]
        root.utils.Statistics = import_module("onmt.utils.statistics").Statistics
        return SimpleNamespace(
            major=2 if hasattr(modules, "CopyGeneratorLossCompute") else 3,
            GlobalAttention=modules.GlobalAttention,
            CopyGenerator=modules.CopyGenerator,
            CopyGeneratorLoss=modules.CopyGeneratorLoss,
            modules=modules,
            loss=import_module("onmt.utils.loss"),
            NMTModel=import_module("onmt.models.model").NMTModel,
            RNNEncoder=import_module("onmt.encoders.rnn_encoder").RNNEncoder,
            recurrent=import_module("onmt.decoders.decoder"),
            TransformerDecoder=import_module("onmt.decoders.transformer").TransformerDecoder,
        )


def pointer_summarizer(checkout: Path | None, **settings: Any) -> Any:
    """Their `model` module, or with no `checkout` the stand-in. `settings` are entries of their `config`."""
    if checkout is None:
        return stand_ins.pointer_summarizer(**settings)
    return pointer_summarizer_module(checkout, "model", **settings)


def pointer_summarizer_module(checkout: Path, name: str, **settings: Any) -> Any:
    """One of their scripts, such as `train`, without TensorFlow and the data readers."""
    absent = ("tensorflow", "data_util.batcher", "data_util.data", "data_util.utils")
    with _bare_packages(checkout, "data_util", "training_ptr_gen", absent=absent):
        vars(import_module("data_util.config")).update(settings, use_gpu=False)
        siblings = {
            sibling: import_module(f"training_ptr_gen.{sibling}") for sibling in ("model", "train_util")
        }
        sys.modules.update(siblings)  # their scripts import these by their bare names
        try:
            return import_module(f"training_ptr_gen.{name}")
        finally:
            for sibling in siblings:
                del sys.modules[sibling]
