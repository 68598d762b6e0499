import pytest
import torch

from fastdims.ops.cover_loss import cover_loss
from tests.oracle import assert_near


def textbook(logits, cover, margin):
    if margin is None:
        return logits.logsumexp(0) - logits[cover]
    others = torch.cat([logits[:cover], logits[cover + 1 :]])
    return (others.sigmoid() - logits[cover].sigmoid() + margin).relu().sum()


@pytest.mark.parametrize("margin", [None, 0.1])
@pytest.mark.parametrize(("rows", "frames"), [(4, 1), (70, 10), (5, 300)])
def test_matches_each_row_alone(margin, rows, frames, backend, device):
    counts = torch.randint(1, frames + 1, (rows,))
    cover = torch.randint(frames, (rows,)) % counts
    counts[0], cover[:2] = 0, -1
    exact = (3 * torch.randn(rows, frames)).double().requires_grad_()
    logits = exact.detach().float().where(torch.arange(frames) < counts[:, None], -torch.inf)
    logits = logits.to(device).requires_grad_()
    actual = cover_loss(logits, cover.to(device), margin)
    expected = sum(textbook(exact[row, : counts[row]], cover[row], margin) for row in range(2, rows))
    (0.5 * (actual + expected)).backward()
    assert_near(actual, expected, torch.float32)
    assert_near(logits.grad, exact.grad, torch.float32)
