from copy import deepcopy

import pytest
import torch

import fastdims
from bench.drop_in.batches import Articles
from tests.nn.patching import stand_ins
from tests.nn.patching.models import OpenNMT
from tests.nn.patching.twins import assert_checkpoints_cross, assert_same_results, twins
from tests.oracle import assert_near


def models(source, device, force_copy=False):
    model = OpenNMT(stand_ins.opennmt(source), 40, 6, 20, force_copy)
    return twins(model, device, ["attn", "generator", "criterion"])


@pytest.mark.parametrize(("rows", "force_copy"), [(2, False), (4, True)])
@pytest.mark.parametrize("fused", [False, True], ids=["dense", "fused"])
def test_same_loss_and_gradients(opennmt_source, backend, device, fused, rows, force_copy):
    patched, original = models(opennmt_source, device, force_copy)
    batch = Articles.random(rows, 8, 4, 40, device)
    assert_same_results(patched(batch, fused), original(batch), patched, original)


class TransformerDecoder(torch.nn.Module):
    """Only its name counts."""


@pytest.mark.parametrize("steps", [2, 3])
@pytest.mark.parametrize("patched_alone_first", [False, True])
def test_beside_a_transformer_each_article_gets_what_it_would_alone(
    opennmt_source, steps, patched_alone_first
):
    patched, original = models(opennmt_source, "cpu")
    if original.time_first:
        pytest.skip("version 2 puts time first everywhere")
    generator = patched.generator if patched_alone_first else deepcopy(original.generator).float()
    fastdims.patch(torch.nn.ModuleDict({"decoder": TransformerDecoder(), "generator": generator}))
    hidden, attn, src_map = torch.randn(3, steps, 20), torch.rand(3, steps, 5), torch.rand(3, 5, 4)
    align, target = torch.randint(4, (3 * steps,)), torch.randint(40, (3 * steps,))
    articles = zip(hidden.double(), attn.double(), src_map.double().split(1), strict=True)
    alone = torch.cat([original.generator(*article) for article in articles])

    rows = (hidden.flatten(0, 1), attn.flatten(0, 1), src_map)
    assert_near(generator(*rows), alone, torch.float32)
    fused = patched.criterion.fused(generator, *rows, align, target)
    assert_near(fused, original.criterion(alone, align, target), torch.float32)


def test_a_fork_that_reads_attention_batch_first_still_does():
    class Mended(stand_ins.opennmt(2).CopyGenerator):
        def forward(self, hidden, attn, src_map):
            articles = zip(
                hidden.chunk(len(src_map)), attn.chunk(len(src_map)), src_map[:, :, None], strict=True
            )
            return torch.cat([super(Mended, self).forward(*article) for article in articles])

    generator, inputs = Mended(8, 20, 1), (torch.randn(9, 8), torch.rand(9, 5), torch.rand(3, 5, 4))
    expected = generator(*inputs)
    assert fastdims.patch(generator).swapped
    torch.testing.assert_close(generator(*inputs), expected)


def test_attention_over_all_steps_at_once(opennmt_source, backend, device):
    patched, original = (model.attn for model in models(opennmt_source, device))
    states, memory = torch.randn(2, 3, 20, device=device), torch.randn(2, 7, 20, device=device)
    lengths = torch.tensor([7, 2], device=device)
    expected = original(states.double(), memory.double(), lengths)
    assert_same_results(patched(states, memory, lengths), expected, patched, original)


def test_coverage_is_left_to_the_original(opennmt_source, device):
    attention = stand_ins.opennmt(opennmt_source).GlobalAttention(8, attn_type="mlp")
    attention.linear_cover = torch.nn.Linear(1, 8, bias=False)
    state, memory, coverage = torch.randn(2, 8), torch.randn(2, 5, 8), torch.rand(2, 5)
    expected = attention(state, memory.clone(), None, coverage)
    assert fastdims.patch(attention).swapped
    torch.testing.assert_close(attention(state, memory, None, coverage), expected, rtol=0, atol=0)


def test_a_target_with_no_probability_costs_what_it_did(opennmt_source, backend, device):
    patched, original = models(opennmt_source, device, force_copy=True)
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


class InputFeedRNNDecoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = stand_ins.opennmt(3).GlobalAttention(8)

    def forward(self, state, memory, halve_at):
        for step in range(4):
            if step == halve_at:
                memory.mul_(0.5)
            state, _ = self.attn(state, memory)
        return state


@pytest.mark.parametrize(("halve_at", "projections"), [(None, 1), (2, 2)])
def test_a_decoder_projects_its_memory_again_only_if_that_changes(halve_at, projections):
    decoder, calls = InputFeedRNNDecoder().requires_grad_(False), []
    state, memory = torch.randn(2, 8), torch.randn(2, 5, 8)
    expected = decoder(state, memory.clone(), halve_at)
    assert not fastdims.patch(decoder).left
    with torch.inference_mode():
        torch.testing.assert_close(decoder(state, memory.clone(), halve_at), expected)
    decoder.attn.linear_context.register_forward_hook(lambda *_: calls.append(1))
    torch.testing.assert_close(decoder(state, memory, halve_at), expected)
    assert len(calls) == projections


def test_checkpoints_load_both_ways(opennmt_source, device):
    assert_checkpoints_cross(*models(opennmt_source, device))


def test_the_stand_in_is_faithful(opennmt_source):
    if isinstance(opennmt_source, int):
        pytest.skip("compares a real release, from --opennmt, with its stand-in")
    real = stand_ins.opennmt(opennmt_source)
    model, stand_in = OpenNMT(real, 40, 6, 20), OpenNMT(stand_ins.opennmt(real.major), 40, 6, 20)
    stand_in.load_state_dict(model.state_dict())
    batch = Articles.random(3, 8, 4, 40, "cpu")
    assert_same_results(stand_in(batch), model(batch), stand_in, model)
