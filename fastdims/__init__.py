"""A summary and a cover frame from a news article and its video."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastdims.copy_head import with_copy_head as with_copy_head
    from fastdims.errors import InputError as InputError
    from fastdims.nn.patching import patch as patch
    from fastdims.settings import DIMSConfig as DIMSConfig
    from fastdims.store.pretrained import DIMS as DIMS
    from fastdims.summarizer import Summarizer as Summarizer

# Names load on first use, so that `fastdims --help` never waits for torch.
_HOMES = {
    "DIMS": "fastdims.store.pretrained",
    "DIMSConfig": "fastdims.settings",
    "InputError": "fastdims.errors",
    "Summarizer": "fastdims.summarizer",
    "patch": "fastdims.nn.patching",
    "with_copy_head": "fastdims.copy_head",
}
_SUBPACKAGES = ("concepts", "nn", "ops", "video")

__all__ = ["DIMS", "DIMSConfig", "InputError", "Summarizer", "patch", "with_copy_head"]


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    if name in _SUBPACKAGES:
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
