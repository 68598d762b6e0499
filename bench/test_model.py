"""A whole training step and a whole beam search, on cached frame features."""

from dataclasses import replace

import pytest
import torch

from bench import floors
from bench.baseline import search
from bench.baseline.training import BaselineStep
from bench.measure import graphed
from bench.workloads import CONTENDERS, WORKLOADS, of_preset, optimizer_of, twins
from fastdims.model.predictor import Predictor
from fastdims.settings import Settings
from fastdims.training.step import TrainingStep

every_contender = pytest.mark.parametrize("contender", [*CONTENDERS, "textbook"])


def shapes(*batch_sizes):
    cases = {
        f"{preset} {rows}": of_preset(preset, rows) for preset in ("default", "paper") for rows in batch_sizes
    }
    cases["long"] = WORKLOADS["long"]
    return pytest.mark.parametrize("workload", cases.values(), ids=list(cases), indirect=True)


@every_contender
@shapes(16, 48, 256)
def test_training_step(workload, contender, measure, device, dtype):
    (model, baseline), batch = twins(workload.config, device, contender), workload.batch().to(device)
    if contender == "fastdims":
        step = TrainingStep(model, optimizer_of(workload), device, dtype)
    else:
        baseline = baseline.compile_parts(batch) if contender == "compiled" else baseline
        step = BaselineStep(baseline, optimizer_of(workload), dtype)
    job = graphed(lambda: step(batch)) if contender == "compiled" else lambda: step(batch)
    measure(job, floors.training_step(batch, workload.config, dtype))


@every_contender
@shapes(1, 256)
def test_beam_search(workload, contender, measure, device, dtype):
    """Every summary is of full length."""
    (model, baseline), batch = twins(workload.config, device, contender), workload.batch().to(device)
    batch, baseline = batch._replace(frames=batch.frames.to(dtype)), baseline.to(dtype).eval()
    settings = Settings.preset(workload.preset).search
    settings = replace(settings, min_length=workload.target, max_length=workload.target)
    predictor, advance = Predictor(model, settings, device, dtype), search.advance
    if contender == "compiled":
        baseline.compile_parts(batch)
        advance = torch.compile(advance, dynamic=False) if device.type == "cuda" else advance

    def search_baseline():
        return search.predict(baseline, batch, settings, advance, early_exit=False)

    run = graphed(search_baseline) if contender == "compiled" else search_baseline
    job = (lambda: predictor(batch)) if contender == "fastdims" else lambda: [part.cpu() for part in run()]
    measure(job, floors.search(batch, workload.config, settings.beams, workload.target, dtype))
