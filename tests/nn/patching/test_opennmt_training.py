"""OpenNMT-py's own encoders, decoders and loss computation. These need --opennmt."""

import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.copy_task import DECODERS, LENGTH, CopyTask, accuracy_after_training, sentences
from tests.oracle import assert_near, gradient_of


@pytest.mark.parametrize("batch_size", [LENGTH, 12])
@pytest.mark.parametrize("decoder", DECODERS)
def test_a_copy_task_is_learned_as_well_patched(opennmt_release, decoder, batch_size):
    onmt = repositories.opennmt(opennmt_release)
    unpatched = accuracy_after_training(onmt, decoder, batch_size, patched=False)
    assert accuracy_after_training(onmt, decoder, batch_size, patched=True) >= max(0.9, unpatched - 0.03)


@pytest.mark.parametrize(
    ("decoder", "options"),
    [
        ("input feeding", {}),
        ("input feeding", {"attn_type": "general"}),
        ("input feeding", {"attn_type": "dot", "reuse_copy_attn": True}),
        ("input feeding", {"reuse_copy_attn": True}),
        ("input feeding", {"coverage_attn": True, "context_gate": "both"}),
        ("standard", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("batch_size", [3, LENGTH])
def test_recurrent_decoders_keep_their_loss_and_gradients(opennmt_release, decoder, options, batch_size):
    onmt = repositories.opennmt(opennmt_release)
    patched, original = CopyTask(onmt, decoder, **options), CopyTask(onmt, decoder, **options)
    original.load_state_dict(patched.state_dict())
    report = fastdims.patch(patched)
    assert set(report.left) <= {"loss"} and ("loss" in report.swapped) == patched.copies
    words = sentences(batch_size)
    (actual, accuracy), (expected, expected_accuracy) = patched(words), original.double()(words)
    assert accuracy == expected_accuracy
    assert_near(actual, expected, torch.float32)
    (actual + expected).backward()
    for (name, weight), twin in zip(patched.named_parameters(), original.parameters(), strict=True):
        assert_near(gradient_of(weight), gradient_of(twin), torch.float32, name)
