import pytest
import torch

from tests.ops.attention_cases import co_attention
from tests.oracle import assert_near, assert_same_function

both_forms = pytest.mark.parametrize("normalize", ["softmax", "none"])


@both_forms
def test_equals_the_textbook(backend, device, dtype, normalize):
    co_attention(device, dtype, normalize, 100, 2, 64, ((100, 37), (2, 1))).check(dtype)


@both_forms
@pytest.mark.parametrize(
    ("words", "segments", "size", "lengths"),
    [
        (40, 19, 40, ((40, 33), (17, 19))),
        (3, 35, 24, ((3, 2), (35, 9))),
        (9, 2, 150, (None, None)),
        (2, 1, 16, (None, (1,))),
        (30, 20, 8, ((30, 11), (5, 20))),
        (5, 3, 16, ((0, 5, -2, 99), (3, 0, 1, 99))),
    ],
    ids=["several tiles", "video longer", "wide", "one segment", "associative", "empty rows"],
)
def test_any_shape(backend, device, normalize, words, segments, size, lengths):
    co_attention(device, torch.float32, normalize, words, segments, size, lengths).check(torch.float32)


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_unused(backend, device, used):
    case = co_attention(device, torch.float32)
    fast, textbook = case.function(case.module), case.function(case.textbook)
    assert_same_function(lambda *a: fast(*a)[used], lambda *a: textbook(*a)[used], case.values, torch.float32)


def test_large_scores_stay_finite(backend, device):
    case = co_attention(device, torch.float32)
    text, video = ((100 * case.inputs[name]).requires_grad_() for name in ("text", "video"))
    outputs = case.module(text, video, case.inputs["text_lengths"], case.inputs["video_lengths"])
    sum(output.sum() for output in outputs).backward()
    assert all(value.isfinite().all() for value in (*outputs, text.grad, video.grad))


@both_forms
def test_scores_are_those_that_it_attends_with(normalize):
    case = co_attention("cpu", torch.float32, normalize, lengths=(None, None))
    text, video = case.inputs["text"], case.inputs["video"]
    scores = case.module.scores(text, video)
    weights = scores.softmax(2) if normalize == "softmax" else scores
    assert_near(case.module(text, video)[0], weights @ video, torch.float32)


@pytest.mark.cuda
@both_forms
@pytest.mark.parametrize(("words", "segments", "size"), [(100, 2, 256), (1000, 200, 256), (4096, 20, 1000)])
def test_full_sizes(device, dtype, normalize, words, segments, size):
    lengths = ((words, words // 3), (segments // 2, segments))
    case = co_attention(device, dtype, normalize, words, segments, size, lengths)
    for name in ("text", "video"):  # raw sums over thousands of words must fit fp16
        case.inputs[name] *= 0.25
    case.check(dtype)
