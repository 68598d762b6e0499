"""Loads the real modules from a folder, without the packages that the rest of their repository needs."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from bench.drop_in import stand_ins


@contextmanager
def _bare_packages(folder: Path, *names: str) -> Iterator[None]:
    """Make packages importable without running their `__init__`, and forget them afterwards."""
    for name in names:
        sys.modules[name] = package = ModuleType(name)
        package.__path__ = [str(folder.joinpath(*name.split(".")))]
    try:
        yield
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] in names]:
            del sys.modules[name]


def opennmt(place: Path | int) -> Any:
    """`place` is a folder that holds `onmt/`, or the major version of a stand-in."""
    if isinstance(place, int):
        return stand_ins.opennmt(place)
    with _bare_packages(place, "onmt", "onmt.modules", "onmt.utils", "onmt.utils.loss"):
        sys.modules["onmt.utils.loss"].CommonLossCompute = object  # the base of classes that are not used
        copying = import_module("onmt.modules.copy_generator")
        return SimpleNamespace(
            major=2 if hasattr(copying, "CommonLossCompute") else 3,
            GlobalAttention=import_module("onmt.modules.global_attention").GlobalAttention,
            CopyGenerator=copying.CopyGenerator,
            CopyGeneratorLoss=copying.CopyGeneratorLoss,
        )


def pointer_summarizer(place: Path | None, **settings: Any) -> Any:
    """`place` is a checkout, or None for the stand-in. `settings` are entries of its `config`."""
    if place is None:
        return stand_ins.pointer_summarizer(**settings)
    with _bare_packages(place, "data_util", "training_ptr_gen"):
        vars(import_module("data_util.config")).update(settings, use_gpu=False)
        return import_module("training_ptr_gen.model")
