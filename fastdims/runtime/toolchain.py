"""Whether Triton can work here. It compiles a little C when it starts, which a slim image cannot."""

import os
import shutil
import sys
import sysconfig
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock

from fastdims.errors import one_line
from fastdims.runtime.progress import log

_asking = Lock()


def triton_fault() -> str | None:
    """Why no Triton kernel can be built, or None. The first call says so, and turns torch's own off."""
    with _asking:
        return _find_and_report()


@cache
def _find_and_report() -> str | None:
    if not find_spec("triton"):
        return "Triton is not installed"
    if fault := _missing_tool() or _failure_to_start():
        log.warning(f"note: {fault}, so PyTorch's own ops run in place of the fused kernels")
        # Newer releases of torch run `bmm` through Triton, and would fail in the same way.
        if native := sys.modules.get("torch.backends.python_native"):
            native.triton.enabled = False
    return fault


def _missing_tool() -> str | None:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler and found no {' or '.join(compilers)}"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        return "Triton needs Python's headers and found no Python.h"
    return None


def _failure_to_start() -> str | None:
    try:
        import triton

        if not triton.knobs.runtime.interpret:
            triton.runtime.driver.active.get_current_target()
    except Exception as error:  # the compiler, the linker and the driver each raise their own
        return f"Triton cannot start ({one_line(error)})"
    return None
