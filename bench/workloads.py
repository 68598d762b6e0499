"""Generated batches at the sizes that the benchmarks and the tests use."""

from dataclasses import dataclass, field

import torch

from bench.baseline.model import TextbookDIMS
from fastdims.model.batch import Batch
from fastdims.model.config import EOS, PAD, DIMSConfig
from fastdims.model.dims import DIMS


@dataclass(frozen=True)
class Workload:
    rows: int = 16
    source: int = 100
    target: int = 30
    frames: int = 10
    config: DIMSConfig = field(default_factory=DIMSConfig.paper)

    def batch(self, seed: int = 0) -> Batch:
        """Lengths follow the VMSMO corpus: summaries of 11.2 words in 30, articles of 97 cut at 100."""
        random = torch.Generator().manual_seed(seed)
        vocabulary = self.config.vocab_size

        def uniform(*shape: int) -> torch.Tensor:
            return torch.rand(shape, generator=random)

        def lengths(mean: float, longest: int) -> torch.Tensor:
            spread = 0.4 * torch.randn(self.rows, generator=random)
            return (mean * (spread - 0.08).exp()).round().long().clamp(1, longest)

        def zipf_words(width: int) -> torch.Tensor:
            return ((vocabulary - EOS) ** uniform(self.rows, width)).long().clamp(
                max=vocabulary - EOS - 1
            ) + EOS

        source_length, words = (
            lengths(0.97 * self.source, self.source),
            lengths(11.2 / 30 * self.target, self.target),
        )
        unknown = uniform(self.rows, int(source_length.max())) < 0.05
        source = zipf_words(unknown.shape[1]).where(~unknown, vocabulary + unknown.cumsum(1) - 1)
        source[torch.arange(source.shape[1]) >= source_length[:, None]] = PAD

        width = int(words.max()) + 1
        copied = source.gather(1, (uniform(self.rows, width) * source_length[:, None]).long())
        target = copied.where(uniform(self.rows, width) < 0.7, zipf_words(width))
        target[torch.arange(width) > words[:, None]] = PAD
        target.scatter_(1, words[:, None], EOS)

        features = uniform(self.rows, self.frames, self.config.frame_feature_size) ** 4
        cover = (uniform(self.rows) * self.frames).long()
        return Batch(source, source_length, target, features, torch.full_like(cover, self.frames), cover)


CONTENDERS = ["fastdims", "eager", "compiled"]
OP_CONTENDERS = [*CONTENDERS, "graphed"]
WORKLOADS = {
    "paper": Workload(),
    "batch256": Workload(rows=256),
    "long": Workload(source=400, target=100, config=DIMSConfig.paper(hidden_size=256)),
}


def twins(config: DIMSConfig, device: torch.device) -> tuple[DIMS, TextbookDIMS]:
    """With the same weights. The baseline runs its LSTM unpacked, which is the faster way."""
    model, textbook = DIMS(config), TextbookDIMS(config, packed=False)
    textbook.load_state_dict(model.state_dict())
    return model, textbook.to(device)


def filled(words: list[str], size: int) -> list[str]:
    """A vocabulary of just that size."""
    return [*words, *(f"word{number}" for number in range(size))][:size]
