import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.models import Articles, OpenNMT
from tests.nn.patching.twins import assert_checkpoints_cross, assert_same_results, twins
from tests.oracle import assert_near


def models(place, device, force_copy=False):
    model = OpenNMT(repositories.opennmt(place), 40, 6, 20, force_copy)
    return twins(model, device, ["attn", "generator", "criterion"])


@pytest.mark.parametrize("force_copy", [False, True])
@pytest.mark.parametrize("fused", [False, True], ids=["dense", "fused"])
def test_same_loss_and_gradients(opennmt_place, backend, device, fused, force_copy):
    patched, original = models(opennmt_place, device, force_copy)
    mixes_rows = not (original.time_first or isinstance(opennmt_place, int))  # as the real 3.x does
    batch = Articles.random(1 if mixes_rows else 2, 8, 4, 40, device)
    assert_same_results(patched(batch, fused), original(batch), patched, original)


def test_version_3_is_right_for_each_article_of_a_batch(opennmt_place, device):
    patched, original = models(opennmt_place, device)
    batch = Articles.random(3, 8, 4, 40, device)
    alone = [batch._replace(source=batch.source[[row]], target=batch.target[[row]]) for row in range(3)]
    for fused in (False, True):
        assert_near(patched(batch, fused), sum(map(original, alone)), torch.float32)


def test_attention_over_all_steps_at_once(opennmt_place, backend, device):
    patched, original = (model.attn for model in models(opennmt_place, device))
    states, memory = torch.randn(2, 3, 20, device=device), torch.randn(2, 7, 20, device=device)
    lengths = torch.tensor([7, 2], device=device)
    expected = original(states.double(), memory.double(), lengths)
    assert_same_results(patched(states, memory, lengths), expected, patched, original)


def test_coverage_is_left_to_the_original(opennmt_place, device):
    attention = repositories.opennmt(opennmt_place).GlobalAttention(8, attn_type="mlp")
    attention.linear_cover = torch.nn.Linear(1, 8, bias=False)
    state, memory, coverage = torch.randn(2, 8), torch.randn(2, 5, 8), torch.rand(2, 5)
    expected = attention(state, memory.clone(), None, coverage)
    assert fastdims.patch(attention).swapped
    torch.testing.assert_close(attention(state, memory, None, coverage), expected, rtol=0, atol=0)


def test_a_target_with_no_probability_costs_what_it_did(opennmt_place, backend, device):
    patched, original = models(opennmt_place, device, force_copy=True)
    hidden, nowhere = torch.randn(1, 20, device=device), torch.zeros(1, 1, device=device)
    src_map, (align, target) = torch.ones(1, 1, 3, device=device), torch.tensor([[2], [5]], device=device)
    scores = original.generator(hidden.double(), nowhere.double(), src_map.double())
    actual = patched.criterion.fused(patched.generator, hidden, nowhere, src_map, align, target)
    assert_near(actual, original.criterion(scores, align, target), torch.float32)


def test_keys_are_reused_only_for_the_same_memory_and_block():
    attention = models(2, "cpu")[0].attn
    state, memories, projections = torch.randn(2, 20), torch.randn(2, 2, 5, 20), []
    expected = [attention(state, memories[index]) for index in (0, 0, 1)]
    attention.linear_context.register_forward_hook(lambda *_: projections.append(1))
    with attention.reusing_keys():
        torch.testing.assert_close([attention(state, memories[index]) for index in (0, 0, 1)], expected)
    assert len(projections) == 2
    attention(state, memories[1])
    assert len(projections) == 3


def test_checkpoints_load_both_ways(opennmt_place, device):
    assert_checkpoints_cross(*models(opennmt_place, device))


def test_the_stand_in_is_faithful(opennmt_place):
    if isinstance(opennmt_place, int):
        pytest.skip("compares a real release, from --opennmt, with its stand-in")
    real = repositories.opennmt(opennmt_place)
    model, stand_in = OpenNMT(real, 40, 6, 20), OpenNMT(repositories.opennmt(real.major), 40, 6, 20)
    stand_in.load_state_dict(model.state_dict())
    batch = Articles.random(1, 8, 4, 40, "cpu")
    assert_same_results(stand_in(batch), model(batch), stand_in, model)
