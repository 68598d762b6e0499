"""The dense pointer-generator distribution and its gradient, one program a row."""

import triton
import triton.language as tl
from torch import Tensor

from fastdims_kernels.common import launcher, minimum, sigmoid, tile_size
from fastdims_kernels.pointer.mixture import FLOOR, NEVER, log_sigmoid, mix, summed_attention


def _options(logits: Tensor, source_ids: Tensor, output: Tensor) -> dict[str, int]:
    return {
        "steps": logits.shape[1],
        "length": source_ids.shape[1],
        "vocabulary": logits.shape[2],
        "extended": output.shape[2],
        "BLOCK": tile_size(logits.shape[2], 4096),
        "num_warps": 8,
        "maxnreg": 128,
    }


@launcher
def forward(
    *, logits: Tensor, gate_logit: Tensor, attention: Tensor, source_ids: Tensor, output: Tensor
) -> None:
    _distribute[(gate_logit.numel(),)](
        logits=logits, gate_logit=gate_logit, attention=attention, source_ids=source_ids, output=output,
        **_options(logits, source_ids, output),
    )  # fmt: skip


@launcher
def backward(
    *,
    logits: Tensor,
    gate_logit: Tensor,
    source_ids: Tensor,
    output: Tensor,
    d_output: Tensor,
    d_logits: Tensor,
    d_gate: Tensor,
    d_attention: Tensor,
    largest_slope: float,
) -> None:
    _distribute_backward[(gate_logit.numel(),)](
        logits=logits, gate_logit=gate_logit, source_ids=source_ids, output=output, d_output=d_output,
        d_logits=d_logits, d_gate=d_gate, d_attention=d_attention, largest_slope=largest_slope,
        **_options(logits, source_ids, output),
    )  # fmt: skip


@triton.jit
def _load_logits(logits, words, vocabulary):
    return tl.load(logits + words, words < vocabulary, other=NEVER).to(tl.float32)


@triton.jit
def _logsumexp(logits, vocabulary, BLOCK: tl.constexpr):
    running_max, total = tl.full([], FLOOR, tl.float32), 0.0
    for start in range(0, vocabulary, BLOCK):
        values = _load_logits(logits, start + tl.arange(0, BLOCK), vocabulary)
        new_max = tl.maximum(running_max, tl.max(values))
        total = total * tl.exp(running_max - new_max) + tl.sum(tl.exp(values - new_max))
        running_max = new_max
    return running_max + tl.log(total)


@triton.jit(do_not_specialize=["steps", "length"])
def _distribute(
    logits,
    gate_logit,
    attention,
    source_ids,
    output,
    steps,
    length,
    vocabulary,
    extended,
    BLOCK: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    output += row * extended
    source_ids += row // steps * length
    gate = tl.load(gate_logit + row).to(tl.float32)
    shift = log_sigmoid(gate) - _logsumexp(logits, vocabulary, BLOCK)
    for start in range(0, extended, BLOCK):
        words = start + tl.arange(0, BLOCK)
        tl.store(output + words, _load_logits(logits, words, vocabulary) + shift, words < extended)
    tl.debug_barrier()  # other threads now overwrite the source words
    for start in range(0, length, 64):
        positions = start + tl.arange(0, 64)
        copied = tl.load(source_ids + positions, positions < length, other=-1)
        copied = tl.where(copied >= 0, copied, extended)
        mass, first = summed_attention(copied, positions, source_ids, attention + row * length, length, 64)
        mixed = mix(_load_logits(logits, copied, vocabulary) + shift, gate, mass)
        tl.store(output + copied, mixed, first & (copied < extended))


@triton.jit
def _upstream(output, d_output, words, inside, log_part):
    """The gradient of the words' log-probabilities, and exp(log_part) over each probability."""
    log_probability = tl.load(output + words, inside, other=NEVER)
    possible = log_probability != NEVER
    return tl.load(d_output + words, possible, other=0.0), tl.where(
        possible, tl.exp(log_part - log_probability), 0.0
    )


@triton.jit(do_not_specialize=["steps", "length"])
def _distribute_backward(
    logits, gate_logit, source_ids, output, d_output, d_logits, d_gate, d_attention, largest_slope,
    steps, length, vocabulary, extended, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    logits += row * vocabulary
    output += row * extended
    d_output += row * extended
    gate = tl.load(gate_logit + row).to(tl.float32)
    lse = _logsumexp(logits, vocabulary, BLOCK)
    shift = log_sigmoid(gate) - lse

    on_all, on_generated = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for start in range(0, extended, BLOCK):
        words = start + tl.arange(0, BLOCK)
        upstream, share = _upstream(
            output, d_output, words, words < extended, _load_logits(logits, words, vocabulary) + shift
        )
        on_all += upstream
        on_generated += upstream * share
    total = tl.sum(on_generated)
    tl.store(d_gate + row, total - sigmoid(gate) * tl.sum(on_all))
    for start in range(0, vocabulary, BLOCK):
        words = start + tl.arange(0, BLOCK)
        values = _load_logits(logits, words, vocabulary)
        upstream, share = _upstream(output, d_output, words, words < vocabulary, values + shift)
        tl.store(
            d_logits + row * vocabulary + words,
            upstream * share - total * tl.exp(values - lse),
            words < vocabulary,
        )
    for start in range(0, length, 256):
        positions = start + tl.arange(0, 256)
        copied = tl.load(source_ids + row // steps * length + positions, positions < length, other=-1)
        d_copied, slope = _upstream(
            output, d_output, copied, (copied >= 0) & (copied < extended), log_sigmoid(-gate)
        )
        tl.store(
            d_attention + row * length + positions,
            d_copied * minimum(slope, largest_slope),
            positions < length,
        )
