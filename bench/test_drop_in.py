"""A training step of other repositories' own code, as it is (`eager`) and after `fastdims.patch`.

They need --opennmt and --pointer-summarizer. Both repositories train in fp32.
"""

import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.batches import Articles
from bench.drop_in.trainers import opennmt_trainer, pointer_summarizer_trainer

pytestmark = pytest.mark.parametrize("contender", ["fastdims", "eager"])


def test_pointer_summarizer_step(request, contender, measure, tiny, device):
    """Their default sizes, with the longest articles and summaries that they take."""
    checkout = request.config.getoption("--pointer-summarizer") or pytest.skip("needs --pointer-summarizer")
    articles = Articles.random(2, 8, 4, 200, "cpu") if tiny else Articles.random(8, 400, 100, 50_000, "cpu")
    trainer = pointer_summarizer_trainer(
        repositories.pointer_summarizer(
            checkout, "train", vocab_size=articles.vocabulary, use_gpu=device.type == "cuda"
        )
    )
    if contender == "fastdims":
        assert "Train" in fastdims.patch(trainer).swapped
    trainer.setup_train()
    batch = articles.for_pointer_summarizer()
    measure(lambda: trainer.train_one_batch(batch))


def test_opennmt_step(request, contender, measure, tiny, device):
    """Their default model and optimizer, on articles and headlines."""
    releases = request.config.getoption("--opennmt") or pytest.skip("needs --opennmt")
    onmt = repositories.opennmt(releases[0])
    articles = Articles.random(2, 8, 4, 200, device) if tiny else Articles.random(64, 100, 16, 50_000, device)
    trainer = opennmt_trainer(onmt, vocabulary=articles.vocabulary, size=8 if tiny else 500)
    weights = list(trainer.model.to(device).parameters())
    optimizer = torch.optim.SGD(weights, lr=1.0)
    if contender == "fastdims":
        assert "train_loss" in fastdims.patch(trainer).swapped
    batch = articles.for_opennmt(onmt.major)
    fields = vars(batch) if onmt.major == 2 else batch

    def step():
        optimizer.zero_grad()
        output, attentions = trainer.model(fields["src"], fields["tgt"], fields["srclen"])
        loss, _ = trainer.train_loss(batch, output, attentions)
        (loss / len(articles.source)).backward()
        torch.nn.utils.clip_grad_norm_(weights, 5.0)
        optimizer.step()

    measure(step)
