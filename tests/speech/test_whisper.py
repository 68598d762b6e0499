import copy
from itertools import combinations_with_replacement, pairwise

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from fastdims.speech.search import best_partition, greedy_search
from fastdims.speech.whisper import Decoder, Memory, Step, Whisper, _attend_to_all

PROMPT, END = [21, 22, 23], 20
NOTHING = torch.tensor([], dtype=torch.long)


def tiny_whisper():
    config = transformers.WhisperConfig(
        vocab_size=24, num_mel_bins=8, d_model=32, max_source_positions=20, max_target_positions=16,
        encoder_layers=2, encoder_attention_heads=2, encoder_ffn_dim=48,
        decoder_layers=2, decoder_attention_heads=4, decoder_ffn_dim=48,
        pad_token_id=END, bos_token_id=END, eos_token_id=END, decoder_start_token_id=21,
        begin_suppress_tokens=None, attn_implementation="eager",
    )  # fmt: skip
    model = transformers.WhisperForConditionalGeneration(config).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_(mean=float("norm.weight" in name), std=0.2)
    model.generation_config.alignment_heads = [[0, 3], [1, 1]]
    return model


def decoder_of(model, features, windows):
    whisper = Whisper(copy.deepcopy(model))
    memory = Memory(model.config, len(features) + 1, like=whisper.embeddings)
    for window in features:
        whisper.encode(window[None], memory)
    return Decoder(whisper, memory, windows)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.1)])
def test_logits_and_attention_are_those_of_transformers_as_rows_are_dropped(device, dtype, tolerance):
    model, features = tiny_whisper().to(device), torch.randn(4, 8, 40, device=device)
    tokens = torch.randint(24, (4, 7), device=device)
    expected = model(features, decoder_input_ids=tokens, output_attentions=True)
    attention = (expected.cross_attentions[0][:, 3] + expected.cross_attentions[1][:, 1]) / 2
    rows = [0, 2, 3]
    decoder = decoder_of(model.to(dtype), features, rows)
    for start, end in pairwise([0, 3, 4, 5, 6, 7]):
        if start == 5:
            rows = [2, 3]
            decoder.keep(torch.tensor([1, 2], device=device))
        step = decoder(tokens[rows, start:end])
        torch.testing.assert_close(step.logits, expected.logits[rows, end - 1], atol=tolerance, rtol=0)
        torch.testing.assert_close(step.attention, attention[rows, end - 1], atol=tolerance / 5, rtol=0)


def test_scores_whose_exponentials_would_overflow():
    queries, values = 1000 * torch.eye(4)[None].bfloat16(), torch.randn(1, 4, 4).bfloat16()
    assert torch.equal(_attend_to_all(queries, torch.eye(4)[None].bfloat16(), values), values)


class Scripted:
    """A decoder whose rows each write a script."""

    def __init__(self, scripts, longest=100):
        self.windows, self.length = scripts, 0
        self.whisper = self.config = self
        self.max_target_positions = longest

    def keep(self, rows):
        self.windows = [self.windows[row] for row in rows]

    def __call__(self, tokens):
        wanted = torch.tensor([script[self.length] for script in self.windows])
        self.length += 1
        logits = 5.0 * torch.nn.functional.one_hot(wanted, 24)
        logits[:, 19] = 1  # the second choice
        return Step(logits, torch.ones(len(wanted), 20))


def test_search_ends_each_row_at_its_end_mark_or_in_its_loop():
    scripts = [[1, 2, END], [3, *[4, 5] * 50], [*[6] * 8, END], [7, 22, END], [*[*range(9)] * 12]]
    found = greedy_search(Scripted(scripts), PROMPT, END, banned=torch.tensor([2]))
    assert [(row.tokens, row.finished) for row in found[:4]] == [
        ([1, 19], True),
        ([3, 4, 5], False),
        ([6] * 8, True),
        ([7, 19], True),
    ]
    assert found[4].tokens == [0, 1, 19, *range(3, 9)]
    assert all(len(row.boundaries(0.4)) == len(row.tokens) + 1 for row in found)


def test_search_stops_at_the_models_longest_text():
    [found] = greedy_search(Scripted([list(range(19))], longest=10), PROMPT, END, NOTHING)
    assert (found.tokens, found.finished) == ([0, 1, 2, 3, 4, 5], False)


@given(st.integers(1, 4), st.integers(1, 6), st.integers(0, 1000))
def test_no_partition_beats_the_best(rows, columns, seed):
    scores = np.random.default_rng(seed).random((rows, columns))

    def total(starts):
        return sum(scores[row, a:b].sum() for row, (a, b) in enumerate(pairwise([*starts, columns])))

    others = combinations_with_replacement(range(columns + 1), rows - 1)
    assert total(best_partition(scores)) == pytest.approx(max(total([0, *starts]) for starts in others))
