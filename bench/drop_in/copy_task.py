"""OpenNMT-py's own models learn to repeat their source, through its own loss computation.

python -m bench.drop_in.copy_task ../opennmt-2 ../opennmt-3
"""

import argparse
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastdims
from bench.drop_in import repositories
from bench.drop_in.batches import PAD, START, UNK, Vocabulary

DECODERS = ("input feeding", "standard", "transformer")
VOCABULARY, WIDTH, LENGTH = 16, 32, 8


class CopyTask(nn.Module):
    """With a copy generator the targets are outside the vocabulary, so only copying can give them.

    Their standard recurrent decoder cannot copy. It has a plain generator, and targets in the vocabulary.
    """

    def __init__(self, onmt: Any, decoder: str, **decoder_options: Any) -> None:
        super().__init__()
        self.time_first, self.copies = onmt.major == 2, decoder != "standard"
        source_words, target_words = (
            onmt.modules.Embeddings(WIDTH, VOCABULARY, PAD, position_encoding=True) for _ in range(2)
        )
        encoder = onmt.RNNEncoder("LSTM", True, 1, WIDTH, embeddings=source_words)
        self.model = onmt.NMTModel(encoder, _decoder(onmt, decoder, target_words, decoder_options))
        if self.copies:
            generator = onmt.CopyGenerator(WIDTH, VOCABULARY, PAD)
            criterion = onmt.CopyGeneratorLoss(VOCABULARY, False, unk_index=UNK, ignore_index=PAD)
        else:
            generator = nn.Sequential(nn.Linear(WIDTH, VOCABULARY), nn.LogSoftmax(-1))
            criterion = nn.NLLLoss(ignore_index=PAD, reduction="sum")
        self.model.generator, words = generator, Vocabulary(range(VOCABULARY))
        # Version 3 leaves some weights uninitialised for its model builder.
        for name, weight in self.model.named_parameters():
            if weight.dim() > 1:
                nn.init.xavier_uniform_(weight)
            elif "bias" in name:
                nn.init.zeros_(weight)
        if not self.time_first:
            self.loss = onmt.loss.LossCompute(criterion, generator, copy_attn=self.copies, vocab=words)
        elif self.copies:
            self.loss = onmt.modules.CopyGeneratorLossCompute(criterion, generator, words, False)
        else:
            self.loss = onmt.loss.NMTLossCompute(criterion, generator)

    def forward(self, words: Tensor) -> tuple[Tensor, float]:
        """The loss on sentences [B, LENGTH], and the share of their words that come out right."""
        rows, slots = len(words), torch.arange(1, LENGTH + 1).expand_as(words)
        target = torch.full_like(words, UNK) if self.copies else words
        batch: dict[str, Any] = {
            "src": words[..., None],
            "tgt": F.pad(target, (1, 0), value=START)[..., None],
            "alignment": F.pad(slots, (1, 0)),
            "src_map": F.one_hot(slots).to(next(self.parameters()).dtype),
        }
        if self.time_first:
            batch = {name: value.transpose(0, 1).contiguous() for name, value in batch.items()}
        lengths = torch.full((rows,), LENGTH)
        output, attentions = self.model(batch["src"], batch["tgt"], lengths)
        source_only = Vocabulary(range(VOCABULARY, VOCABULARY + LENGTH + 1))
        batch |= {"srclen": lengths, "batch_size": rows, "src_ex_vocab": [source_only] * rows}
        loss, statistics = self.loss(
            SimpleNamespace(**batch) if self.time_first else batch, output, attentions
        )
        return loss, statistics.accuracy() / 100


def _decoder(onmt: Any, kind: str, embeddings: nn.Module, options: dict[str, Any]) -> nn.Module:
    if kind == "transformer":
        buckets = {} if onmt.major == 2 else {"relative_positions_buckets": 0}
        return onmt.TransformerDecoder(
            num_layers=1,
            d_model=WIDTH,
            heads=2,
            d_ff=WIDTH,
            copy_attn=True,
            self_attn_type="scaled-dot",
            dropout=0.0,
            attention_dropout=0.0,
            embeddings=embeddings,
            max_relative_positions=0,
            aan_useffn=False,
            full_context_alignment=False,
            alignment_layer=0,
            alignment_heads=0,
            **buckets,
        )
    options = {"attn_type": "mlp", "embeddings": embeddings, **options}
    if kind == "standard":
        return onmt.recurrent.StdRNNDecoder("LSTM", True, 1, WIDTH, **options)
    return onmt.recurrent.InputFeedRNNDecoder(
        "LSTM", True, 1, WIDTH, copy_attn=True, copy_attn_type="mlp", **options
    )


def sentences(rows: int) -> Tensor:
    return torch.randint(START + 1, VOCABULARY, (rows, LENGTH))


def accuracy_after_training(onmt: Any, decoder: str, batch_size: int, patched: bool) -> float:
    """On 128 new sentences, one at a time: there the order of the flattened rows cannot matter."""
    torch.manual_seed(0)
    task = CopyTask(onmt, decoder)
    if patched:
        assert fastdims.patch(task).swapped
    optimizer = torch.optim.Adam(task.parameters(), lr=1e-2)
    for _ in range(150 if task.copies else 300):
        loss, _ = task(sentences(batch_size))
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(task.parameters(), 5.0)
        optimizer.step()
    with torch.no_grad():
        accuracies = [accuracy for _, accuracy in map(task.eval(), sentences(128).split(1))]
    return sum(accuracies) / len(accuracies)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("releases", type=Path, nargs="+", help="folders that hold OpenNMT-py's onmt/")
    print("| Version | Decoder | Batch | Unpatched | Patched |\n|---|---|--:|--:|--:|")
    for release in map(repositories.opennmt, parser.parse_args().releases):
        for kind in DECODERS:
            for rows in (LENGTH, 12):
                before, after = (accuracy_after_training(release, kind, rows, flag) for flag in (False, True))
                print(f"| {release.major} | {kind} | {rows} | {before:.2f} | {after:.2f} |", flush=True)
