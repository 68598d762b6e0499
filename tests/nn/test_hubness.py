import pytest
import torch
from torch.nn import functional as F

from fastdims.nn.hubness import Hubness


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("autocast", [False, True])
def test_a_16_bit_model_does_not_round_it(device, dtype, autocast):
    corpus, frames = (F.normalize(torch.randn(rows, 64) + 1, dim=1) for rows in (200, 10))
    cosines = frames.double() @ corpus.double().T
    hubness = Hubness(64)
    hubness.fit(corpus)
    torch.nn.Sequential(hubness).to(device, dtype)
    with torch.autocast(device.type, dtype, enabled=autocast):
        level = hubness.level(frames.to(device), deviations=2)
    expected = cosines.mean(1) + 2 * cosines.std(1, correction=0)
    torch.testing.assert_close(level.cpu(), expected.float())
