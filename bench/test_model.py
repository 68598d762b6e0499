"""A whole training step and a whole beam search, on cached frame features."""

from dataclasses import replace

import pytest
import torch

from bench import floors
from bench.baseline import search
from bench.baseline.training import TextbookStep
from bench.measure import graphed
from bench.workloads import CONTENDERS, twins
from fastdims.model.predictor import Predictor
from fastdims.settings import OptimizerSettings, SearchSettings
from fastdims.training.step import TrainingStep


@pytest.mark.parametrize("contender", CONTENDERS)
def test_training_step(workload, contender, measure, device, dtype):
    (model, textbook), batch = twins(workload.config, device), workload.batch().to(device)
    settings = OptimizerSettings.paper()
    if contender == "fastdims":
        step = TrainingStep(model, settings, device, dtype)
    else:
        step = TextbookStep(
            textbook.compile_parts() if contender == "compiled" else textbook, settings, dtype
        )
    job = graphed(lambda: step(batch)) if contender == "compiled" else lambda: step(batch)
    measure(job, floors.training_step(batch, workload.config, dtype))


@pytest.mark.parametrize("contender", CONTENDERS)
def test_beam_search(workload, contender, measure, device, dtype):
    """One article at the paper's sizes, and whole batches otherwise. Every summary is of full length."""
    workload = replace(workload, rows=1) if (workload.rows, workload.source) == (16, 100) else workload
    (model, textbook), batch = twins(workload.config, device), workload.batch().to(device)
    batch, textbook = batch._replace(frames=batch.frames.to(dtype)), textbook.to(dtype).eval()
    settings = SearchSettings(min_length=workload.target, max_length=workload.target)
    predictor = Predictor(model, settings, device, dtype)
    advance = torch.compile(search.advance, dynamic=False) if contender == "compiled" else search.advance

    def baseline():
        return search.predict(textbook, batch, settings, advance, early_exit=False)

    run = graphed(baseline) if contender == "compiled" else baseline
    job = (lambda: predictor(batch)) if contender == "fastdims" else lambda: [part.cpu() for part in run()]
    measure(job, floors.search(batch, workload.config, settings.beams, workload.target, dtype))
