"""Each repository's trainer, without its data readers."""

from types import SimpleNamespace
from typing import Any

from torch import nn

from bench.drop_in.batches import PAD, Vocabulary


def opennmt_loss(onmt: Any, generator: nn.Module, vocabulary: int, force_copy: bool = False) -> nn.Module:
    """The object that computes a copying model's loss and statistics."""
    criterion = onmt.CopyGeneratorLoss(vocabulary, force_copy, ignore_index=PAD)
    words = Vocabulary(range(vocabulary))
    if onmt.major == 2:
        return onmt.LossCompute(criterion, generator, words, normalize_by_length=False)
    return onmt.LossCompute(criterion, generator, copy_attn=True, vocab=words)


def opennmt_trainer(onmt: Any, *, vocabulary: int, size: int) -> SimpleNamespace:
    """The modules that their `Trainer` holds with `-copy_attn` and every other option at its default."""
    shared = {"rnn_type": "LSTM", "num_layers": 2, "hidden_size": size, "dropout": 0.3}
    source_words, target_words = (onmt.modules.Embeddings(size, vocabulary, PAD) for _ in range(2))
    model = onmt.NMTModel(
        onmt.RNNEncoder(**shared, bidirectional=False, embeddings=source_words),
        onmt.recurrent.InputFeedRNNDecoder(
            **shared, bidirectional_encoder=False, copy_attn=True, embeddings=target_words
        ),
    )
    model.generator = onmt.CopyGenerator(size, vocabulary, PAD)
    for weight in model.parameters():
        nn.init.uniform_(weight, -0.1, 0.1)
    train_loss, valid_loss = (opennmt_loss(onmt, model.generator, vocabulary) for _ in range(2))
    return SimpleNamespace(model=model, train_loss=train_loss, valid_loss=valid_loss)


def pointer_summarizer_trainer(script: Any) -> Any:
    """Their `Train`, before `setup_train`."""
    return script.Train.__new__(script.Train)  # its __init__ opens the corpus
