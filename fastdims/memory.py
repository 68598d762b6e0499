"""Process-wide memory settings for work on the CPU. The commands apply them; a library must be asked to."""

import atexit
import ctypes
import gc
import os
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from malloc.h


def tune_memory() -> None:
    """Tunes the process's allocator, OpenMP and garbage collector. Call it before importing torch.

    Example:
        >>> from fastdims.memory import tune_memory
        >>> tune_memory()
    """
    # glibc hands large tensors back to the kernel, and faulting them in again is a quarter of a step.
    if platform.libc_ver()[0] == "glibc" and (libc := ctypes.CDLL(None)).mallopt(_M_MMAP_THRESHOLD, 1 << 28):
        libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    # oneDNN and torch each keep generated code for 1,024 shapes, and nearly every batch has new ones.
    for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(cache, "128")
    # OpenMP's threads spin for 5 ms after each op, and beside a busy process they starve each other.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "1000")
    # Importing torch and timm makes a million lasting objects, which Python would search again and again.
    gc.set_threshold(200_000)
    atexit.register(_skip_last_collection)


def _skip_last_collection() -> None:
    """Not once Triton 3.9 or later is loaded: its bindings would print what was not collected as leaks."""
    major, minor, *_ = getattr(sys.modules.get("triton"), "__version__", "0.0").split(".")
    if (int(major), int(minor)) < (3, 9):
        gc.freeze()
