from types import SimpleNamespace

import pytest

from fastdims.ops import trust
from fastdims.runtime import toolchain, verdicts


@pytest.fixture(name="start_a_new_process")
def _forgetting():
    return start_a_new_process


def start_a_new_process():
    for remembered in (verdicts._verdicts, verdicts._reported, trust._choices):
        remembered.clear()
    toolchain._find_and_report.cache_clear()


@pytest.fixture(autouse=True)
def _an_unseen_card(monkeypatch, tmp_path):
    monkeypatch.setenv("FASTDIMS_CACHE", str(tmp_path))
    monkeypatch.delenv("FASTDIMS_KERNELS", raising=False)
    monkeypatch.delenv("FASTDIMS_GRAPHS", raising=False)
    monkeypatch.setattr("fastdims.ops.trial._TIMINGS", 1)
    start_a_new_process()
    yield
    start_a_new_process()


@pytest.fixture
def launches(monkeypatch):
    """Each launched kernel's module. A function in `planted` replaces the kernels of its module."""
    triton = pytest.importorskip("triton")
    launched, planted, launch = [], {}, triton.KernelInterface.__getitem__

    def launch_or_plant(kernel, grid):
        launched.append(module := kernel.fn.__module__)
        return next(
            (fault for name, fault in reversed(planted.items()) if name in module), launch(kernel, grid)
        )

    monkeypatch.setattr(triton.KernelInterface, "__getitem__", launch_or_plant)
    return SimpleNamespace(launched=launched, planted=planted)


@pytest.fixture
def checks(monkeypatch):
    """The name of each kernel that is put on trial."""
    checked, check = [], trust.Kernel.check
    monkeypatch.setattr(
        trust.Kernel, "check", lambda kernel, *rest: checked.append(kernel.name) or check(kernel, *rest)
    )
    return checked
