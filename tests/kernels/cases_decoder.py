"""The decoder's design that the model's cases do not choose, and its kernels at other widths."""

from unittest import mock

import torch

from fastdims.ops.decoder import sequence, step
from fastdims.ops.pointer import topk
from fastdims.ops.trial import Draw

PAPER = {80: ["by_step"], 89: ["by_step"], 90: ["by_step", "long"]}
OTHERS = {89: ["wide", "widest_vocabulary"]}
REPEATS = {90: ["by_step_at_other_sizes"]}


def widths(hidden, covered):
    return {"hidden": hidden, "value": 2 * hidden, "key": hidden, "versions": 2, "covered": covered}


def draw():
    return Draw(torch.device("cpu"), torch.bfloat16, rounding=torch.bfloat16)


def train(hidden, covered, rows=16, steps=2, source=100):
    with mock.patch.object(sequence, "_WIDEST_ROW", {"hidden": 0}):
        states, _ = sequence._trial(
            draw(), rows=rows, steps=steps, source=source, **widths(hidden, covered)
        )()
    states.sum().backward()


def by_step():
    train(128, covered=True)
    train(128, covered=False)


def by_step_at_other_sizes():
    train(128, covered=True, rows=1, steps=1, source=16)
    train(128, covered=True, rows=3, steps=16, source=33)


def long():
    train(256, covered=False, source=400)


def wide():
    train(512, covered=True)
    step._trial(draw(), embedding=512, output=512, beams=8, sigmoid=False, **widths(512, covered=True))()


def widest_vocabulary():
    topk._trial(draw(), k=5, bans=200, vocabulary=250_000, hidden=16, biased=False)()
