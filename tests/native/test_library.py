"""Which path runs, and what the kernels refuse."""

import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from fastdims import native
from fastdims.native import library
from fastdims.ops import use_backend
from fastdims.ops.dispatch import runs_natively
from tests.oracle import assert_near
from tests.tiny import in_float64, mixed_batch, twins


@pytest.mark.skipif(not (shutil.which("c++") and native.instruction_sets()), reason="needs a compiler")
def test_the_best_build_runs_where_there_is_a_compiler():
    assert native.cpu_path() == (native.instruction_sets()[0], "")


def test_only_float32_on_the_cpu_with_no_backend_forced(instruction_set):
    assert runs_natively(torch.zeros(1))
    assert not runs_natively(torch.zeros(1).double())
    assert not runs_natively(torch.zeros(1, device="meta"))
    with use_backend("torch"):
        assert not runs_natively(torch.zeros(1))


def test_the_models_loss_and_gradient_take_one_pass_over_the_vocabulary(instruction_set, monkeypatch):
    monkeypatch.setattr(native, "call", call := Mock(wraps=native.call))
    model, _ = twins("coverage", "cpu")
    model(mixed_batch()).total.backward()
    scans = [each.args for each in call.call_args_list if each.kwargs.get("d_weight") is not None]
    assert scans == [("pointer_loss_forward",)]


def missing(name):
    raise ModuleNotFoundError(name)


@pytest.mark.parametrize(
    ("names", "importer", "reason"),
    [
        ([], missing, "need AVX2 or NEON"),
        (["avx2"], missing, "were not built"),
        (["avx2"], lambda _: SimpleNamespace(INTERFACE_VERSION=0), "another version"),
    ],
)
def test_with_no_fitting_build_the_plain_forms_run(monkeypatch, names, importer, reason):
    monkeypatch.setattr(library, "instruction_sets", lambda: names)
    monkeypatch.setattr(library, "import_module", importer)
    module, path = library._load_best()
    monkeypatch.setattr(library, "_module", module)
    monkeypatch.setattr(library, "_path", path)
    assert native.cpu_path().name == "torch"
    assert reason in native.cpu_path().reason
    (model, textbook), batch = twins("default", "cpu"), mixed_batch()
    assert_near(model(batch).total, textbook(in_float64(batch)), torch.float32)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"right": torch.zeros(5, 2)}, "right must have the shape"),
        ({"bias": torch.zeros(3)}, "bias must have the shape"),
        ({"out": torch.zeros(3, 3)}, "out must have the shape"),
        ({"out": torch.zeros(2, 3).T}, "out must be contiguous"),
        ({"out": torch.zeros(3, 2).half()}, "out must be contiguous and of the kernel's type"),
        ({"left": torch.zeros(3, 4, device="meta")}, "left must be on the CPU"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(instruction_set, change, message):
    arguments = {
        "left": torch.zeros(3, 4),
        "right": torch.zeros(4, 2),
        "bias": None,
        "out": torch.zeros(3, 2),
    }
    with pytest.raises(ValueError, match=message):
        native.call("matmul", **arguments | change)
