"""Finds the build of the CPU kernels that suits this machine, and calls it."""

import platform
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import torch

INTERFACE_VERSION = 2
"""That of csrc/cpu/bindings.cpp. After an update, an editable install may still have its old build."""

_REINSTALL = "Install fastdims again with a C++20 compiler at hand; `pip install -v` shows the build"


class CpuPath(NamedTuple):
    """What runs float32 work on the CPU.

    Example:
        >>> name, reason = cpu_path()
    """

    name: str
    """The kernels' instruction set, "avx512", "avx2" or "neon"; or "torch" for the plain forms."""
    reason: str
    """Why the kernels do not run; empty if they do."""


def instruction_sets() -> list[str]:
    """The kernels' instruction sets that this CPU has, as torch sees it. `ATEN_CPU_CAPABILITY` lowers both.

    Returns:
        Their names, best first, whether they were built or not.

    Example:
        >>> names = instruction_sets()
    """
    if platform.machine() in ("aarch64", "arm64"):
        return ["neon"]
    return {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])


def _load(name: str) -> ModuleType:
    module = import_module(f"fastdims.native._{name}")
    if module.INTERFACE_VERSION != INTERFACE_VERSION:
        raise ImportError("they were built for another version of fastdims")
    return module


def _load_best() -> tuple[ModuleType | None, CpuPath]:
    reason = "the CPU kernels need AVX2 or NEON"
    for name in instruction_sets():
        try:
            return _load(name), CpuPath(name, reason="")
        except ModuleNotFoundError:
            reason = f"the CPU kernels were not built. {_REINSTALL}"
        except ImportError as error:
            reason = f"the CPU kernels do not load: {error}. {_REINSTALL}"
    return None, CpuPath("torch", reason)


_module, _path = _load_best()


def cpu_path() -> CpuPath:
    """Says which path runs on the CPU.

    Returns:
        The kernels' instruction set; or "torch", and why.

    Example:
        >>> uses_kernels = cpu_path().name != "torch"
    """
    return _path


def is_loaded() -> bool:
    """Whether there are kernels to `call`."""
    return _module is not None


def call(kernel: str, **arguments: Any) -> None:
    """Runs a function of csrc/cpu/bindings.cpp on torch's threads. It writes into the tensors it is given."""
    if _module is None:
        raise RuntimeError(_path.reason)
    getattr(_module, kernel)(threads=torch.get_num_threads(), **arguments)


@contextmanager
def use_instruction_set(name: str) -> Iterator[None]:
    """Runs another build of the kernels, in every thread: for tests and benchmarks.

    Args:
        name: One of `instruction_sets()`.

    Returns:
        A context manager. Entering it raises `ImportError` if that build is missing.

    Example:
        >>> for name in instruction_sets():
        ...     with use_instruction_set(name):
        ...         assert cpu_path().name == name
    """
    global _module, _path
    if name not in instruction_sets():
        raise ValueError(f"this CPU can run the builds {instruction_sets()}, not {name!r}")
    previous = _module, _path
    _module, _path = _load(name), CpuPath(name, reason="")
    try:
        yield
    finally:
        _module, _path = previous
