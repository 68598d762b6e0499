"""BART-base alone, with the copy head, and with the same head mixed by `scatter_add`.

python -m bench.copy_head [CASE ...] [--rounds N]

The contenders take turns and are timed by CPU time, so a busy machine slows them alike.
"""

import argparse
import copy
import statistics
import time
from typing import NamedTuple

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import fastdims
from bench.measure import Job, peak_memory
from fastdims.copy_head.head import CopyHead, Pointer
from fastdims.memory import tune_memory
from fastdims.runtime.device import fastest_dtype

CONTENDERS = ["alone", "fastdims", "scatter_add"]


class Case(NamedTuple):
    rows: int
    source: int
    target: int
    beams: int | None = None
    """None for a training step."""


CASES = {
    "train_summaries": Case(rows=4, source=512, target=64),
    "train_headlines": Case(rows=16, source=96, target=12),
    "generate_beams": Case(rows=4, source=512, target=32, beams=4),
    "generate_greedy": Case(rows=4, source=512, target=32, beams=1),
}


class ScatterAddPointer(Pointer):
    """The usual mixture: a softmax over the vocabulary, to which the attention is added."""

    def mix(self, logits: Tensor) -> Tensor:
        p_gen = 1 / (1 + self.odds[..., None])
        generated = p_gen * logits.softmax(2, dtype=p_gen.dtype)
        words = self.source_ids[:, None].expand_as(self.attention)
        return (generated.scatter_add(2, words, (1 - p_gen) * self.attention) + 1e-12).log()

    def loss(self, hidden, weight, bias, labels, label_smoothing) -> Tensor:
        log_probabilities = self.mix(F.linear(hidden, weight, bias))
        return F.nll_loss(log_probabilities.flatten(0, 1), labels.flatten(), reduction="sum")


class ScatterAddHead(CopyHead):
    def forward(self, *arguments: Tensor) -> Pointer:
        return ScatterAddPointer(*super().forward(*arguments))


def bart_base(tiny: bool = False) -> nn.Module:
    """facebook/bart-base's sizes and dropout, with random weights."""
    width, layers, vocabulary = (24, 1, 200) if tiny else (768, 6, 50_265)
    sizes = {"layers": layers, "attention_heads": 12, "ffn_dim": 4 * width}
    config = transformers.BartConfig(
        vocab_size=vocabulary,
        d_model=width,
        attention_dropout=0.1,
        activation_dropout=0.1,
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
    )
    return transformers.BartForConditionalGeneration(config)


def contending(bart: nn.Module, contender: str) -> nn.Module:
    """A copy of the model. A head gets random weights, so that its gate is open."""
    model = copy.deepcopy(bart)
    if contender == "alone":
        return model
    fastdims.with_copy_head(model)
    if contender == "scatter_add":
        model.copy_head = ScatterAddHead(model.config.d_model, model.device, model.dtype)
    generator = torch.Generator().manual_seed(0)
    for weight in model.copy_head.parameters():
        nn.init.normal_(weight, std=0.02, generator=generator)
    return model


def make_job(model: nn.Module, case: Case, device: torch.device, dtype: torch.dtype) -> Job:
    """A step as `Trainer` takes it, under autocast. Or a search of fixed length, with weights in `dtype`."""
    generator = torch.Generator().manual_seed(0)
    source, labels = (
        torch.randint(4, model.config.vocab_size, (case.rows, length), generator=generator).to(device)
        for length in (case.source, case.target)
    )
    labels[:, ::2] = source[:, : case.target : 2]
    inputs = {"input_ids": source, "attention_mask": torch.ones_like(source)}
    if case.beams:
        model.to(device, dtype).eval()
        search = {"num_beams": case.beams, "min_new_tokens": case.target, "max_new_tokens": case.target}
        return lambda: model.generate(**inputs, **search)

    optimizer = torch.optim.AdamW(model.to(device).train().parameters(), lr=1e-5, fused=True)

    def step() -> Tensor:
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            loss = model(**inputs, labels=labels).loss
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def compare(bart: nn.Module, name: str, rounds: int) -> None:
    """Prints a row for each contender. Its ratio is the median, least and most of the rounds' ratios."""
    cpu = torch.device("cpu")
    jobs = {who: make_job(contending(bart, who), CASES[name], cpu, fastest_dtype(cpu)) for who in CONTENDERS}
    for job in jobs.values():
        job()
    seconds: dict[str, list[float]] = {contender: [] for contender in jobs}
    for turn in range(rounds):
        for contender in reversed(CONTENDERS) if turn % 2 else CONTENDERS:
            start = time.process_time()
            jobs[contender]()
            seconds[contender].append(time.process_time() - start)
    for contender, job in jobs.items():
        ratios = [own / alone for own, alone in zip(seconds[contender], seconds["alone"], strict=True)]
        ratio = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        megabytes = (peak_memory(job, cpu) or torch.nan) / 1e6
        median = statistics.median(seconds[contender])
        print(f"| {name} | {contender} | {median:.2f} | {ratio} | {megabytes:,.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=6)
    options = parser.parse_args()
    tune_memory()
    bart = bart_base()
    print("| Case | Model | CPU seconds | Against BART alone | Added memory, MB |\n|---|---|--:|--:|--:|")
    for name in options.cases:
        compare(bart, name, options.rounds)


if __name__ == "__main__":
    main()
