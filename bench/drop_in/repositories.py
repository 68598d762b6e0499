"""Loads the real modules from a folder, without the packages that the rest of their repository needs."""

import dataclasses
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import Mock, patch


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


def opennmt(source: Path) -> Any:
    """`source` is a folder that holds `onmt/`."""
    packages = ("onmt", "onmt.utils", "onmt.models", "onmt.encoders", "onmt.decoders")
    with _bare_packages(
        source, *packages, absent=("onmt.model_builder", "onmt.models.sru", "onmt.modules.sru")
    ):
        modules, loss = import_module("onmt.modules"), import_module("onmt.utils.loss")
        root = sys.modules["onmt"]
        root.utils = sys.modules["onmt.utils"]
        root.utils.Statistics = import_module("onmt.utils.statistics").Statistics
        return SimpleNamespace(
            major=2 if hasattr(modules, "CopyGeneratorLossCompute") else 3,
            GlobalAttention=modules.GlobalAttention,
            CopyGenerator=modules.CopyGenerator,
            CopyGeneratorLoss=modules.CopyGeneratorLoss,
            LossCompute=getattr(modules, "CopyGeneratorLossCompute", None) or loss.LossCompute,
            modules=modules,
            loss=loss,
            NMTModel=import_module("onmt.models.model").NMTModel,
            RNNEncoder=import_module("onmt.encoders.rnn_encoder").RNNEncoder,
            recurrent=import_module("onmt.decoders.decoder"),
            TransformerDecoder=import_module("onmt.decoders.transformer").TransformerDecoder,
        )


def pointer_summarizer(checkout: Path, name: str, **settings: Any) -> Any:
    """One of their scripts, such as `train`, with no TensorFlow and no readers. `settings` go in `config`."""
    absent = ("tensorflow", "data_util.batcher", "data_util.data", "data_util.utils")
    with _bare_packages(checkout, "data_util", "training_ptr_gen", absent=absent):
        vars(import_module("data_util.config")).update({"use_gpu": False} | settings)
        siblings = {
            sibling: import_module(f"training_ptr_gen.{sibling}") for sibling in ("model", "train_util")
        }
        sys.modules.update(siblings)  # their scripts import these by their bare names
        try:
            return import_module(f"training_ptr_gen.{name}")
        finally:
            for sibling in siblings:
                del sys.modules[sibling]


@contextmanager
def fairseq_pointer_generator(checkout: Path) -> Iterator[Any]:
    """The example's module, without Hydra, the compiled data readers and fairseq's other models."""
    example = "examples.pointer_generator.pointer_generator_src"
    packages = ("fairseq", "examples", "examples.pointer_generator", example)
    hydra = ("omegaconf", "hydra", "hydra.core.config_store", "hydra.core.global_hydra", "hydra.experimental")
    with _bare_packages(checkout, *packages, absent=(*hydra, "fairseq.data", "fairseq.checkpoint_utils")):
        with (
            # Since Python 3.11, a dataclass can be a field's default only if it is hashable.
            patch("dataclasses.dataclass", partial(dataclasses.dataclass, unsafe_hash=True)),
            patch("os.listdir", return_value=[]),  # by which fairseq finds all its models, to import them
        ):
            module = import_module(f"{example}.transformer_pg")
        with patch("omegaconf.OmegaConf.is_config", return_value=False):
            yield module
