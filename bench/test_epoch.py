"""An epoch of training from prepared data."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from bench import floors
from bench.baseline.training import BaselineStep
from bench.measure import Work, graphed
from bench.scaling import FEATURE_FILES, write_manifest
from bench.workloads import CONTENDERS, filled, twins
from fastdims.data.dataset import Dataset
from fastdims.data.prepare import Recipe, prepare
from fastdims.data.vocabulary import Vocabulary
from fastdims.settings import OptimizerSettings, Settings
from fastdims.training.step import TrainingStep


@pytest.mark.parametrize("contender", CONTENDERS)
@pytest.mark.parametrize("workload", ["paper"], indirect=True)
def test_epoch(workload, contender, measure, device, dtype, tiny, tmp_path):
    """160 rows on the CPU and 3,200 on a GPU. All have the corpus's mean lengths, so none is padded."""
    rows, config = 4 if tiny else 3200 if device.type == "cuda" else 160, workload.config
    for number in range(min(rows, FEATURE_FILES)):
        np.save(tmp_path / f"{number}.npy", torch.rand(10, config.frame_feature_size).half().numpy())
    write_manifest(tmp_path / "rows.jsonl", rows, features=True)
    settings = replace(Settings.preset("paper"), model=config)
    prepared = prepare(tmp_path / "rows.jsonl", tmp_path / "prepared", Recipe(settings.frames))
    vocabulary = Vocabulary(
        filled(Vocabulary.build(prepared.texts(), settings.text).words, config.vocab_size)
    )
    data, (model, baseline) = Dataset(prepared, vocabulary, settings, device), twins(config, device)
    batches, optimizer = data.shuffled(np.arange(rows), workload.rows, [0]), OptimizerSettings.paper()

    if contender == "fastdims":
        step = TrainingStep(model, optimizer, device, dtype)
    else:
        static = data.batch(batches[0])
        static = static._replace(frames=static.frames.float())
        eager = BaselineStep(
            baseline.compile_parts(static) if contender == "compiled" else baseline, optimizer, dtype
        )
        run = graphed(lambda: eager(static)) if contender == "compiled" else lambda: eager(static)

        def step(batch):
            torch._foreach_copy_(*([field for field in b if field is not None] for b in (static, batch)))
            return run()

    work = floors.training_step(data.batch(batches[0]), config, dtype)
    measure(
        lambda: [step(data.batch(batch)) for batch in batches], Work(*(len(batches) * part for part in work))
    )
