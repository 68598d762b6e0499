"""The gradients that a decoder's steps share, against autograd's own."""

import pytest
import torch
from torch import nn

from tests.nn.patching import stand_ins
from tests.nn.patching.twins import assert_same_results, twins
from tests.oracle import assert_near

SIZE = 6


class StackedLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.dropout = nn.ModuleList(nn.LSTMCell(SIZE, SIZE) for _ in range(2)), nn.Dropout(0.0)

    def forward(self, input_feed, hidden):
        first = self.layers[0](input_feed, (hidden[0][0], hidden[1][0]))
        second = self.layers[1](self.dropout(first[0]), (hidden[0][1], hidden[1][1]))
        return second[0], tuple(map(torch.stack, zip(first, second, strict=True)))


class InputFeedRNNDecoder(nn.Module):
    def __init__(self, attn_type):
        super().__init__()
        self.rnn, self.attn = StackedLSTM(), stand_ins.opennmt(3).GlobalAttention(SIZE, attn_type)
        self.memory = nn.Parameter(torch.empty(5, 3, SIZE))

    def forward(self, steps):
        output, outputs = self.memory[0], []
        state, lengths = (self.memory[1:3], self.memory[3:]), torch.tensor([5, 2, 4], device=output.device)
        for _ in range(steps):
            output, state = self.rnn(output, state)
            output, attention = self.attn(output, self.memory.transpose(0, 1), lengths)
            outputs.append((output, attention))
        return outputs


def decoders(attn_type, device="cpu"):
    return twins(InputFeedRNNDecoder(attn_type), device, ["InputFeedRNNDecoder", "rnn", "attn"])


@pytest.mark.parametrize("attn_type", ["general", "dot", "mlp"])
@pytest.mark.parametrize("steps", [1, 32, 35])
def test_same_outputs_and_gradients(device, attn_type, steps):
    patched, original = decoders(attn_type, device)
    assert_same_results(patched(steps), original(steps), patched, original)


def test_backward_passes_through_parts_of_one_graph():
    def gradients(decoder):
        (early, _), *_, (late, _) = decoder(4)
        weights = list(decoder.parameters())
        torch.autograd.grad(late.sum(), decoder.rnn.layers[0].bias_ih, retain_graph=True)
        return [
            d for part in (early, late) for d in torch.autograd.grad(part.sum(), weights, retain_graph=True)
        ]

    for got, wanted in zip(*map(gradients, decoders("general")), strict=True):
        assert_near(got, wanted, torch.float32)


def test_under_autocast_and_with_frozen_weights():
    patched, original = decoders("general")
    patched.rnn.layers[0].requires_grad_(False)
    (expected, _), (plain, _) = original(2)[-1], patched(2)[-1]
    with torch.autocast("cpu", torch.bfloat16):
        rounded, _ = patched(2)[-1]
    (plain + rounded).sum().backward()
    assert_near(plain, expected, torch.float32)
    assert_near(rounded, expected, torch.bfloat16)
    assert patched.rnn.layers[0].weight_ih.grad is None
