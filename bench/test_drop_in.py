"""A training step of other repositories' models, before and after `fastdims.patch`.

`eager` is the model as it is, `patched` adds the one line, and `fastdims` also takes the fused loss.
Stand-ins are timed unless --opennmt (a 2.x release) and --pointer-summarizer give the real modules.
"""

from pathlib import Path

import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.models import Articles, OpenNMT, PointerSummarizer

pytestmark = pytest.mark.parametrize("contender", ["fastdims", "patched", "eager"])


def pytest_generate_tests(metafunc):
    option = metafunc.config.getoption
    if "opennmt" in metafunc.function.__name__:
        source = (option("--opennmt") or [2])[0]
    else:
        source = option("--pointer-summarizer")
    metafunc.parametrize(
        "source", [source], ids=["real modules" if isinstance(source, Path) else "textbook modules"]
    )


@pytest.fixture
def batch(tiny, device):
    """pointer_summarizer's default sizes."""
    return Articles.random(2, 8, 4, 200, device) if tiny else Articles.random(8, 400, 100, 50_000, device)


@pytest.fixture
def time_step(batch, contender, measure, device, dtype):
    def run(model):
        weights = list(model.to(device).parameters())
        optimizer = torch.optim.Adagrad(weights, lr=0.15, initial_accumulator_value=0.1)
        if contender != "eager":
            assert not fastdims.patch(model).left

        def step():
            optimizer.zero_grad()
            with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                loss = model(batch, fused=contender == "fastdims")
            loss.backward()
            torch.nn.utils.clip_grad_norm_(weights, 2.0)
            optimizer.step()

        measure(step)

    return run


def test_pointer_summarizer_step(source, batch, time_step):
    sizes = {"vocab_size": batch.vocabulary, "emb_dim": 128, "hidden_dim": 256}
    time_step(PointerSummarizer(repositories.pointer_summarizer(source, **sizes, is_coverage=False)))


def test_opennmt_step(source, batch, time_step):
    time_step(OpenNMT(repositories.opennmt(source), batch.vocabulary, embedding=128, size=512))
