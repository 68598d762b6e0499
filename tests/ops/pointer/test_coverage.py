import pytest
import torch

from fastdims.ops import coverage_loss
from tests.oracle import assert_same_function


def step_by_step(attention):
    steps = range(attention.shape[1])
    return torch.stack([attention[:, t].minimum(attention[:, :t].sum(1)).sum(1) for t in steps], 1)


@pytest.mark.parametrize(("steps", "source"), [(1, 1), (16, 7), (35, 140)])
def test_matches_the_equation(steps, source, backend, device):
    attention = (3 * torch.randn(2, steps, source, device=device)).softmax(2)
    attention[1, steps // 2 :] = attention[1, :, source // 2 :] = 0  # padding, where the two terms tie
    assert_same_function(coverage_loss, step_by_step, {"attention": attention}, torch.float32)


def test_a_nan_reaches_its_step_and_the_later_ones(backend, device):
    attention = torch.rand(1, 3, 5, device=device)
    attention[0, 1, 2] = torch.nan
    assert coverage_loss(attention).isnan().tolist() == [[False, True, True]]
