"""Who asks for the checks. No kernel runs and no value is compared here."""

from functools import partial

import pytest
import torch
import typer

from fastdims.cli.doctor import doctor
from fastdims.ops import trust
from fastdims.settings import SearchSettings
from fastdims.training import selfcheck
from tests.citizenship.cases import TRAINABLE, inputs_for, module_for
from tests.tiny import VARIANTS, mixed_batch, twins

pytestmark = pytest.mark.cuda


@pytest.fixture(autouse=True)
def _every_comparison_passes(launches, monkeypatch):
    launches.planted["fastdims_kernels"] = lambda *_, **__: None
    monkeypatch.setattr("fastdims.ops.trial.disagreement", lambda *_: None)
    monkeypatch.setattr("fastdims.model.graphs.disagreement", lambda *_: None)


@pytest.mark.parametrize("name", TRAINABLE)
def test_a_compiled_module_checks_its_kernel_once_for_all_shapes(device, launches, checks, name):
    torch.compiler.reset()
    compiled = torch.compile(module_for(name, device), backend="aot_eager", fullgraph=True, dynamic=True)
    for batch, length, stance in [(2, 5, "default"), (3, 7, "fail_on_recompile")]:
        with torch.compiler.set_stance(stance):
            compiled(**inputs_for(name, device, batch, length))
    assert checks and launches.launched


def test_doctor_shows_every_check_and_fails_with_one(device, launches, monkeypatch, capsys):
    launches.planted["co_attention"] = lambda *_, **__: 1 / 0
    monkeypatch.setattr(
        selfcheck, "rehearse", partial(selfcheck.rehearse, config=VARIANTS["coverage"], rows=2)
    )
    monkeypatch.setattr(selfcheck, "SearchSettings", partial(SearchSettings, beams=2, max_length=2))
    with pytest.raises(typer.Exit) as exit_:
        doctor()
    lines = [
        line.split(maxsplit=1)[1] for line in capsys.readouterr().out.splitlines() if line.startswith("check")
    ]
    assert {line.partition(" (")[0] for line in lines} == {
        *trust.Kernel.by_name,
        "the training step's graph",
        "the search's graph",
    }
    assert all(("FAILED" in line) == line.startswith("co-attention") for line in lines)
    assert exit_.value.exit_code == 1


def test_a_compiled_model_chooses_between_the_decoders_designs(device, checks):
    torch.compiler.reset()
    model, _ = twins("no-video", device)
    torch.compile(model, backend="aot_eager", fullgraph=True)(mixed_batch(device))
    assert {"decoder kernel by row", "decoder kernel by step"} <= set(checks)
