"""The examples of docs/ops.md and docs/drop-in.md run, and the recipes give the losses that they replace."""

import re
from argparse import Namespace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastdims.nn
import fastdims.ops
from bench.drop_in import repositories
from bench.drop_in.batches import PAD
from bench.drop_in.trainers import opennmt_trainer
from tests.oracle import assert_near

DOCS = Path(__file__).parents[3] / "docs"


def examples(text):
    return "\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL))


def run_section(heading, **names):
    """Runs the code of one section of drop-in.md among `names`, and returns all names."""
    sections = re.split(r"^#+ ", (DOCS / "drop-in.md").read_text(encoding="utf-8"), flags=re.MULTILINE)
    (section,) = (text for text in sections if text.startswith(f"{heading}\n"))
    exec(examples(section), names)
    return SimpleNamespace(**names, text=section)


def test_every_op_and_module_has_an_example_that_runs():
    code = examples((DOCS / "ops.md").read_text(encoding="utf-8"))
    exec(code, {})
    exported = [f"ops.{name}" for name in fastdims.ops.__all__] + [
        f"nn.{name}" for name in fastdims.nn.__all__
    ]
    assert {name for name in exported if f"{name}(" not in code} <= {
        "ops.use_backend",
        "nn.Beams",
        "nn.Hypotheses",
    }


def test_the_printed_report_is_what_patch_prints(opennmt_release, capsys):
    onmt = repositories.opennmt(opennmt_release)
    if onmt.major == 2:
        pytest.skip("the page shows version 3")
    trainer = opennmt_trainer(onmt, vocabulary=40, size=8)
    text = run_section("Drop-in modules", trainer=trainer).text
    assert f"```text\n{capsys.readouterr().out}```" in text


class Dictionary:
    def __len__(self):
        return 34

    def pad(self):
        return PAD

    def unk(self):
        return 3


@pytest.fixture
def example(request):
    checkout = request.config.getoption("--fairseq") or pytest.skip("needs --fairseq")
    with repositories.fairseq_pointer_generator(checkout) as module:
        yield module


@pytest.mark.parametrize("force_generation", [None, 0.0, 0.3, 1.0])
def test_fairseq_recipe_against_fairseq(example, force_generation):
    dictionary = Dictionary()
    sizes = {"embed_dim": 16, "ffn_embed_dim": 16, "layers": 1, "attention_heads": 2}
    options = Namespace(
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        source_position_markers=4,
        force_generation=force_generation,
        share_all_embeddings=True,
        dropout=0.0,
    )
    example.transformer_pointer_generator(options)
    task = SimpleNamespace(source_dictionary=dictionary, target_dictionary=dictionary)
    model = example.TransformerPointerGeneratorModel.build_model(options, task)
    source = torch.tensor([[5, 30, 5, 33, 9], [PAD, PAD, 31, 7, 2]])
    target = torch.tensor([[5, 33, 12, 32], [31, 2, PAD, PAD]])  # 32 is in no source
    net_input = {
        "src_tokens": source,
        "src_lengths": (source != PAD).sum(1),
        "prev_output_tokens": nn.functional.pad(target[:, :-1], (1, 0), value=2),
    }

    def with_gradients(nll):  # at once, because each call of their embedding writes to its weight
        return nll, *torch.autograd.grad(nll.sum(), list(model.parameters()), materialize_grads=True)

    actual = with_gradients(run_section("fairseq").pointer_nll(model, net_input, target))
    log_probs = model.get_normalized_probs(model(**net_input), log_probs=True)
    expected = with_gradients(
        nn.functional.nll_loss(log_probs.mT, target, ignore_index=PAD, reduction="none")
    )
    for got, wanted in zip(actual, expected, strict=True):
        assert_near(got, wanted, torch.float32)
