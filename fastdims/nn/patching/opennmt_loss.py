"""The objects that compute OpenNMT-py's loss and statistics, with no dense scores."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastdims.nn.patching.fast_form import FastForm, Mismatch
from fastdims.nn.patching.matching import has_hooks
from fastdims.nn.patching.opennmt import CopyGenerator, CopyGeneratorLoss
from fastdims.ops import pointer_generator_topk

_TRIAL_ARTICLES, _TRIAL_STEPS, _TRIAL_SOURCE = 3, 16, 5


class _TrialVocabulary(dict[str, int]):
    """With the attributes of both versions' vocabularies."""

    def __init__(self, words: Sequence[str]) -> None:
        super().__init__((word, index) for index, word in enumerate(words))
        self.stoi, self.itos, self.ids_to_tokens = self, words, words

    def __missing__(self, word: str) -> int:
        return 0


class _LossCompute(FastForm):
    generator: CopyGenerator
    criterion: CopyGeneratorLoss
    lambda_coverage: float
    padding_idx: int
    tgt_shift_index: int
    _compute_coverage_loss: Callable[..., Tensor]
    _stats: Callable[..., Any]

    @classmethod
    def _check(cls, module: Any) -> None:
        for name, form in (("generator", CopyGenerator), ("criterion", CopyGeneratorLoss)):
            part = getattr(module, name, None)
            if not isinstance(part, form):
                raise Mismatch(f"its {name} is not a swapped {form.replaces}")
            if has_hooks(part):
                raise Mismatch(f"its {name} has hooks, which the fused loss would pass by")
        if module.criterion.vocab_size != module.generator.linear.out_features:
            raise Mismatch("its criterion and its generator have vocabularies of different sizes")

    @torch.no_grad()
    def _count_correct(
        self,
        *,
        hidden: Tensor,
        attn: Tensor,
        src_map: Tensor,
        align: Tensor,
        target: Tensor,
        source_words: Sequence[Sequence[str]],
        word_ids: Mapping[str, int],
    ) -> int:
        """How many targets are the likeliest word, once copying a word is added to generating it."""
        generator, size, unknown = self.generator, self.criterion.vocab_size, self.criterion.unk_index
        copy_logit = generator.linear_copy(hidden)
        copied = generator._by_slot(attn * copy_logit.sigmoid(), src_map)

        slot_ids = torch.arange(size, size + copied.shape[1], device="cpu").repeat(len(source_words), 1)
        for ids, words in zip(slot_ids, source_words, strict=True):
            known = [word_ids[word] or size + slot for slot, word in enumerate(words[1:], start=1)]
            ids[1 : len(words)] = ids.new_tensor(known)
        # Both versions pair rows with articles as if time came first, though in version 3 it does not.
        slot_ids = slot_ids.to(hidden.device).repeat(len(hidden) // len(source_words), 1)

        wanted = torch.where((target == unknown) & (align != unknown), target + align + size, target)
        counted = wanted != self.padding_idx
        _, best = pointer_generator_topk(
            hidden=hidden[counted, None],
            weight=generator.linear.weight,
            bias=generator._bias_without_pad(),
            # `copied` is already gated, so the odds of generating against it are 1 - p_copy.
            gate_logit=F.logsigmoid(-copy_logit[counted]),
            attention=copied[counted, None],
            source_ids=slot_ids[counted],
            k=1,
        )
        return int((best.flatten() == wanted[counted]).sum())

    def _trial_batch(self) -> SimpleNamespace:
        """Batch first, but for the attention. The vocabulary shrinks, so that some targets come out right."""
        size = max(self.padding_idx, self.criterion.unk_index) + 5
        self.generator.linear = nn.Linear(self.generator.linear.in_features, size)
        self.criterion.vocab_size = size
        words = [str(index) for index in range(size)]
        shape = (_TRIAL_ARTICLES, _TRIAL_STEPS + self.tgt_shift_index)
        std, copy, coverage = torch.randn(3, _TRIAL_STEPS, _TRIAL_ARTICLES, _TRIAL_SOURCE).mul(2).softmax(3)
        return SimpleNamespace(
            vocabulary=_TrialVocabulary(words),
            sources=[
                _TrialVocabulary([words[0], "only in the source", words[-1 - article]])
                for article in range(_TRIAL_ARTICLES)
            ],
            src_map=F.one_hot(torch.randint(1, 3, (_TRIAL_ARTICLES, _TRIAL_SOURCE)), 3).float(),
            target=torch.randint(size, shape),
            align=torch.randint(3, shape),
            output=torch.randn(_TRIAL_ARTICLES, _TRIAL_STEPS, self.generator.linear.in_features),
            attns={"std": std.clone(), "copy": copy.clone(), "coverage": coverage.clone()},
        )

    def _results(self, method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        loss, statistics = method(*arguments)
        fields = sorted(vars(statistics).items())
        numbers = [value for name, value in fields if isinstance(value, int | float) and name != "start_time"]
        return loss, [torch.tensor(float(number)) for number in numbers]


class LossCompute2(_LossCompute):
    """Replaces the loss of one shard. Sharding, truncation and normalisation stay the original's."""

    replaces = "CommonCopyGeneratorLossCompute"
    method = "_compute_loss"
    description = "OpenNMT-py 2 CopyGeneratorLossCompute; it takes the fused loss"
    normalize_by_length: bool
    tgt_vocab: Any

    def _compute_loss(
        self,
        batch: Any,
        output: Tensor,
        target: Tensor,
        copy_attn: Tensor,
        align: Tensor,
        std_attn: Tensor | None = None,
        coverage_attn: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        rows = {
            "hidden": output.flatten(0, 1),
            "attn": copy_attn.flatten(0, 1),
            "src_map": batch.src_map,
            "align": align.flatten(),
            "target": target.flatten(),
        }
        losses = self.criterion.fused(self.generator, **rows)
        if self.lambda_coverage:
            losses = losses + self._compute_coverage_loss(std_attn, coverage_attn)

        statistics = self._stats(losses.sum(), _no_scores(target), target.flatten())
        statistics.n_correct = self._count_correct(
            **rows, source_words=[source.itos for source in batch.src_ex_vocab], word_ids=self.tgt_vocab.stoi
        )
        if self.normalize_by_length:
            losses = losses.view_as(target) / (batch.tgt[..., 0] != self.padding_idx).sum(0)
        return losses.sum(), statistics

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        trial = self._trial_batch()
        self.tgt_vocab = trial.vocabulary
        target, align = (
            words.T[self.tgt_shift_index :].contiguous() for words in (trial.target, trial.align)
        )
        batch = SimpleNamespace(
            tgt=trial.target.T[..., None],
            src_map=trial.src_map.transpose(0, 1),
            src_ex_vocab=trial.sources,
            indices=torch.arange(_TRIAL_ARTICLES),
            batch_size=_TRIAL_ARTICLES,
        )
        output, attns = trial.output.transpose(0, 1).contiguous(), trial.attns
        yield batch, output, target, attns["copy"], align, attns["std"], attns["coverage"]


class LossCompute3(_LossCompute):
    replaces = "LossCompute"
    description = "OpenNMT-py 3 LossCompute; it takes the fused loss"
    settings: ClassVar = {"copy_attn": True, "lm_generator": None, "lm_prior_model": None}
    vocab: Any

    def forward(
        self,
        batch: Mapping[str, Any],
        output: Tensor,
        attns: Mapping[str, Tensor],
        trunc_start: int = 0,
        trunc_size: int | None = None,
    ) -> tuple[Tensor, Any]:
        end = batch["tgt"].shape[1] if trunc_size is None else trunc_start + trunc_size
        window = slice(trunc_start + self.tgt_shift_index, end)
        target = batch["tgt"][:, window, 0].flatten()
        rows = {
            "hidden": output[:, trunc_start:end].flatten(0, 1),
            "attn": attns["copy"].flatten(0, 1),
            "src_map": batch["src_map"],
            "align": batch["alignment"][:, window].flatten(),
            "target": target,
        }
        loss = self.criterion.fused(self.generator, **rows).sum()
        if self.lambda_coverage:
            loss = loss + self._compute_coverage_loss(attns["std"], attns["coverage"], target)

        sentences = len(batch["srclen"]) if trunc_start == 0 else 0
        statistics = self._stats(sentences, loss.item(), _no_scores(target), target)
        statistics.n_correct = self._count_correct(
            **rows,
            source_words=[source.ids_to_tokens for source in batch["src_ex_vocab"]],
            word_ids=self.vocab,
        )
        return loss, statistics

    def _trials(self) -> Iterator[tuple[Any, ...]]:
        trial = self._trial_batch()
        self.vocab = trial.vocabulary
        batch = {
            "tgt": trial.target[..., None],
            "alignment": trial.align,
            "src_map": trial.src_map,
            "src_ex_vocab": trial.sources,
            "srclen": torch.full((_TRIAL_ARTICLES,), _TRIAL_SOURCE),
        }
        yield batch, trial.output, trial.attns


def _no_scores(target: Tensor) -> Tensor:
    """Lets their `_stats` build the statistics. Only `n_correct` depends on the scores."""
    return torch.zeros(target.numel(), 1, device=target.device)


FORMS = (LossCompute2, LossCompute3)
