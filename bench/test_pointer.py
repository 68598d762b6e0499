"""The pointer-generator's three ops."""

from functools import partial

import pytest
import torch
from torch.nn import functional as F

from bench import floors
from bench.baseline import pointer as textbook
from bench.baseline import strong
from bench.measure import Work, with_backward
from bench.workloads import OP_CONTENDERS, WORKLOADS, Workload
from fastdims import ops
from fastdims.model.config import PAD, DIMSConfig

# The output layers of BART-base and of mBART-large.
WIDE = {
    f"{width} x {words}": Workload(config=DIMSConfig(vocab_size=words, hidden_size=width))
    for width, words in [(768, 50_265), (1024, 250_000)]
}
every_width = pytest.mark.parametrize(
    "workload", (WORKLOADS | WIDE).values(), ids=[*WORKLOADS, *WIDE], indirect=True
)


def pointer_inputs(workload, steps, device, dtype):
    """Hidden states, weights, bias, gate, attention and source."""
    source, (width, vocabulary) = (
        workload.batch().source,
        (workload.config.hidden_size, workload.config.vocab_size),
    )
    rows = (len(source), steps)
    floating = (
        torch.randn(*rows, width).tanh(),
        torch.randn(vocabulary, width) / width**0.5,
        torch.zeros(vocabulary),
        torch.randn(rows),
    )
    attention = torch.randn(*rows, source.shape[1]).masked_fill(source[:, None] == PAD, -torch.inf).softmax(2)
    return *(tensor.to(device, dtype) for tensor in floating), attention.to(device), source.to(device)


def with_library(name):
    """The same loss around a library's fused linear cross-entropy. Both libraries run on a GPU only."""
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    if name == "liger":
        fused = pytest.importorskip("liger_kernel.transformers.functional").liger_fused_linear_cross_entropy

        # Liger takes its gradient in the forward pass, with one weight for all rows, so it cannot serve the
        # mixture. It is timed on the plain cross-entropy, which is less work.
        def plain(hidden, weight, bias, gate_logit, attention, source_ids, target, ignore_index):
            words = target.clamp(max=len(weight) - 1).flatten()
            return fused(hidden.flatten(0, 1), weight, words, bias, ignore_index=ignore_index)

        return plain
    fused = pytest.importorskip("cut_cross_entropy").linear_cross_entropy

    def mixed(hidden, weight, bias, gate_logit, attention, source_ids, target, ignore_index):
        words, counted, gate = target.clamp(max=len(weight) - 1), target != ignore_index, gate_logit.float()
        # Its gradient filter would drop every probability of an untrained 50,000-word softmax.
        surprise = fused(
            hidden, weight, words, bias=bias, ignore_index=ignore_index, reduction="none", filter_eps=None
        )
        mass = (attention * (source_ids[:, None] == target[..., None])).sum(2).clamp(min=1e-30)
        generated = (F.logsigmoid(gate) - surprise).where(words == target, -1e30)
        return -(generated.logaddexp(F.logsigmoid(-gate) + mass.log()) * counted).sum() / counted.sum()

    return mixed


def time_loss(workload, target, contender, contend, device, dtype):
    inputs, config = pointer_inputs(workload, target.shape[1], device, dtype), workload.config
    real_tokens = int((target != PAD).sum())
    if contender in OP_CONTENDERS:
        other = partial(strong.pointer_generator_loss, real_tokens=real_tokens)
    else:
        other = with_library(contender)
    work = floors.projection(real_tokens, config.hidden_size, config.vocab_size, dtype, floors.BACKWARD)
    contend(
        ops.pointer_generator_loss,
        other,
        lambda loss: with_backward(loss, *inputs, target.to(device), ignore_index=PAD),
        work,
    )


@pytest.mark.parametrize("contender", OP_CONTENDERS)
@every_width
def test_pointer_loss(workload, contender, contend, device, dtype):
    """With its backward, on summaries padded to the longest."""
    time_loss(workload, workload.batch().target, contender, contend, device, dtype)


@pytest.mark.parametrize("contender", [*OP_CONTENDERS, "liger", "cce"])
@pytest.mark.parametrize("workload", ["batch256"], indirect=True, ids=["8192 tokens"])
def test_pointer_loss_unpadded(workload, contender, contend, device, dtype):
    source = workload.batch().source
    words = torch.randint(PAD + 1, workload.config.vocab_size, (len(source), 32))
    time_loss(
        workload, words.where(torch.rand(words.shape) < 0.3, source[:, :1]), contender, contend, device, dtype
    )


@pytest.mark.parametrize("contender", OP_CONTENDERS)
@every_width
def test_pointer_topk(workload, contender, contend, device, dtype):
    inputs, config = pointer_inputs(workload, 4, device, dtype), workload.config
    work = floors.projection(4 * workload.rows, config.hidden_size, config.vocab_size, dtype)
    contend(
        ops.pointer_generator_topk,
        strong.pointer_generator_topk,
        lambda topk: lambda: topk(*inputs, 5),
        work,
    )


@pytest.mark.parametrize("contender", OP_CONTENDERS)
@pytest.mark.parametrize("workload", ["paper"], indirect=True)
def test_copy_distribution(workload, contender, contend, device, dtype):
    """With its backward."""
    hidden, weight, _, *copying = pointer_inputs(workload, workload.target, device, dtype)
    logits, size = F.linear(hidden, weight), len(weight) + workload.source
    work = Work(0, logits.numel() * (3 * dtype.itemsize + 8))
    contend(
        ops.copy_distribution,
        textbook.copy_distribution,
        lambda dense: with_backward(dense, logits, *copying, size),
        work,
    )
