"""The plain forms give what the ops give, also at the edges."""

import pytest
import torch

from fastdims import ops
from fastdims.ops import plain
from fastdims.ops.pointer.loss import IMPOSSIBLE_LOSS

LENGTHS = torch.tensor([5, 0, 1, 9, -2])


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def pointer_inputs():
    """With repeated words, words outside the vocabulary, and words that get no attention."""
    source = torch.tensor([[3, 7, 3, 8, 7], [0, 1, 9, 9, 2]])
    attention = normal(2, 4, 5).softmax(2) * torch.tensor([1, 1, 1, 0, 1])
    return {"gate_logit": 20 * normal(2, 4), "attention": attention, "source_ids": source}


def projection():
    return {"hidden": normal(2, 4, 3), "weight": normal(6, 3), "bias": normal(6)}


@pytest.mark.parametrize("lengths", [LENGTHS, None])
@torch.no_grad()
def test_bilstm(lengths):
    ahead, reverse = torch.nn.LSTM(3, 4, bidirectional=True).double().all_weights
    inputs = normal(5, 5, 3), lengths, ahead + reverse
    torch.testing.assert_close(plain.bilstm(*inputs), ops.bilstm(*inputs))


@pytest.mark.parametrize("normalize", ["softmax", "none"])
def test_co_attention(normalize):
    inputs = {"text": normal(5, 5, 3), "video": normal(5, 2, 3), "text_lengths": LENGTHS}
    inputs |= {"video_lengths": torch.tensor([0, 2, 1, 2, 1])}
    for side in ("text", "video"):
        inputs |= {f"{side}_weight": normal(3, 3), f"{side}_bias": normal(3)}
    torch.testing.assert_close(
        plain.co_attention(**inputs, softmax=normalize == "softmax"),
        ops.co_attention(**inputs, normalize=normalize),
    )


def test_additive_attention():
    inputs = {
        "query": normal(5, 2, 3),
        "keys": normal(5, 5, 3),
        "vector": normal(3),
        "values": normal(5, 5, 4),
    }
    inputs |= {"mask": torch.arange(5) < LENGTHS[:, None]}
    inputs |= {"coverage": normal(5, 2, 5), "coverage_weight": normal(3)}
    torch.testing.assert_close(plain.additive_attention(**inputs), ops.additive_attention(**inputs))


@pytest.mark.parametrize("extended_size", [6, 8, 12])
def test_copy_distribution(extended_size):
    inputs = pointer_inputs() | {"logits": 50 * normal(2, 4, 6), "extended_size": extended_size}
    torch.testing.assert_close(plain.copy_distribution(**inputs), ops.copy_distribution(**inputs))


@pytest.mark.parametrize("k", [3, 12])
@pytest.mark.parametrize("banning", [False, True])
def test_topk(k, banning):
    banned = torch.randint(-1, 10, (2, 4, 3)) if banning else None
    inputs = projection() | pointer_inputs() | {"k": k, "banned": banned}
    torch.testing.assert_close(plain.pointer_generator_topk(**inputs), ops.pointer_generator_topk(**inputs))


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_loss(reduction):
    inputs = projection() | pointer_inputs() | {"target": torch.tensor([[3, 7, 8, -100], [5, 9, 11, 0]])}
    inputs |= {"ignore_index": -100, "reduction": reduction, "label_smoothing": 0.1}
    torch.testing.assert_close(
        plain.pointer_generator_loss(**inputs, impossible_loss=IMPOSSIBLE_LOSS),
        ops.pointer_generator_loss(**inputs),
    )
