"""Random articles, in the form of each repository's batches."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

UNK, PAD, START = 0, 1, 2


class Vocabulary(dict[int, int]):
    """With the attributes of both OpenNMT-py versions' vocabularies. A word is spelled as a number."""

    def __init__(self, words: Sequence[int]) -> None:
        super().__init__((word, index) for index, word in enumerate(words))
        self.stoi, self.itos, self.ids_to_tokens = self, words, words

    def __missing__(self, word: int) -> int:
        return UNK


class Articles(NamedTuple):
    source: Tensor
    """[B, S], longest row first. Ids from the vocabulary's size up are source-only words."""
    lengths: list[int]
    target: Tensor
    """[B, T], of which half the words are from the source."""
    vocabulary: int

    @classmethod
    def random(cls, rows: int, source: int, target: int, vocabulary: int, device: Any) -> "Articles":
        """Rows have from three quarters of the full source, and from half of the full target."""
        generator = torch.Generator().manual_seed(0)
        words = torch.randint(2, vocabulary, (rows, source), generator=generator)
        words[:, 1::20] = vocabulary + torch.arange(len(words[0, 1::20]))
        lengths = torch.linspace(source, 0.75 * source, rows).long()
        summary = torch.randint(2, vocabulary, (rows, target), generator=generator)
        summary[:, ::2] = words[:, : (target + 1) // 2]
        words[torch.arange(source) >= lengths[:, None]] = PAD
        summary[torch.arange(target) >= torch.linspace(target, target / 2, rows)[:, None]] = PAD
        return cls(words.to(device), lengths.tolist(), summary.to(device), vocabulary)

    def known(self, words: Tensor) -> Tensor:
        return words.where(words < self.vocabulary, UNK)

    def for_pointer_summarizer(self) -> SimpleNamespace:
        fields = {
            "enc_batch": self.known(self.source),
            "enc_batch_extend_vocab": self.source,
            "enc_padding_mask": (self.source != PAD).float(),
            "dec_batch": self.known(self.target).roll(1, 1),
            "dec_padding_mask": (self.target != PAD).float(),
            "dec_lens": (self.target != PAD).sum(1),
            "target_batch": self.target,
        }
        return SimpleNamespace(
            **{name: field.cpu().numpy() for name, field in fields.items()},
            enc_lens=self.lengths,
            max_art_oovs=int(self.source.max()) + 1 - self.vocabulary,
        )

    def for_opennmt(self, major: int, dtype: torch.dtype = torch.float32) -> Any:
        """Version 2's batch is an object and time first. Version 3's is a dict and batch first."""
        sources = [Vocabulary(list(dict.fromkeys([UNK, PAD, *row]))) for row in self.source.tolist()]

        def slots(words: Tensor) -> Tensor:
            rows = zip(sources, words.tolist(), strict=True)
            return words.new_tensor([[source[word] for word in row] for source, row in rows])

        target = F.pad(self.target, (1, 0), value=START)
        batch: dict[str, Any] = {
            "src": self.known(self.source)[..., None],
            "tgt": self.known(target)[..., None],
            "alignment": slots(target),
            "src_map": F.one_hot(slots(self.source)).to(dtype),
        }
        if major == 2:
            batch = {name: field.transpose(0, 1).contiguous() for name, field in batch.items()}
        batch |= {"srclen": self.source.new_tensor(self.lengths), "src_ex_vocab": sources}
        if major == 3:
            return batch
        return SimpleNamespace(
            **batch, batch_size=len(sources), indices=self.source.new_tensor(range(len(sources)))
        )
