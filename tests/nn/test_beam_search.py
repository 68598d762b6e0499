import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from fastdims.nn import SearchSettings, beam_search

PAD, NEVER, BOS, EOS = range(4)


def in_plain_python(table, rules):
    """One article's search, run to the last step. `table[a][b]` are the log-probabilities after a, b."""
    alive, finished = [(0.0, [BOS, BOS])], []
    for step in range(rules.max_length):
        candidates = []
        for total, words in alive:
            for word, log_probability in enumerate(table[words[-2]][words[-1]]):
                written, n = [*words[2:], word], rules.no_repeat_ngram
                grams = [tuple(written[i : i + n]) for i in range(len(written) - n + 1)] if n else []
                if (
                    word >= EOS
                    and len(set(grams)) == len(grams)
                    and (word != EOS or step >= rules.min_length)
                ):
                    candidates.append((total + log_probability, [*words, word]))
        candidates.sort(reverse=True)
        for total, words in candidates[: rules.beams]:
            if words[-1] == EOS or step + 1 == rules.max_length:
                finished.append(
                    (total / (step + 1) ** rules.length_penalty, [w for w in words[2:] if w != EOS])
                )
        alive = [candidate for candidate in candidates if candidate[1][-1] != EOS][: rules.beams]
    return sorted(finished, reverse=True)[: rules.n_best]


def search(tables, rules):
    """The step function keeps the word before last as its state."""
    articles = torch.arange(len(tables), device=tables.device)[:, None]
    before = torch.full((len(tables) * rules.beams,), BOS, device=tables.device)

    def step(beams):
        nonlocal before
        earlier, before = before[beams.parents], beams.words.flatten()
        return tables[articles, earlier, beams.words]

    words = {"bos": BOS, "eos": EOS, "pad": PAD, "never": (PAD, NEVER, BOS)}
    return beam_search(step, len(tables), rules, **words, device=tables.device)


@st.composite
def search_settings(draw):
    beams, longest = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    shortest, penalty = draw(st.integers(0, longest)), draw(st.sampled_from([0.0, 0.6, 1.0, 2.0]))
    return SearchSettings(
        beams, shortest, longest, penalty, draw(st.integers(0, 3)), draw(st.integers(1, beams))
    )


@settings(max_examples=25)
@given(rules=search_settings(), words=st.integers(5, 8), seed=st.integers(0, 99))
def test_matches_a_plain_search(rules, words, seed, backend, device):
    tables = torch.randn(2, words, words, words, generator=torch.Generator().manual_seed(seed)).log_softmax(3)
    found = search(tables.to(device), rules)
    for table, hypotheses, scores in zip(
        tables.tolist(), found.words.tolist(), found.scores.tolist(), strict=True
    ):
        expected = in_plain_python(table, rules)
        expected += [(-math.inf, [])] * (rules.n_best - len(expected))
        assert scores == pytest.approx([score for score, _ in expected], rel=1e-5)
        # Two orders of the same trigrams score the same, and either may come first.
        for written, (score, wanted) in zip(hypotheses, expected, strict=True):
            assert sorted(word for word in written if word != PAD) == sorted(wanted), score
            assert PAD not in written[: len(wanted)]


def test_stops_once_nothing_can_improve(backend, device):
    steps = []

    def step(beams):
        steps.append(beams)
        return torch.tensor([-50.0, -50, -50, 0, -50], device=device).expand(1, 2, 5)

    found = beam_search(step, 1, SearchSettings(2, 0, 100), bos=BOS, eos=EOS, pad=PAD, device=device)
    assert not found.words.any()
    assert len(steps) <= 6


def test_a_wrong_step_output_is_named():
    with pytest.raises(ValueError, match="step must return"):
        beam_search(lambda _: torch.zeros(8, 9), 2, SearchSettings(), bos=BOS, eos=EOS, pad=PAD)


def test_a_nan_reaches_its_own_articles_score(backend, device):
    tables = torch.randn(2, 6, 6, 6, device=device).log_softmax(3)
    tables[0] = math.nan
    scores = search(tables, SearchSettings(beams=2, max_length=3)).scores
    assert scores.isnan().tolist() == [[True], [False]]


def test_many_beams_and_long_summaries(backend, device):
    tables = torch.randn(1, 16, 16, 16).log_softmax(3)
    rules = SearchSettings(beams=9, min_length=33, max_length=35, n_best=3)
    expected = [score for score, _ in in_plain_python(tables[0].tolist(), rules)]
    assert search(tables.to(device), rules).scores[0].tolist() == pytest.approx(expected, rel=1e-5)
