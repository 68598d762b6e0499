import pytest
import torch
from torch.nn import functional as F

from fastdims.model.pretrained_match import PretrainedMatch


def test_a_frame_is_judged_against_its_cosines_with_the_corpus():
    articles, frames = F.normalize(torch.randn(50, 6) + 1, dim=1), 3 * torch.randn(2, 4, 6)
    similarity, match = torch.rand(2, 4), PretrainedMatch(6)
    match.fit(articles)
    cosines = F.cosine_similarity(frames[:, :, None], articles, 3)
    expected = 100 * (similarity - cosines.mean(2) - 2 * cosines.std(2, correction=0))
    torch.testing.assert_close(match(torch.zeros(2, 4), frames, similarity), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("trust", [0.0, 0.25])
def test_trust_scales_the_learned_score_outside_training_and_keeps_the_padding(trust):
    match, learned = PretrainedMatch(3), torch.tensor([[4.0, -torch.inf]])
    match.trust.fill_(trust)
    inputs = (learned, torch.zeros(1, 2, 3), torch.zeros(1, 2))
    assert match(*inputs).tolist() == [[4.0, -torch.inf]]
    assert match.eval()(*inputs).tolist() == [[4.0 * trust, -torch.inf]]
