from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

import fastdims
from tests.nn.patching.twins import assert_same_results


class RNNEncoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn = nn.LSTM(5, 7, num_layers=2, dropout=0.3, **options)


@pytest.mark.parametrize("bidirectional", [False, True])
@pytest.mark.parametrize("lengths", [[6, 4, 4, 1], [1, 6, 3, 4]], ids=["sorted", "unsorted"])
def test_same_outputs_states_gradients_and_dropout(bidirectional, lengths):
    original = RNNEncoder(bidirectional=bidirectional)
    patched = deepcopy(original)
    assert list(fastdims.patch(patched).swapped) == ["rnn"]
    packed = pack_padded_sequence(torch.randn(6, 4, 5), lengths, enforce_sorted=lengths[0] == 6)

    def results(encoder):
        torch.manual_seed(0)
        output, state = encoder.rnn(packed)
        return nn.utils.rnn.pad_packed_sequence(output)[0], state

    assert_same_results(results(patched), results(original), patched, original)


def test_padded_rows_and_a_first_state_run_the_original():
    original = RNNEncoder().eval()
    fastdims.patch(patched := deepcopy(original))
    rows, state = torch.randn(6, 2, 5), tuple(torch.randn(2, 2, 2, 7))
    for arguments in [(rows,), (pack_padded_sequence(rows, [6, 2]), state)]:
        torch.testing.assert_close(patched.rnn(*arguments)[1], original.rnn(*arguments)[1], rtol=0, atol=0)
