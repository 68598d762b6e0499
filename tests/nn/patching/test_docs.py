"""The examples of docs/ops.md and docs/drop-in.md run, and the recipes give the losses that they replace."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import fastdims.nn
import fastdims.ops
from bench.drop_in import repositories
from bench.drop_in.models import PAD, Articles, PointerSummarizer
from tests.oracle import assert_near, assert_same_function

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


def test_pointer_summarizer_recipe(summarizer_source, capsys):
    sizes = {"vocab_size": 40, "emb_dim": 6, "hidden_dim": 10, "is_coverage": True}
    model = PointerSummarizer(repositories.pointer_summarizer(summarizer_source, **sizes))
    batch = Articles.random(2, 6, 4, 40, "cpu")
    expected = model(batch)
    assert run_section("Drop-in modules", model=model).text.count(capsys.readouterr().out) == 1

    outputs, features, last = model.encoder(batch.known(batch.source), batch.lengths)
    real = (batch.target != PAD).float()
    result = run_section(
        "pointer_summarizer", model=model, config=SimpleNamespace(cov_loss_wt=1.0), max_dec_len=4,
        dec_batch=batch.known(batch.target).roll(1, 1), target_batch=batch.target, dec_padding_mask=real,
        encoder_outputs=outputs, encoder_feature=features, enc_padding_mask=(batch.source != PAD).float(),
        s_t_1=model.reduce_state(last), c_t_1=torch.zeros(2, 20), coverage=torch.zeros(2, 6),
        enc_batch_extend_vocab=batch.source,
    )  # fmt: skip
    assert_near((result.sum_losses / real.sum(1)).mean(), expected, torch.float32)


def test_opennmt_recipe(opennmt_source):
    repository = repositories.opennmt(opennmt_source)
    decoder = nn.ModuleDict({"attn": repository.GlobalAttention(8, attn_type="mlp")})
    model = nn.ModuleDict({"decoder": decoder, "generator": repository.CopyGenerator(8, 20, PAD)})
    criterion = repository.CopyGeneratorLoss(20, False, ignore_index=PAD)
    state, memory, src_map = torch.randn(3, 8), torch.randn(3, 5, 8), torch.eye(5).expand(3, 5, 5)
    src_map = src_map.transpose(0, 1) if repository.major == 2 else src_map
    words = {"align": torch.tensor([2, 0, 3]), "target": torch.tensor([0, 7, PAD])}
    expected = criterion(model.generator(*decoder.attn(state, memory), src_map), **words)

    names = {"fastdims": fastdims, "model": model, "criterion": criterion, "src_map": src_map}
    result = run_section("OpenNMT-py", **names, **words, run_model=lambda: decoder.attn(state, memory))
    assert_near(result.loss, expected, torch.float32)


@pytest.mark.parametrize("force_p_gen", [None, 0.0, 0.3, 1.0])
def test_fairseq_recipe(backend, device, force_p_gen):
    words, slots, pointer_nll = 30, 4, run_section("fairseq").pointer_nll
    source = torch.tensor([[5, 30, 5, 33, 9], [PAD, PAD, 31, 7, 2]], device=device)
    target = torch.tensor([[5, 33, 12, 32], [31, 2, PAD, PAD]], device=device)  # 32 is in no source

    def fused(features, attn, embedding, projection, gate):
        decoder = SimpleNamespace(
            embed_tokens=embedding.__getitem__,
            embed_scale=4.0,
            project_p_gens=lambda both: both @ gate,
            output_projection=SimpleNamespace(weight=projection),
            force_p_gen=force_p_gen,
        )
        return pointer_nll(decoder, features, attn, target.roll(1, 1), source, target, PAD)

    def dense(features, attn, embedding, projection, gate):
        p_gen = (torch.cat([4.0 * embedding[target.roll(1, 1)], features], 2) @ gate).sigmoid()
        p_gen = p_gen if force_p_gen is None else force_p_gen
        generated = nn.functional.pad((features @ projection.T).softmax(2), (0, slots))
        copied = attn @ nn.functional.one_hot(source, words + slots).to(attn.dtype)
        mixture = (p_gen * generated + (1 - p_gen) * copied).clamp(1e-10, 1.0)
        return -mixture.log().gather(2, target[..., None]).squeeze(2) * (target != PAD)

    inputs = {
        "features": torch.randn(2, 4, 16),
        "attn": torch.randn(2, 4, 5).softmax(2),
        "embedding": torch.randn(words + slots, 16) / 4,
        "projection": torch.randn(words, 16) / 4,
        "gate": torch.randn(32, 1) / 4,
    }
    assert_same_function(fused, dense, {name: x.to(device) for name, x in inputs.items()}, torch.float32)
